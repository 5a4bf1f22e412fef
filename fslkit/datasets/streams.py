"""Streams of classification tasks, joined end to end with nothing to mark the changepoints."""

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise, takewhile
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.datasets import study_files

FILES = ("euclidean_train_oracle.pt", "euclidean_test_oracle.pt")
PIECE_LENGTHS = (50, 100, 150, 200, 250, 300, 50, 50)  # how the study cuts its 1,150 test points

# The study's recipe.
_N_CLASSES = 20
_N_FEATURES = 20
_CLASS_SEPARATION = 2
_N_POINTS, _N_TRAIN_POINTS = 20_000, 15_000  # the rest are the test stream's
_N_TRAIN_TASKS, _N_TEST_TASKS = 1000, 100
_MIN_SHOTS, _MAX_SHOTS = 2, 10  # points of each of a task's two classes


class Stream(NamedTuple):
    """Points in order. Only an oracle may read `run_length`."""

    x: Tensor  # (t, ...)
    y: Tensor  # (t,): labels
    run_length: Tensor  # (t,): how many earlier points belong to the same task

    def to(self, device: torch.device | str) -> "Stream":
        """The same stream on another device."""
        return Stream(*(part.to(device) for part in self))

    def piece(self, start: int, stop: int) -> "Stream":
        """A slice that is a stream of its own: its first point is a changepoint."""
        x, y, run_length = (part[start:stop] for part in self)
        steps = torch.arange(len(y), device=y.device)
        return Stream(x, y, run_length.minimum(steps))


class Streams(NamedTuple):
    """A training and a test stream. They share their 20 classes, but no point."""

    train: Stream
    test: Stream
    source: str
    from_study: bool


def load_streams(dataset: str = "auto") -> Streams:
    """Load "study" for the study's files, "generated" for its recipe, or "auto" for the files if they can be had."""

    def study() -> Streams:
        train, test = (join(study_files.load(name)) for name in FILES)
        return Streams(train, test, "the study's streams", from_study=True)

    return study_files.choose(dataset, study, lambda: generate_streams(torch.Generator().manual_seed(0)))


def generate_streams(generator: torch.Generator) -> Streams:
    """The study's recipe: 20 Gaussian classes in 20 dimensions, 1,000 training tasks and 100 test tasks."""
    from sklearn.datasets import make_classification  # slow to import, and seldom needed

    x, y = make_classification(
        _N_POINTS,
        n_features=_N_FEATURES,
        n_informative=_N_FEATURES,
        n_redundant=0,
        n_classes=_N_CLASSES,
        n_clusters_per_class=1,
        class_sep=_CLASS_SEPARATION,
        random_state=_between(0, 2**31 - 1, generator),
    )
    x, y = torch.from_numpy(x).float(), torch.from_numpy(y)

    def stream(rows: slice, n_tasks: int) -> Stream:
        pools = [x[rows][y[rows] == label] for label in range(_N_CLASSES)]
        return join([_task(pools, generator) for _ in range(n_tasks)])

    train = stream(slice(_N_TRAIN_POINTS), _N_TRAIN_TASKS)
    test = stream(slice(_N_TRAIN_POINTS, None), _N_TEST_TASKS)
    return Streams(train, test, "generated streams", from_study=False)


def join(tasks: Sequence[tuple[Tensor, Tensor]]) -> Stream:
    """One stream from tasks given as inputs (point, feature) and labels (point,)."""
    x, y = zip(*tasks, strict=True)
    run_lengths = [torch.arange(len(labels)) for labels in y]
    return Stream(torch.cat(x), torch.cat(y), torch.cat(run_lengths))


def random_piece(stream: Stream, shortest: int, longest: int, generator: torch.Generator) -> Stream:
    """A slice with a uniform start, and then a uniform length."""
    start = _between(0, len(stream.y) - shortest, generator)
    remaining = len(stream.y) - start
    length = _between(shortest, min(longest, remaining), generator)
    return stream.piece(start, start + length)


def random_tasks(stream: Stream, fewest: int, most: int, generator: torch.Generator) -> Stream:
    """A slice of whole, consecutive tasks."""
    edges = [*_changepoints(stream), len(stream.y)]
    n_tasks = _between(fewest, most, generator)
    first = _between(0, len(edges) - 1 - n_tasks, generator)
    return stream.piece(edges[first], edges[first + n_tasks])


def hold_out(stream: Stream, n_tasks: int) -> tuple[Stream, Stream, Tensor]:
    """Cut off the last tasks. Returns the rest, those tasks, and which of their points (t,) never occur in the rest."""
    cut = _changepoints(stream)[-n_tasks]
    _, point_ids = stream.x.unique(dim=0, return_inverse=True)  # equal points share an id
    unseen = ~torch.isin(point_ids[cut:], point_ids[:cut])
    return stream.piece(0, cut), stream.piece(cut, len(stream.y)), unseen


def by_task(scores: Tensor, stream: Stream, only: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Average points' scores (..., t) within each task. Returns the means (..., task) and the tasks' sizes (task,).

    `only` (t,) marks the points that count. A task with none is left out.
    """
    counted = slice(None) if only is None else only
    task_of_point = (stream.run_length == 0).cumsum(0)[counted]
    _, tasks, sizes = task_of_point.unique(return_inverse=True, return_counts=True)
    totals = scores.new_zeros(*scores.shape[:-1], len(sizes)).index_add(-1, tasks, scores[..., counted])
    return totals / sizes, sizes


def random_run_lengths(n_streams: int, length: int, hazard: float, generator: torch.Generator) -> Tensor:
    """(stream, t), where the first point is a changepoint, and each later one is with probability `hazard`."""
    steps = torch.arange(length)
    is_changepoint = torch.rand(n_streams, length, generator=generator) < hazard
    last_changepoint = (steps * is_changepoint).cummax(1).values
    return steps - last_changepoint


def switching_classes(examples: Tensor, n_way: int, length: int, hazard: float, generator: torch.Generator) -> Stream:
    """A stream from examples (class, example, ...). A task labels `n_way` of the classes, and a point picks one.

    A task shows no example twice until it has shown all of that class.
    """
    n_classes, n_examples = examples.shape[:2]
    steps = torch.arange(length)
    run_length = random_run_lengths(1, length, hazard, generator)[0]
    task = (run_length == 0).cumsum(0) - 1  # (t,): the number of each point's task
    y = torch.randint(n_way, [length], generator=generator)

    # Each task draws its classes without replacement, and an order in which to show each one's examples.
    n_tasks = int(task[-1]) + 1
    classes = torch.rand(n_tasks, n_classes, generator=generator).topk(n_way).indices
    orders = torch.rand(n_tasks, n_way, n_examples, generator=generator).argsort()

    # A point takes the next example in that order: count its label since the last changepoint.
    one_hot = F.one_hot(y, n_way)
    counts_before = one_hot.cumsum(0) - one_hot  # (t, label)
    last_changepoint = steps - run_length
    n_shown = counts_before[steps, y] - counts_before[last_changepoint, y]
    rows = orders[task, y, n_shown % n_examples]
    return Stream(examples[classes[task, y], rows], y, run_length)


def stack(streams: Sequence[Stream]) -> Stream:
    """Streams of one length as a batch, whose fields are (stream, t, ...)."""
    return Stream(*map(torch.stack, zip(*streams, strict=True)))


def study_pieces(stream: Stream) -> list[Stream]:
    """Cut a stream as the study cuts its test stream."""
    piece_ends = accumulate(cycle(PIECE_LENGTHS))
    cuts = takewhile(lambda end: end < len(stream.y), piece_ends)
    return [stream.piece(start, stop) for start, stop in pairwise([0, *cuts, len(stream.y)])]


def _changepoints(stream: Stream) -> list[int]:
    """The steps at which a task begins."""
    return (stream.run_length == 0).nonzero()[:, 0].tolist()


def _task(pools: list[Tensor], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Two classes, relabelled 0 and 1, with 2 to 10 points of each, shuffled."""
    n_shot = _between(_MIN_SHOTS, _MAX_SHOTS, generator)
    points = []
    for label in torch.randperm(len(pools), generator=generator)[:2]:
        rows = torch.randperm(len(pools[label]), generator=generator)[:n_shot]
        points.append(pools[label][rows])
    x = torch.cat(points)
    y = torch.arange(2).repeat_interleave(n_shot)
    order = torch.randperm(len(y), generator=generator)
    return x[order], y[order]


def _between(low: int, high: int, generator: torch.Generator) -> int:
    """A uniform integer from `low` to `high`, both included."""
    return int(torch.randint(low, high + 1, (), generator=generator))
