"""The Firth paper's experiments: which heads meet which episodes, and which penalties they may choose from."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fslkit import firth
from fslkit.datasets.episodes import Episodes, EpisodeSampler
from fslkit.datasets.features import Features
from fslkit.datasets.images import Classes
from fslkit.firth.calibration import BaseStatistics
from fslkit.runs import parameters
from fslkit.runs.opening import Plan


class Design(NamedTuple):
    ways: list[int]
    shots: list[int]
    n_test: int


class Fit(NamedTuple):
    """One way to fit a head. The default is the plain one."""

    penalty: firth.Penalty = firth.Penalty()
    step: float = 1.0  # times the head's step size

    @classmethod
    def of(cls, kind: str, coefficient: float, step: float = 1.0) -> "Fit":
        """The kind "step" has no penalty, and "both" has Firth's."""
        name = "lam" if kind in ("step", "both") else kind
        return cls(firth.Penalty(**{name: coefficient}), step)

    @property
    def columns(self) -> dict[str, float]:
        """Its numbers in a table."""
        return {"coefficient": sum(self.penalty), "step": self.step}


AUTHORS_SHOTS = [1, 5, 10, 15, 20, 25]
FULL_DESIGNS = {
    "linear": Design([16], AUTHORS_SHOTS, 1000),
    "mlp": Design([16], AUTHORS_SHOTS, 400),
    "cosine": Design([5, 10, 15, 20], [1, 5, 10], 10_000),
    "dc": Design([5, 10], [1, 5], 10_000),
}
BRIEF_DESIGNS = {  # a sample of those
    "linear": Design([16], [1, 5], 100),
    "mlp": Design([16], [5], 100),
    "cosine": Design([20], [1, 5], 100),
    "dc": Design([10], [1], 20),
}
SGD_HEADS = {"linear": firth.LINEAR, "mlp": firth.MLP, "cosine": firth.COSINE}
RIVALS = {"linear": ["l2"], "mlp": ["l2", "confidence"], "cosine": ["l2"]}
USUAL_GRID = [0.01, 0.03, 0.1, 0.3, 1, 3, 10]
GRIDS = {"cosine": [0.1, 0.3, 1, 3, 10, 30, 100], "dc": [0.01, 0.03, 0.1, 0.3, 1]}
L2_GRID = [1, 3, 10, 30, 100, 300, 1000]
N_SAMPLES = 750  # that Distribution Calibration adds to each class
STEPS = [0.03, 0.1, 0.3, 3, 10]  # times the head's own
IMBALANCED_WAYS = 16
IMBALANCED_SHOTS = {8: [2, 4, 8, 16] * 4, 15: [1, 5, 9, 13, 17, 21, 25, 29] * 2}  # each class's, by their rough mean
FEW_EPISODES = 40  # outside `full`, where no verdict rests on them


def design(profile: str, head: str) -> Design:
    return (FULL_DESIGNS if profile == "full" else BRIEF_DESIGNS)[head.removesuffix("_plain")]


@dataclass(frozen=True)
class Experiment:
    """One head on one form of episode. "dc_plain" is Distribution Calibration without its samples."""

    head: str
    n_way: int
    n_shot: int
    balanced: bool
    plan: Plan
    features: Features
    base: BaseStatistics | None = None  # for Distribution Calibration

    def __str__(self) -> str:
        return f"{self.head}.{self.n_way}w{self.n_shot}s" + ("" if self.balanced else ".imbalanced")

    @property
    def key(self) -> dict[str, object]:
        """The columns that identify it in a table."""
        return {"head": self.head, "n_way": self.n_way, "n_shot": self.n_shot, "balanced": self.balanced}

    @property
    def sgd(self) -> firth.Head:
        """The authors' head and optimiser, with the reader's changes."""
        head = SGD_HEADS[self.head]
        head = replace(head, n_epochs=301) if head.cosine and self.n_shot == 1 else head
        changes = parameters.given(dict(n_epochs=self.plan.n_epochs, lr=self.plan.lr, batch_size=self.plan.batch_size))
        return replace(head, shuffle=self.balanced, **changes)

    @property
    def n_samples(self) -> int:
        return self.plan.n_samples if self.head == "dc" else 0

    @property
    def shipped_run(self) -> str:
        """The folder in results/firth that holds its stored tables."""
        return self.head.removesuffix("_plain")

    @property
    def design(self) -> Design:
        return design(self.plan.profile, self.head)

    @property
    def usual_rivals(self) -> list[str]:
        return RIVALS[self.head] if self.balanced else ["frequency"]

    @property
    def steps(self) -> list[float]:
        return STEPS

    def candidates(self) -> dict[str, list[Fit]]:
        """For Firth's "lam" and each rival, the fits to choose from. The plain fit comes first, and so wins a tie.

        A lone value of `lam` is an order, and not a candidate, so there the plain fit is left out.
        """
        rivals = (self.plan.rival or self.usual_rivals) if self.head in SGD_HEADS else []
        lams = self.plan.lam or GRIDS.get(self.head, USUAL_GRID)
        lams = lams if len(lams) == 1 else [0, *lams]

        found = {}
        for kind in ["lam", *rivals]:
            coefficients = {"l2": [0, *self.plan.l2], "step": [0]}.get(kind, lams)
            steps = [1, *self.steps] if kind in ("step", "both") else [1]
            found[kind] = [Fit.of(kind, coefficient, step) for step in steps for coefficient in coefficients]
        return found

    def classes(self, split: str) -> Classes:
        return self.features.test if split == "test" else self.features.validation()

    def batch_sizes(self, split: str, is_control: bool = False) -> list[int]:
        """The episodes of "validation" or "test", in the batches that are fitted at once."""
        plan = self.plan
        n_episodes = 2 if plan.profile == "smoke" else self.design.n_test
        if plan.profile != "full" and (split == "validation" or is_control or self.features.test.stand_in):
            n_episodes = min(n_episodes, FEW_EPISODES)
        n_episodes = (plan.n_test if split == "test" else plan.n_validation) or n_episodes
        return [len(batch) for batch in torch.arange(n_episodes).split(100 if self.n_way <= 20 else 10)]

    def sample(self, split: str, n_episodes: int, generator: torch.Generator) -> Episodes:
        """Episodes of the "validation" or "test" classes."""
        classes = self.classes(split)
        n_shot = self.n_shot if self.balanced else max(IMBALANCED_SHOTS[self.n_shot])
        n_query = min(self.plan.n_query, classes.examples.shape[1] - n_shot)
        episodes = EpisodeSampler(classes, min(self.n_way, len(classes)), n_shot, n_query).sample(n_episodes, generator)
        return episodes if self.balanced else episodes.with_shots(IMBALANCED_SHOTS[self.n_shot])


def of_head(plan: Plan, head: str, features: Features, base: BaseStatistics | None) -> list[Experiment]:
    """The experiments of one head that the plan asks for, and the data allows."""
    wanted = design(plan.profile, head)
    all_ways = plan.n_way or sorted({min(n_way, len(features.test)) for n_way in wanted.ways})
    forms = [(n_way, n_shot, True) for n_way in all_ways for n_shot in plan.n_shot or wanted.shots]
    if plan.imbalanced and head in ("linear", "mlp"):
        n_classes, n_examples = map(min, features.validation().examples.shape[:2], features.test.examples.shape[:2])
        possible = [n_shot for n_shot, counts in IMBALANCED_SHOTS.items() if max(counts) < n_examples]
        forms += [(IMBALANCED_WAYS, n_shot, False) for n_shot in possible if n_classes >= IMBALANCED_WAYS]
    return [Experiment(head, *form, plan, features, base) for form in forms]
