"""The paper's experiments: which head meets which episodes, and how many of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fslkit.datasets import fixed_queries, mini_features, mini_imagenet
from fslkit.datasets.episodes import Episodes, EpisodeSampler
from fslkit.datasets.features import Features

HEADS = ("linear", "mlp", "cosine", "dc")
MINI_HEADS = {"authors": ("linear", "mlp"), "proper": HEADS, "unit": ("linear",)}  # by kind of features
IMBALANCED_WAYS = 16
IMBALANCED_SHOTS = {8: [2, 4, 8, 16] * 4, 15: [1, 5, 9, 13, 17, 21, 25, 29] * 2}  # each class's, by their rough mean


class Design(NamedTuple):
    ways: list[int]
    shots: list[int]
    n_test: int


_AUTHORS_SHOTS = [1, 5, 10, 15, 20, 25]
_DESIGNS = {  # the authors' design, and the sample of it that the short profiles take
    "mini linear": (Design([16], _AUTHORS_SHOTS, 1000), Design([16], [5], 40)),
    "mini mlp": (Design([16], _AUTHORS_SHOTS, 400), Design([16], [10], 40)),
    "mini cosine": (Design([5, 10, 15, 20], [1, 5, 10], 10_000), Design([20], [5], 100)),
    "mini dc": (Design([5, 10, 15], [1, 5], 10_000), Design([5], [1], 20)),
    "unit": (Design([5, 20], [1, 5, 10], 1000), Design([20], [5], 100)),
    "linear": (Design([16], _AUTHORS_SHOTS, 1000), Design([16], [1, 5], 100)),
    "mlp": (Design([16], _AUTHORS_SHOTS, 400), Design([16], [5], 100)),
    "cosine": (Design([5, 10, 15, 20], [1, 5, 10], 10_000), Design([20], [1, 5], 100)),
    "dc": (Design([5, 10], [1, 5], 10_000), Design([10], [1], 20)),
}
_N_SMOKE, _N_FEW, _N_FEW_ON_MINI = 2, 40, 20  # episodes: in a test, and in a short profile's search or controls


@dataclass(frozen=True)
class Experiment:
    """One head on one size of episode. The head "dc_plain" is Distribution Calibration without its samples."""

    kind: str  # of mini-ImageNet's features, or "" for other features
    head: str
    n_way: int
    n_shot: int
    balanced: bool
    n_query: int
    n_episodes: dict[str, int]  # for "validation", "test" and "controls"
    n_at_once: int  # episodes that are drawn and fitted as one batch
    features: Features = field(repr=False)

    def __str__(self) -> str:
        return f"mini.{self.kind}.{self._setting}" if self.kind else self._setting

    @property
    def _setting(self) -> str:
        return f"{self.head}.{self.n_way}w{self.n_shot}s" + ("" if self.balanced else ".imbalanced")

    @property
    def claim(self) -> str:
        """The name of its claim. On the authors' own files it names them, since each has its own published figures."""
        origin = [part.lower().replace(" ", "-") for part in self.features.origin or ()]
        return ".".join(["firth", *origin, str(self)])

    @property
    def data(self) -> str:
        return self.features.test.source

    @property
    def columns(self) -> dict[str, Any]:
        """What identifies it in a table."""
        setting = {"head": self.head, "n_way": self.n_way, "n_shot": self.n_shot, "balanced": self.balanced}
        return {"experiment": str(self), "data": self.data, "features": self.kind, **setting}

    @property
    def shuffles(self) -> bool:
        """Whether SGD shuffles the support set in each epoch. For some experiments the authors keep the class order."""
        on_their_files = self.features.origin and self.head != "cosine" and not self.has_fixed_queries
        return self.balanced and self.kind != "unit" and not on_their_files

    @property
    def has_fixed_queries(self) -> bool:
        """Whether all its episodes share their classes and queries. The paper does that only for linear and mlp."""
        return self.features.has_fixed_queries and self.balanced and self.head in ("linear", "mlp")

    def batch_sizes(self, purpose: str) -> list[int]:
        """The episodes for "validation", "test" or "controls", in batches."""
        return [len(batch) for batch in torch.arange(self.n_episodes[purpose]).split(self.n_at_once)]

    def sample(self, split: str, n_episodes: int, generator: torch.Generator) -> Episodes:
        """Episodes of the "validation" or the "test" classes."""
        classes = self.features.test if split == "test" else self.features.validation()
        if self.has_fixed_queries:
            first_classes = classes.examples[: self.n_way]
            return fixed_queries.sample(first_classes, self.n_shot, fixed_queries.N_QUERY, n_episodes, generator)

        n_shot = self.n_shot if self.balanced else max(IMBALANCED_SHOTS[self.n_shot])
        n_query = min(self.n_query, classes.examples.shape[1] - n_shot)
        episodes = EpisodeSampler(classes, min(self.n_way, len(classes)), n_shot, n_query).sample(n_episodes, generator)
        return episodes if self.balanced else episodes.with_shots(IMBALANCED_SHOTS[self.n_shot])


@dataclass(frozen=True)
class Scope:
    """The experiments that a run asks for. None takes the profile's design."""

    profile: str
    head: Sequence[str] | None = None
    n_way: Sequence[int] | None = None
    n_shot: Sequence[int] | None = None
    imbalanced: bool = False
    n_query: int = 15
    n_validation: int | None = None
    n_test: int | None = None

    @cached_property
    def heads(self) -> list[str]:
        return [head for head in HEADS if head in (self.head or HEADS)]

    @property
    def n_needed(self) -> int:
        """The examples that each class must hold: the shots, and a query."""
        return 1 + max(self.n_shot or [n_shot for head in self.heads for n_shot in self._design(head).shots])

    def check_ways(self, n_test_classes: int) -> None:
        if self.n_way and max(self.n_way) > n_test_classes:
            raise ValueError(f"n_way={max(self.n_way)} is not allowed: there are {n_test_classes} test classes.")

    def mini_kinds(self, asked: Sequence[str] | None) -> list[str]:
        """The kinds of mini-ImageNet features to run: those asked for, or with None all that fit the scope."""
        possible = [kind for kind, heads in MINI_HEADS.items() if {*heads} & {*self.heads}]
        for name, largest in {"n_way": len(mini_imagenet.CLASSES["novel"]), "n_shot": mini_features.N_POOL}.items():
            if (value := max(getattr(self, name) or [0])) > largest:
                if asked:
                    raise ValueError(f"{name}={value} is not allowed with `mini`: it may be at most {largest}.")
                return []
        for kind in asked or []:
            if kind not in possible:
                raise ValueError(
                    f"mini={kind} is not allowed with this `head`: it takes {' or '.join(MINI_HEADS[kind])}."
                )
        return [kind for kind in possible if kind in (asked or possible)]

    def on_mini(self, kind: str) -> list[Experiment]:
        """The experiments on one kind of mini-ImageNet features."""
        features = mini_features.load(kind)
        return [each for head in MINI_HEADS[kind] if head in self.heads for each in self.of_head(head, features, kind)]

    def of_head(self, head: str, features: Features, kind: str = "") -> list[Experiment]:
        """One head's experiments on these features. "dc" also gives those of "dc_plain"."""
        design = self._design(head, kind)
        all_ways = self.n_way or sorted({min(n_way, len(features.test)) for n_way in design.ways})
        sizes = [(n_way, n_shot, True) for n_way in all_ways for n_shot in self.n_shot or design.shots]
        if self.imbalanced and head in ("linear", "mlp") and not kind:
            n_classes, n_examples = map(min, features.validation().examples.shape[:2], features.test.examples.shape[:2])
            possible = [n_shot for n_shot, counts in IMBALANCED_SHOTS.items() if max(counts) < n_examples]
            sizes += [(IMBALANCED_WAYS, n_shot, False) for n_shot in possible if n_classes >= IMBALANCED_WAYS]

        n_episodes = self._n_episodes(design, kind, features.test.stand_in)
        return [
            Experiment(kind, name, *size, self.n_query, n_episodes, self._n_at_once(kind, size[0]), features)
            for name in (["dc", "dc_plain"] if head == "dc" else [head])
            for size in sizes
        ]

    def _design(self, head: str, kind: str = "") -> Design:
        whole, sample = _DESIGNS["unit" if kind == "unit" else f"mini {head}" if kind else head]
        return whole if self.profile == "full" else sample

    def _n_episodes(self, design: Design, kind: str, is_stand_in: bool) -> dict[str, int]:
        n_test = _N_SMOKE if self.profile == "smoke" else design.n_test
        n_few = n_test if self.profile == "full" else min(n_test, _N_FEW_ON_MINI if kind else _N_FEW)
        return {
            "validation": self.n_validation or n_few,
            "test": self.n_test or (n_few if is_stand_in else n_test),
            "controls": self.n_test or n_few,
        }

    @staticmethod
    def _n_at_once(kind: str, n_way: int) -> int:
        """On mini-ImageNet a short profile scores whole batches, so that its episodes begin those of `full`."""
        if n_way > 20:
            return 10
        return _N_FEW_ON_MINI if kind else 100
