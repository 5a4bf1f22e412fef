"""One run of a sweep, as a Dask worker sees it."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from dask.system import CPU_COUNT
from distributed import get_client, get_worker
from distributed.comm import get_address_host
from distributed.system import MEMORY_LIMIT
from filelock import FileLock, Timeout

from fslkit.runs import execute, kernel, layout, report
from fslkit.runs.lanes import THREAD_VARIABLES

PASSED_ON = ("FSLKIT_DATA", "FSLKIT_OFFLINE", "FSLKIT_CACHE")


class Context(NamedTuple):
    """What a worker needs from the machine that started the sweep."""

    notebook: bytes
    cwd: Path
    environment: dict[str, str]

    @classmethod
    def of(cls, source: Path) -> Self:
        names = [name for name in PASSED_ON if name in os.environ]
        environment = {name: os.environ[name] for name in names} | {kernel.NOTEBOOK_VARIABLE: str(source)}
        if n_threads := os.environ.get("OMP_NUM_THREADS"):
            environment |= {name: os.environ.get(name, n_threads) for name in THREAD_VARIABLES}
        return cls(source.read_bytes(), Path.cwd(), environment)


def run(context: Context, values: dict[str, str], folder: Path) -> str | None:
    """Finish the run in this notebook's folder, and return any error. Dask may well call it twice for one run."""
    if not folder.parents[1].is_dir():
        return f"This worker cannot see {folder.parents[1]}. Choose an --out that all workers share."
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), FileLock(folder / ".lock", timeout=60):
        pass  # the kernel of a killed worker lives on for a moment
    if layout.is_finished(folder):
        return None
    # The user's thread counts beat an equal share. A worker's own do not, since Dask sets those to 1 by itself.
    environment = share(get_worker().address, get_client().nthreads(), CPU_COUNT, _gpus()) | context.environment
    environment |= {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    with tempfile.TemporaryDirectory() as scratch, (folder.parent / "log.txt").open("a", encoding="utf-8") as log:
        source = Path(scratch) / f"{folder.name}.ipynb"
        source.write_bytes(context.notebook)
        cwd = context.cwd if context.cwd.is_dir() else None
        error = execute.execute(source, values | {"out": str(folder.parent)}, folder, log, environment, cwd)
    report.write(folder.parent, {folder.name: error} if error else {})
    return error


def share(address: str, slots: Mapping[str, int], n_cores: int, gpus: Sequence[str]) -> dict[str, str]:
    """The variables that give a run its part of a machine. `slots` holds every worker's number of runs at a time."""
    neighbours = sorted(each for each in {*slots, address} if get_address_host(each) == get_address_host(address))
    n_threads = max(1, n_cores // sum(slots.get(each, 1) for each in neighbours))
    environment = dict.fromkeys(THREAD_VARIABLES, str(n_threads))
    return environment | ({"CUDA_VISIBLE_DEVICES": gpus[neighbours.index(address) % len(gpus)]} if gpus else {})


def capacity(n_runs: int, memory_per_run: int) -> int:
    """How many runs this machine should take at a time: one for each GPU, or else as many as its cores hold."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    by_cores = CPU_COUNT // max(1, int(threads)) if threads.isdecimal() else CPU_COUNT
    return max(1, min(n_runs, len(_gpus()) or by_cores, MEMORY_LIMIT // memory_per_run))


def _gpus() -> list[str]:
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]
