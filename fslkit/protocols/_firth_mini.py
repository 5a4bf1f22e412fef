"""The Firth paper's own experiments, on three kinds of mini-ImageNet features from one ResNet-10."""

from dataclasses import dataclass, replace

import torch

from fslkit import firth
from fslkit.datasets import _fixed_queries, _mini_features, mini_imagenet
from fslkit.datasets.episodes import Episodes
from fslkit.firth import published
from fslkit.protocols._firth_experiments import AUTHORS_SHOTS, Design, Experiment
from fslkit.runs.opening import Plan
from fslkit.runs.parameters import ParameterError

HEADS = {"authors": ("linear", "mlp"), "proper": ("linear", "mlp"), "unit": ("linear",)}
N_TEST_CLASSES = len(mini_imagenet.CLASSES["novel"])

_LARGEST = {"n_way": N_TEST_CLASSES, "n_shot": _mini_features.N_POOL}
_FULL_DESIGNS = {
    "linear": Design([16], AUTHORS_SHOTS, 1000),
    "mlp": Design([16], AUTHORS_SHOTS, 400),
    "unit": Design([5, 20], [1, 5, 10], 1000),
}
_BRIEF_DESIGNS = {"linear": Design([16], [5], 40), "mlp": Design([16], [10], 40), "unit": Design([20], [5], 100)}
_RIVALS = {"authors": ["l2", "step"], "proper": ["l2"], "unit": ["step", "both"]}
_UNIT_EPOCHS = 100
_UNIT_STEPS = [3, 10, 30, 100, 300]  # times the authors'. Features of unit length are small, and so are their gradients


@dataclass(frozen=True)
class MiniExperiment(Experiment):
    """With "unit" features it follows the authors' protocol for their DenseNet, and otherwise that for ResNets."""

    kind: str = "proper"

    def __str__(self) -> str:
        return f"mini.{self.kind}.{super().__str__()}"

    @property
    def key(self) -> dict[str, object]:
        return {"features": self.kind, **super().key}

    @property
    def shipped_run(self) -> str:
        return f"mini.{self.kind}.{self.head}"

    @property
    def design(self) -> Design:
        return _design(self.plan.profile, self.kind, self.head)

    @property
    def sgd(self) -> firth.Head:
        if self.kind == "unit":
            return replace(super().sgd, n_epochs=self.plan.n_epochs or _UNIT_EPOCHS, shuffle=False)
        return super().sgd

    @property
    def usual_rivals(self) -> list[str]:
        return _RIVALS[self.kind]

    @property
    def steps(self) -> list[float]:
        return list(_UNIT_STEPS) if self.kind == "unit" else super().steps

    def sample(self, split: str, n_episodes: int, generator: torch.Generator) -> Episodes:
        if self.kind == "unit":
            return super().sample(split, n_episodes, generator)
        first_classes = self.classes(split).examples[: self.n_way]
        return _fixed_queries.sample(first_classes, self.n_shot, _mini_features.N_QUERY, n_episodes, generator)


def kinds(plan: Plan) -> list[str]:
    """The kinds of features that `mini` names. If the run names no data at all, it gets each that its episodes fit."""
    asked = plan.mini or (list(HEADS) if _names_no_other_data(plan) and not _too_large(plan) else [])
    return [kind for kind, heads in HEADS.items() if kind in asked and {*heads} & {*plan.heads}]


def is_alone(plan: Plan) -> bool:
    """Whether mini-ImageNet is all that the run names."""
    return bool(plan.mini) and _names_no_other_data(plan)


def check(plan: Plan) -> None:
    """Refuse a `mini` that cannot be run as the other parameters ask."""
    for kind in plan.mini or []:
        if kind not in kinds(plan):
            raise ParameterError(f"mini={kind} is not allowed with this `head`: it takes {' or '.join(HEADS[kind])}.")
    if plan.mini and (names := _too_large(plan)):
        name = names[0]
        raise ParameterError(
            f"{name}={max(getattr(plan, name))} is not allowed with `mini`: it may be at most {_LARGEST[name]}."
        )


def experiments(plan: Plan, kind: str) -> list[MiniExperiment]:
    """Those of one kind of features that the plan asks for."""
    features = _mini_features.load(kind)
    found = []
    for head in (head for head in HEADS[kind] if head in plan.heads):
        wanted = _design(plan.profile, kind, head)
        for n_way in plan.n_way or wanted.ways:
            for n_shot in plan.n_shot or wanted.shots:
                found.append(MiniExperiment(head, n_way, n_shot, True, plan, features, kind=kind))
    return found


def origin_of(kind: str) -> tuple[str, str]:
    """The data set and the backbone on which the authors ran this kind's protocol."""
    return ("tiered-ImageNet", "densenet121") if kind == "unit" else ("mini-ImageNet", "resnet10")


def published_for(kind: str, head: str, n_way: int, n_shot: int, is_l2: bool = False) -> published.Result | None:
    """What the authors found for Firth, or for L2, under this kind's protocol."""
    name = head + "_unit" * (kind == "unit") + "_l2" * is_l2
    return published.results(name, n_way, n_shot).get(origin_of(kind))


def _design(profile: str, kind: str, head: str) -> Design:
    return (_FULL_DESIGNS if profile == "full" else _BRIEF_DESIGNS)["unit" if kind == "unit" else head]


def _names_no_other_data(plan: Plan) -> bool:
    return plan.dataset == "auto" and not (plan.features or plan.backbone)


def _too_large(plan: Plan) -> list[str]:
    """The parameters that ask for more than the shipped features hold."""
    return [name for name, largest in _LARGEST.items() if max(getattr(plan, name) or [0]) > largest]
