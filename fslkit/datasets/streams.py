"""Streams of classification tasks, joined end to end with nothing to mark where one ends."""

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise, takewhile
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import make_classification
from torch import Tensor

from fslkit.datasets import study_files

FILES = ("euclidean_train_oracle.pt", "euclidean_test_oracle.pt")
PIECE_LENGTHS = (50, 100, 150, 200, 250, 300, 50, 50)  # how the study cuts its 1,150 test points


class Stream(NamedTuple):
    """Points in order. Only an oracle may read `run_length`."""

    x: Tensor  # (t, ...)
    y: Tensor  # (t,): class numbers
    run_length: Tensor  # (t,): how many earlier points belong to the same task

    def to(self, device: torch.device | str) -> "Stream":
        """The same stream on another device."""
        return Stream(*(part.to(device) for part in self))

    def piece(self, start: int, stop: int) -> "Stream":
        """A slice that is a stream of its own: its first point opens a task."""
        x, y, run_length = (part[start:stop] for part in self)
        return Stream(x, y, run_length.minimum(torch.arange(len(y), device=y.device)))


class Streams(NamedTuple):
    """A training and a test stream. They share their 20 classes, but no point."""

    train: Stream
    test: Stream
    source: str
    from_study: bool


def load_streams(dataset: str = "auto") -> Streams:
    """Load "study" for the study's files, "generated" for its recipe, or "auto" for the files if they are on disk."""
    if study_files.wanted(dataset, *FILES):
        train, test = (join(study_files.load(name)) for name in FILES)
        return Streams(train, test, "the study's streams", from_study=True)
    return generate_streams(torch.Generator().manual_seed(0))


def generate_streams(generator: torch.Generator) -> Streams:
    """The study's recipe: 20 Gaussian classes in 20 dimensions, 1,000 training tasks and 100 test tasks."""
    x, y = make_classification(
        20_000,
        n_features=20,
        n_informative=20,
        n_redundant=0,
        n_classes=20,
        n_clusters_per_class=1,
        class_sep=2,
        random_state=_between(0, 2**31 - 1, generator),
    )
    x, y = torch.from_numpy(x).float(), torch.from_numpy(y)

    def stream(rows: slice, n_tasks: int) -> Stream:
        pools = [x[rows][y[rows] == label] for label in range(20)]
        return join([_task(pools, generator) for _ in range(n_tasks)])

    train, test = stream(slice(15_000), 1000), stream(slice(15_000, None), 100)
    return Streams(train, test, "generated streams", from_study=False)


def join(tasks: Sequence[tuple[Tensor, Tensor]]) -> Stream:
    """One stream from tasks given as inputs (point, feature) and labels (point,)."""
    x, y = zip(*tasks, strict=True)
    return Stream(torch.cat(x), torch.cat(y), torch.cat([torch.arange(len(labels)) for labels in y]))


def random_piece(stream: Stream, shortest: int, longest: int, generator: torch.Generator) -> Stream:
    """A slice with a uniform start, and then a uniform length."""
    start = _between(0, len(stream.y) - shortest, generator)
    return stream.piece(start, start + _between(shortest, min(longest, len(stream.y) - start), generator))


def random_tasks(stream: Stream, fewest: int, most: int, generator: torch.Generator) -> Stream:
    """A slice of whole, consecutive tasks."""
    edges = [*(stream.run_length == 0).nonzero()[:, 0].tolist(), len(stream.y)]
    n_tasks = _between(fewest, most, generator)
    first = _between(0, len(edges) - 1 - n_tasks, generator)
    return stream.piece(edges[first], edges[first + n_tasks])


def hold_out(stream: Stream, n_tasks: int) -> tuple[Stream, Stream, Tensor]:
    """Cut off the last tasks. Returns the rest, those tasks, and which of their points (t,) never occur in the rest."""
    cut = int((stream.run_length == 0).nonzero()[-n_tasks])
    names = stream.x.unique(dim=0, return_inverse=True)[1]
    return stream.piece(0, cut), stream.piece(cut, len(stream.y)), ~torch.isin(names[cut:], names[:cut])


def random_run_lengths(n_streams: int, length: int, hazard: float, generator: torch.Generator) -> Tensor:
    """(stream, t), where the first point opens a task, and each later one does with the chance `hazard`."""
    steps = torch.arange(length)
    return steps - (steps * (torch.rand(n_streams, length, generator=generator) < hazard)).cummax(1).values


def switching_classes(examples: Tensor, n_way: int, length: int, hazard: float, generator: torch.Generator) -> Stream:
    """A stream from examples (class, example, ...). A task labels `n_way` of the classes, and a point picks one.

    A task shows no example twice until it has shown all of that class.
    """
    run_length = random_run_lengths(1, length, hazard, generator)[0]
    task, y = (run_length == 0).cumsum(0) - 1, torch.randint(n_way, [length], generator=generator)
    n_tasks, n_examples = int(task[-1]) + 1, examples.shape[1]
    classes = torch.rand(n_tasks, len(examples), generator=generator).topk(n_way).indices
    orders = torch.rand(n_tasks, n_way, n_examples, generator=generator).argsort()
    counts = F.pad(F.one_hot(y, n_way).cumsum(0), (0, 0, 1, -1))  # of each label, before each point
    shown = counts[range(length), y] - counts[torch.arange(length) - run_length, y]
    return Stream(examples[classes[task, y], orders[task, y, shown % n_examples]], y, run_length)


def stack(streams: Sequence[Stream]) -> Stream:
    """Streams of one length as a batch, whose fields are (stream, t, ...)."""
    return Stream(*map(torch.stack, zip(*streams, strict=True)))


def study_pieces(stream: Stream) -> list[Stream]:
    """Cut a stream as the study cuts its test stream."""
    cuts = takewhile(lambda cut: cut < len(stream.y), accumulate(cycle(PIECE_LENGTHS)))
    return [stream.piece(start, stop) for start, stop in pairwise([0, *cuts, len(stream.y)])]


def _task(pools: list[Tensor], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Two classes, relabelled 0 and 1, with 2 to 10 points of each, shuffled."""
    n_shot = _between(2, 10, generator)
    pair = [pools[label] for label in torch.randperm(len(pools), generator=generator)[:2]]
    x = torch.cat([pool[torch.randperm(len(pool), generator=generator)[:n_shot]] for pool in pair])
    order = torch.randperm(2 * n_shot, generator=generator)
    return x[order], order // n_shot


def _between(low: int, high: int, generator: torch.Generator) -> int:
    return int(torch.randint(low, high + 1, (), generator=generator))
