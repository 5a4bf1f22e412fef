"""The scores behind a claim, by seed and episode, and the stored ones of the full runs.

A short run scores only the first of a full run's episodes. If it gets the same scores from the same weights, data,
settings and method, its claim rests on all the stored ones, so that a claim has one verdict under every profile.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fslkit import _files
from fslkit.runs import claims, models, storage

STORED = _files.RESULTS / "scores"
# Another machine, or number of threads, rounds differently. That moves every loss a little, and tips an answer in
# some episodes: about half of them, for the difference between two classifiers that SGD has fitted.
ROUNDING = 1e-3  # relative
MOST_TIPPED = 0.75  # of the episodes
MOST_MOVED = 0.5  # the root mean square of the changes, in standard deviations of the scores


class Scores(NamedTuple):
    claim: str  # its name for the shipped model
    values: Tensor  # (seed, episode), in float64
    sizes: Tensor  # (episode,), by which a mean over episodes is weighted
    origin: dict[str, str]  # a digest each of the weights, the data, the settings and the method

    def of_each_seed(self) -> list[float]:
        """The mean over episodes."""
        return (self.values @ self.sizes / self.sizes.sum()).tolist()

    def estimate(self, unit: str) -> claims.Estimate:
        """The mean, with its interval over seeds if there are several, and else over episodes."""
        if len(self.values) > 1:
            return claims.estimate(self.of_each_seed(), unit=unit)
        return claims.estimate(self.values[0], self.sizes, unit)

    def describe(self) -> str:
        n_seeds, n_episodes = self.values.shape
        return f"{n_seeds} seeds, each on {n_episodes:,} episodes" if n_seeds > 1 else f"{n_episodes:,} episodes"

    def digest(self) -> str:
        return _files.digest(repr([self.claim, models.digest([self.values, self.sizes]), sorted(self.origin.items())]))


def as_tensor(numbers: object) -> Tensor:
    """A tensor, an array, a column or a list, as float64 on the CPU."""
    if isinstance(numbers, Tensor):
        return numbers.detach().cpu().double().clone()
    return torch.from_numpy(np.array(numbers, dtype=float))


def save(path: Path, all_scores: Iterable[Scores]) -> None:
    """Write a run's scores.pt. A copy of it in results/scores makes them the stored scores."""
    storage.save(path, {"scores": [each._asdict() | {"digest": each.digest()} for each in all_scores]})


def with_stored(fresh: Scores) -> tuple[Scores, str]:
    """The stored scores if these fresh ones bear them out, or else the fresh ones. Then a remark for the row."""
    entries = [entry for file in sorted(STORED.glob("*.pt")) for entry in _read(file, file.stat().st_mtime_ns)]
    stored = [(scores, digest) for scores, digest in entries if scores.claim == fresh.claim]
    if not stored:
        return fresh, ""
    scores, digest = min(stored, key=lambda entry: len(_changes(entry[0], fresh)))
    n_seeds, n_episodes = fresh.values.shape
    if changes := _changes(scores, fresh):
        return fresh, f"the stored scores are not used, since they are for other {' and '.join(changes)}"
    if digest != scores.digest():
        return fresh, "the stored scores are not used, since they have been changed"
    if n_seeds > len(scores.values) or n_episodes > len(scores.sizes):
        return fresh, ""

    if not _differ_only_by_rounding(fresh.values, scores.values):
        return fresh, "the stored scores are not used, since this run's differ from them"
    return scores, f"they are stored, and this run scored {fresh.describe()} afresh and agrees"


def _differ_only_by_rounding(fresh: Tensor, stored: Tensor) -> bool:
    """Whether fresh scores (seed, episode) are the first of the stored ones."""
    spread = stored.nan_to_num(0, 0, 0).std().item()
    stored = stored[: len(fresh), : fresh.shape[1]]
    is_tipped = ~torch.isclose(fresh, stored, ROUNDING, equal_nan=True)
    moved = torch.where(is_tipped, fresh - stored, 0).square().mean().sqrt()
    return bool(is_tipped.double().mean() <= MOST_TIPPED and moved <= MOST_MOVED * spread)


def _changes(stored: Scores, fresh: Scores) -> list[str]:
    return [part for part, digest in fresh.origin.items() if stored.origin.get(part) != digest]


@functools.cache
def _read(file: Path, _modified: int) -> list[tuple[Scores, str]]:
    """Each claim's scores, with the digest that was stored beside them."""
    entries = storage.load(file)["scores"]
    return [(Scores(*(entry[field] for field in Scores._fields)), entry["digest"]) for entry in entries]
