"""Draw N-way K-shot episodes from an array of classes, by tensor indexing alone."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fslkit.datasets import drawings
from fslkit.datasets.images import Classes


class Episodes(NamedTuple):
    """A batch of episodes, or one episode without the first axis.

    For classification, rows are in class order. For regression, the labels are floating-point targets
    (episode, example, ...), of any shape for an example.
    """

    support: Tensor  # (episode, n_way * n_shot, ...)
    support_labels: Tensor  # (episode, n_way * n_shot), in 0..n_way-1
    query: Tensor  # (episode, n_way * n_query, ...)
    query_labels: Tensor  # (episode, n_way * n_query)

    @property
    def n_way(self) -> int:
        """The number of classes, which is 0 for regression."""
        return 0 if self.support_labels.is_floating_point() else int(self.support_labels.max()) + 1

    def to(self, device: torch.device | str) -> "Episodes":
        """The same episodes on another device."""
        return Episodes(*(part.to(device) for part in self))

    def with_shots(self, counts: Sequence[int]) -> "Episodes":
        """An imbalanced batch, in which each class keeps only that many of its support examples."""
        n_shot = self.support.shape[1] // len(counts)
        kept = torch.arange(n_shot) < torch.tensor(counts)[:, None]  # (class, shot)
        kept = kept.flatten()
        return self._replace(support=self.support[:, kept], support_labels=self.support_labels[:, kept])

    def unbind(self) -> list["Episodes"]:
        """The episodes of a batch, one by one."""
        return [Episodes(*parts) for parts in zip(*self, strict=True)]


class EpisodeSampler:
    """Draws classes, then examples, both without replacement. Sizes are checked when it is built.

    With `within_alphabet`, the classes of an episode share the part of their name before the slash.
    With `warp`, every image drawn is augmented by a small random affine map.
    With `rotate`, each class of each episode is turned by a random multiple of 90°.
    """

    def __init__(
        self,
        classes: Classes,
        n_way: int,
        n_shot: int,
        n_query: int,
        within_alphabet: bool = False,
        warp: bool = False,
        rotate: bool = False,
    ):
        n_examples = classes.examples.shape[1]
        if n_shot + n_query > n_examples:
            raise ValueError(
                f"n_shot={n_shot} and n_query={n_query} need {n_shot + n_query} examples of each class, but "
                f"{classes.source} has {n_examples}. Their sum may be at most {n_examples}."
            )

        # An episode's classes come from one group: an alphabet, or else the whole split.
        groups = [name.split("/")[0] if within_alphabet else "" for name in classes.names]
        index = {group: i for i, group in enumerate(dict.fromkeys(groups))}
        self.group = torch.tensor([index[group] for group in groups])
        sizes = self.group.bincount()
        if n_way > sizes.max():
            where = "the largest alphabet in this split" if within_alphabet else "this split"
            raise ValueError(f"n_way={n_way} is too many: {where} of {classes.source} has {sizes.max()} classes.")
        self.group_weights = (sizes * (sizes >= n_way)).double()  # by size, but never a group with too few classes

        self.examples = classes.examples
        self.n_way, self.n_shot, self.n_query = n_way, n_shot, n_query
        self.warp, self.rotate = warp, rotate

    def sample(self, n_episodes: int, generator: torch.Generator) -> Episodes:
        """A batch of independent episodes."""
        n_classes, n_examples = self.examples.shape[:2]
        group = torch.multinomial(self.group_weights, n_episodes, replacement=True, generator=generator)

        # The k largest of some uniform keys are a draw of k without replacement. Adding 1 puts a group's classes first.
        in_group = self.group == group[:, None]
        class_keys = torch.rand(n_episodes, n_classes, generator=generator) + in_group
        classes = class_keys.topk(self.n_way).indices  # (episode, n_way)
        example_keys = torch.rand(n_episodes, self.n_way, n_examples, generator=generator)
        rows = example_keys.topk(self.n_shot + self.n_query).indices  # (episode, n_way, n_shot + n_query)

        turns = torch.randint(4, classes.shape, generator=generator) if self.rotate else None
        support, support_labels = self._gather(classes, rows[..., : self.n_shot], turns, generator)
        query, query_labels = self._gather(classes, rows[..., self.n_shot :], turns, generator)
        return Episodes(support, support_labels, query, query_labels)

    def _gather(
        self, classes: Tensor, rows: Tensor, turns: Tensor | None, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """These rows (episode, n_way, row) of these classes (episode, n_way), and their labels within the episode."""
        n_episodes, n_way, n_rows = rows.shape
        examples = self.examples[classes[..., None], rows]
        if turns is not None:
            examples = drawings.rotated(examples, turns)
        examples = examples.flatten(1, 2)
        if self.warp:
            examples = drawings.warp(examples, generator)
        labels = torch.arange(n_way).repeat_interleave(n_rows).repeat(n_episodes, 1)
        return examples, labels


class TaskSetSampler:
    """Draws episodes from a learn2learn task set. The first `n_shot` examples of each class are the support."""

    def __init__(self, task_set: Any, n_shot: int):
        self.task_set, self.n_shot = task_set, n_shot

    def sample(self, n_episodes: int, generator: torch.Generator) -> Episodes:
        """A batch of episodes. learn2learn draws from Python's global generator, which is seeded here and put back."""
        seed = int(torch.randint(2**62, (), generator=generator))
        state = random.getstate()
        random.seed(seed)
        try:
            episodes = [self._divide(self.task_set.sample(), generator) for _ in range(n_episodes)]
        finally:
            random.setstate(state)
        return Episodes(*map(torch.stack, zip(*episodes, strict=True)))

    def _divide(self, task: tuple[Tensor, Tensor], generator: torch.Generator) -> Episodes:
        """One task as support and query sets. Labels are dealt at random, so that no class can be known by its own."""
        examples, classes = task
        _, labels, counts = classes.unique(return_inverse=True, return_counts=True)
        if counts.min() != counts.max() or counts.min() <= self.n_shot:
            raise ValueError(
                f"n_shot={self.n_shot} needs equally many examples of each class, and more than that to leave "
                f"queries, but a task has {counts.tolist()}."
            )
        labels = torch.randperm(len(counts), generator=generator)[labels]
        rows = labels.argsort(stable=True).view(len(counts), -1)  # (class, example)
        support = rows[:, : self.n_shot].flatten()
        query = rows[:, self.n_shot :].flatten()
        return Episodes(examples[support], labels[support], examples[query], labels[query])
