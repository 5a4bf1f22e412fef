"""A run's folder and its record. The folder takes only the work of that run, and is left alone once it is finished."""

import itertools
import shutil
import time
from pathlib import Path
from typing import Any, NoReturn

from filelock import BaseFileLock, FileLock, Timeout

from fslkit import _files
from fslkit.runs import kernel, layout
from fslkit.runs.plan import Request

_locks: dict[str, BaseFileLock] = {}  # by notebook, so that opening a run again lets go of the earlier folder


class Folder:
    """Takes the folder that a request names. `record` is what its run.json will hold."""

    def __init__(self, request: Request, record: dict[str, Any]):
        self._request, self.record = request, record
        self._enter(self._first_root())

    def add_data(self, source: str, fingerprint: str) -> None:
        """Record data that the run reads, unless the folder holds work that was done on other data."""
        earlier = self._earlier["data"] if self._earlier else {}
        is_first = not self.record["data"]
        if earlier and earlier.get(source) != fingerprint and (source in earlier or is_first):
            self._refuse(f"other data ({', '.join(earlier)}, not this {source})")
        if self.record["finished"] and self.record["data"].get(source) != fingerprint:
            self.for_writing()
        self.record["data"][source] = fingerprint

    def for_writing(self) -> Path:
        """The folder to write to. After a finished one that is a new one, which starts with what this kernel made."""
        made_here = self.record["finished"]
        if not made_here and not (self._earlier and self._earlier["finished"]):
            return self.path
        if not made_here and kernel.started_by_the_kit():
            self.release()
            raise kernel.AlreadyFinished
        finished = self.path
        self.record["finished"] = False
        self._enter(self._next_root())
        if made_here:
            left_behind = shutil.ignore_patterns(".*", "run.json", "*.ipynb", "*.html")
            shutil.copytree(finished, self.path, ignore=left_behind, dirs_exist_ok=True)
        print(f"{_files.short(finished)} is finished, and stays as it is. Going on in {_files.short(self.path)}")
        return self.path

    def write_record(self) -> None:
        """Write run.json. It keeps naming an earlier start's data until this one has shown that its own is the same."""
        self.record["seconds"] = round(time.monotonic() - self._started, 1)
        unchecked = self._earlier["data"] if self._earlier and not self.record["finished"] else {}
        layout.write_record(self.path, self.record | {"data": unchecked | self.record["data"]})

    def release(self) -> None:
        """Let another process use the folder."""
        if self._request.name in _locks:
            _locks[self._request.name].release()

    def _enter(self, root: Path) -> None:
        self.release()
        self.path, self._started = root / self._request.name, time.monotonic()
        _files.make_folder(self.path)
        lock = _locks[self._request.name] = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise RuntimeError(f"Another run is using {self.path}. Wait for it, or choose another `out`.") from None

        if layout.has_lost_its_record(self.path):
            self._refuse("no run.json, so nothing says how its work was made")
        self._earlier = layout.read_record(self.path) if layout.has_work(self.path) else None
        if self._earlier is None:
            self.write_record()
        elif changes := self._changes_from(self._earlier):
            self._refuse(f"other settings ({'; '.join(changes)})")

    def _changes_from(self, record: dict[str, Any]) -> list[str]:
        before, now = (each["settings"] | {"from": each.get("from")} for each in (record, self.record))
        return layout.changes(before, now)

    def _first_root(self) -> Path:
        return layout.choose_folder(self._request.values["out"], [self._request.name], self._request.asked())

    def _next_root(self) -> Path:
        def is_open(root: Path) -> bool:
            record = layout.read_record(root / self._request.name)
            if record is None:
                return not layout.has_work(root / self._request.name)
            return not record["finished"] and not self._changes_from(record)

        first = self._first_root()
        if self._request.values["out"] is None:
            return first
        return next(filter(is_open, (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))))

    def _refuse(self, what: str) -> NoReturn:
        self.release()
        where = _files.short(self.path)
        raise FileExistsError(f"{where} holds a run with {what}. Choose another `out`, or delete that folder.")
