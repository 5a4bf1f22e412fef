"""Find and read the finished runs in the folders that a user names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

from fslkit import _files
from fslkit.runs import layout

DEPTHS = ("", "*/", "*/*/")  # a notebook's folder, a run's root, a sweep
RECORD_KEYS = {"notebook", "finished", "seed", "settings", "data", "claims"}
SAMPLE_TYPES = {"claim": str, "draw": str, "value": float, "weight": float}
PARAMETER_TAGS = {"parameters", "injected-parameters"}
SUMMARIES = ("claims.csv", "sweep.csv", "means.csv", "sweep.png")  # what a run's root, or a sweep's, holds


@dataclass(frozen=True)
class FinishedRun:
    """One notebook's folder, and its run.json."""

    folder: Path
    record: dict[str, Any]
    name: str = ""  # what the user calls its method

    def __str__(self) -> str:
        return _files.short(self.folder)

    @property
    def seed(self) -> int:
        return self.record["seed"]

    @property
    def usual_file(self) -> str:
        return f"{self.record['notebook']}.ipynb"

    @property
    def source(self) -> str:
        """The notebook that ran. A record that names none counts as one of the kit's own."""
        return self.record.get("source") or self.usual_file

    @cached_property
    def version(self) -> str | None:
        """A digest of the reader's code, or None if the run had none.

        The record has one for edits to a shipped notebook. For any other file it is that of the cells that ran, apart
        from the parameters. A run in JupyterLab leaves no copy of those.
        """
        executed = self.folder / self.usual_file
        is_shipped = self.source == self.usual_file and self.record["notebook"] in _files.notebook_names()
        if is_shipped or self.record.get("edits") or not executed.exists():
            return self.record.get("edits")
        cells = [cell for cell in nbformat.read(executed, as_version=4).cells if cell.cell_type == "code"]
        sources = [cell.source for cell in cells if PARAMETER_TAGS.isdisjoint(cell.metadata.get("tags", []))]
        return _files.digest(repr([source for source in sources if source.strip()]))

    def samples(self, claim: str) -> pd.DataFrame:
        """A row for each test episode behind a claim, or none if they were not stored."""
        return self._samples[self._samples.claim == _files.as_text(claim)]

    @cached_property
    def _samples(self) -> pd.DataFrame:
        path = self.folder / "samples.csv"
        if not path.exists():
            return pd.DataFrame(columns=list(SAMPLE_TYPES))
        try:
            return pd.read_csv(path, usecols=list(SAMPLE_TYPES), dtype=SAMPLE_TYPES)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error


def find(paths: Sequence[Path | str]) -> list[FinishedRun]:
    """Every notebook's run in these folders, in the order given. An unfinished or repeated one is refused.

    NAME=FOLDER gives a folder's runs a name.
    """
    runs: dict[Path, FinishedRun] = {}
    for name, path in map(_named, paths):
        for folder in _notebook_folders(path.resolve()):
            if folder in runs:
                raise ValueError(f"The run in {_files.short(folder)} is given twice. Name each run once.")
            runs[folder] = _read(folder, name)
    return [part for run in runs.values() for part in _by_place(run)]


def belongs_to_a_run(file: Path) -> bool:
    """Whether writing this file would change a run or a sweep."""
    if any((folder / "run.json").exists() for folder in file.parents[:2]):  # figures/ is one level down
        return True
    return file.name.lower() in SUMMARIES and bool(_below(file.parent))


def _by_place(run: FinishedRun) -> list[FinishedRun]:
    """A run of several methods counts as one run for each method and task. Any other stays whole."""
    placed = {claim: row for claim, row in run.record["claims"].items() if "place" in row}
    methods = {row["place"]["method"] for row in placed.values()}
    parts = []
    for claim, row in placed.items():
        task = dict(row["place"])
        method = task.pop("method")
        name = run.name if run.name and len(methods) == 1 else ", ".join(filter(None, [run.name, method]))
        record = {"claims": {claim: row}, "data": [row["data"]], "settings": run.record["settings"] | task}
        parts.append(replace(run, name=name, record=run.record | record))
    return parts or [run]


def _named(given: Path | str) -> tuple[str, Path]:
    """The name, if there is one, and the folder. Either may hold an equals sign, as a sweep's folders do."""
    pieces = str(given).split("=")
    readings = [("=".join(pieces[:n]).strip(), Path("=".join(pieces[n:])).expanduser()) for n in range(len(pieces))]
    existing = (reading for reading in readings if os.path.isdir(reading[1]) and pieces[-1])
    return next(existing, readings[0])


def _notebook_folders(path: Path) -> list[Path]:
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}. Name the folder of a run or of a sweep.")
    folders = _below(path)
    if not folders:
        raise FileNotFoundError(f"{path} holds no run: there is no run.json in it, or up to two levels below.")
    order = _order_of_the_grid(path)
    return [folder.resolve() for folder in sorted(folders, key=lambda each: order.get(each.parent.name, len(order)))]


def _below(path: Path) -> list[Path]:
    """A notebook that failed in its first cells has left no run.json, but must not be passed over."""
    patterns = [depth + name for depth in DEPTHS for name in ("run.json", "*.failed.ipynb")]
    return sorted({file.parent for pattern in patterns for file in path.glob(pattern)})


def _order_of_the_grid(sweep: Path) -> dict[str, int]:
    """The place of each of a sweep's folders, so that the values that were typed first are the baseline."""
    try:
        names = pd.read_csv(sweep / "sweep.csv", dtype=str)["folder"].unique()
    except (OSError, ValueError, KeyError):
        return {}
    return {name: place for place, name in enumerate(names)}


def _read(folder: Path, name: str) -> FinishedRun:
    record = layout.read_record(folder)
    if record is not None and not record.keys() >= RECORD_KEYS:
        raise ValueError(f"{folder / 'run.json'} is damaged, or was not written by fslkit.")
    if record is None or not record["finished"]:
        raise ValueError(
            f"The run in {_files.short(folder)} has not finished. Run its command again, or name only finished runs."
        )
    return FinishedRun(folder, record, name)
