"""Run one notebook for every combination of some values, on Dask."""

import io
import itertools
import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from distributed import Client, LocalCluster, as_completed
from IPython import get_ipython
from papermill.translators import PythonTranslator

from fslkit import _files
from fslkit.runs import claims, execute, kernel, layout, notebooks, parameters, worker
from fslkit.runs.run import Run

MAX_RUNS = 10_000
MEMORY_PER_RUN = 2 * 10**9
MAGIC = re.compile(r"^(\s*)get_ipython\(\)\..*", re.MULTILINE)  # a line such as %matplotlib, which needs a kernel


class Job(NamedTuple):
    """One combination."""

    axes: dict[str, Any]
    settings: dict[str, Any]  # all of them, as the notebook converts them, and before its profile fills any in
    values: dict[str, str]  # as typed
    data: dict[str, str]  # the fingerprints of what it reads

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.axes.items())


def parse_grid(axes: Sequence[str]) -> dict[str, list[str]]:
    """From words such as "seed=0,1,2". Brackets keep a list together, as in "test_steps=[1,3],[5]"."""
    grid = {}
    for axis in axes:
        name, _, text = (part.strip() for part in axis.partition("="))
        values = [value.strip() for value in re.split(r",(?![^\[]*\])", text)]
        if not name or not all(values):
            raise ValueError(f"--grid {axis!r} is not allowed: write NAME=V1,V2, with no value left empty.")
        if name in grid:
            raise ValueError(f"--grid names {name!r} twice. Give all its values at once.")
        grid[name] = values
    return grid


def plan(source: Path, grid: Mapping[str, Sequence[str]], values: Mapping[str, str]) -> list[Job]:
    """Every combination, each checked by the notebook itself. `values` are the same in all."""
    parameters.check_names([*grid, *values], [name for name in notebooks.defaults(source) if name != "out"])
    if both := [name for name in grid if name in values]:
        raise ValueError(f"{both[0]!r} is both an axis and a fixed value. Give it once.")
    if not grid or not 0 < math.prod(map(len, grid.values())) <= MAX_RUNS:
        raise ValueError(f"A sweep needs from 1 to {MAX_RUNS:,} combinations.")
    jobs: dict[str, Job] = {}
    for combination in itertools.product(*grid.values()):
        typed = dict(values) | dict(zip(grid, map(str, combination), strict=True))
        run = _opened(source, typed)
        job = Job({name: _plain(run.request.values[name]) for name in grid}, run.request.asked(), typed, run.data)
        if jobs.setdefault(str(job), job) is not job:
            raise ValueError(f"The grid holds {job} twice. Give each value once.")
    return list(jobs.values())


def run_jobs(
    source: Path, jobs: Sequence[Job], root: Path, scheduler: str | None = None, n_workers: int | None = None
) -> pd.DataFrame:
    """Run what has not finished below `root`. Returns a row for each claim of each job, or one with its `error`."""
    if n_workers is not None:
        parameters.convert("workers", n_workers, parameters.Parameter(1, "int"), "[1, 1000]")
    _files.make_folder(root)
    name = notebooks.run_name(source)
    folders = [_folder(root, source, job) / name for job in jobs]
    _refuse_stale(source, jobs, folders)
    waiting = [index for index, folder in enumerate(folders) if not layout.is_finished(folder)]
    print(f"{len(jobs)} runs of {name}, of which {len(jobs) - len(waiting)} finished earlier.", flush=True)

    errors = {}
    if waiting:
        with _client(scheduler, n_workers or worker.capacity(len(waiting), MEMORY_PER_RUN)) as client:
            context = worker.Context.of(source)
            futures = {client.submit(worker.run, context, jobs[i].values, folders[i], pure=False): i for i in waiting}
            print(f"Each writes its progress to {_files.short(root)}/*/log.txt", flush=True)
            for count, future in enumerate(as_completed(futures), 1):
                index = futures[future]
                try:
                    errors[index] = future.result()
                except Exception as error:  # such as a run that has killed several workers in turn
                    errors[index] = f"{type(error).__name__}: {error}"
                print(f"[{count}/{len(waiting)}] {jobs[index]} {'FAILED' if errors[index] else 'done'}", flush=True)

    rows = []
    for index, (job, folder) in enumerate(zip(jobs, folders, strict=True)):
        record, about = layout.read_record(folder), job.axes | {"folder": folder.parent.name}
        if record and record["finished"] and not errors.get(index):
            rows += [about | claim | {"status": "finished"} for claim in record["claims"].values() or [{}]]
        else:
            rows.append(about | {"status": "failed", "error": errors.get(index) or f"No finished run is in {folder}."})
    return pd.DataFrame(rows, columns=[*jobs[0].axes, "status", *claims.COLUMNS, "folder", "error"])


def _opened(source: Path, values: Mapping[str, str]) -> Run:
    """Run a notebook here as far as the cell that opens its run, and any cell tagged `setup` just below that.

    So a value that the notebook would refuse is refused now, and the data is downloaded only once.
    """
    cells = notebooks.cells(source)
    opening = next((i for i, cell in enumerate(cells) if "open_run(" in cell.source), None)
    if opening is None or not notebooks.parameters_cell(cells):
        raise ValueError(f"{source.name} needs a cell tagged `parameters`, and a call of `fslkit.open_run`.")
    n_cells = opening + 1 + len(list(itertools.takewhile(lambda cell: "setup" in cell.tags, cells[opening + 1 :])))

    history: list[str] = []
    namespace: dict[str, Any] = {"__name__": "__main__", kernel.HISTORY: history, "get_ipython": get_ipython}

    def run_cell(text: str) -> None:
        history.append(text)
        exec(compile(MAGIC.sub(r"\1pass", text), source.name, "exec"), namespace)

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        for cell in cells[:n_cells]:
            run_cell(cell.source)
            if "parameters" in cell.tags:
                run_cell(PythonTranslator.codify({**values, "out": scratch}))
        run = next(value for value in namespace.values() if isinstance(value, Run))
        run.close()
    return run


def _refuse_stale(source: Path, jobs: Sequence[Job], folders: Sequence[Path]) -> None:
    """A finished run counts only if it ran the cells and read the data that a new one would."""
    for job, folder in zip(jobs, folders, strict=True):
        record = layout.read_record(folder)
        if record and record["finished"]:
            other_data = any(record["data"].get(name) != fingerprint for name, fingerprint in job.data.items())
            if other_data or execute.finished_by_other_code(folder, source):
                what = "data" if other_data else "code"
                raise FileExistsError(f"{folder} holds a run with other {what}. Choose another `out`, or delete it.")


def _plain(value: Any) -> Any:
    """A value for a table's cell. A list of one is that one."""
    if isinstance(value, list):
        return value[0] if len(value) == 1 else str(value)
    return "None" if value is None else value


def _folder(root: Path, source: Path, job: Job) -> Path:
    """Named by the axes, but found by all the settings, so that a wider grid reuses it and other settings never do."""
    settings = job.settings | {"out": None}
    edited = notebooks.code_cells(source) if source.parent != _files.NOTEBOOKS else []
    digest = _files.digest(json.dumps([notebooks.run_name(source), edited, settings], sort_keys=True))
    label = re.sub(r"[^\w.=]+", "_", str(job), flags=re.ASCII)[:100]
    return next(root.glob(f"*-{digest}"), root / f"{label}-{digest}")


@contextmanager
def _client(scheduler: str | None, n_workers: int) -> Iterator[Client]:
    if scheduler:
        with Client(scheduler, timeout=10) as client:
            if not client.nthreads():
                print(f"The scheduler at {scheduler} has no workers yet. Waiting for some.", flush=True)
            yield client
    else:  # each run has a kernel process of its own, so threads are enough, and no port takes work
        quiet = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
        options = quiet | {"scheduler_kwargs": {"dashboard": False}, "memory_limit": 0, "silence_logs": 40}
        cluster = LocalCluster(n_workers=n_workers, threads_per_worker=1, processes=False, **options)
        with cluster, Client(cluster) as client:
            yield client
