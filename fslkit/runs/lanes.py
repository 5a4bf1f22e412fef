"""Run notebooks one after another, or two at a time where that is faster."""

import os
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from dask.system import CPU_COUNT

T = TypeVar("T")

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
N_LANES = 2  # each holds a gigabyte or so
# These spend most of their time on one core, in imports, figures and small tensors.
PROFILES_IN_LANES = ("quick", "saved")


def count(n_notebooks: int, profile: str) -> int:
    """How many notebooks run at a time."""
    is_worth_it = profile in PROFILES_IN_LANES and min(n_notebooks, CPU_COUNT) >= N_LANES
    return N_LANES if is_worth_it and "OMP_NUM_THREADS" not in os.environ else 1


def as_they_finish(
    seconds: Mapping[str, float], run: Callable[[str, Mapping[str, str]], T], profile: str
) -> Iterator[tuple[str, T]]:
    """Yield each name with `run(name, environment)`. The environment's variables give a lane its share of the cores.

    `seconds` holds each name's expected time. In lanes the longest start first, so that the lanes end together.
    """
    if count(len(seconds), profile) == 1:
        for name in seconds:
            yield name, run(name, {})
        return
    share = dict.fromkeys(THREAD_VARIABLES, str(CPU_COUNT // N_LANES))
    longest_first = sorted(seconds, key=lambda name: -seconds[name])
    with ThreadPool(N_LANES) as pool:  # its threads do not hold up an interrupted command
        yield from pool.imap_unordered(lambda name: (name, run(name, share)), longest_first)
