"""Where a run goes, and the record that it keeps there."""

import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fslkit import _files
from fslkit.runs.parameters import ParameterError

FORMAT = 1


def choose_folder(out: str | None, notebooks: Sequence[str], settings: dict[str, Any]) -> Path:
    """`out` if given. Otherwise the same command's unfinished folder if it has one, or else a new folder."""
    if out is None:
        return next(open_folders(notebooks, settings))
    folder = Path(out).expanduser().resolve()
    shipped = folder.is_relative_to(_files.WEIGHTS) or folder.is_relative_to(_files.RESULTS)
    if shipped and not folder.is_relative_to(_files.RESULTS / "runs"):
        raise ParameterError(f"out={out!r} is not allowed: it holds shipped files. Use a folder in results/runs.")
    return folder


@functools.cache
def kit() -> str:
    """A digest of the package's source, which tells two runs of one command apart if the package changed between."""
    return _files.digest(repr([path.read_bytes() for path in sorted(_files.PACKAGE.rglob("*.py"))]))


def read_record(folder: Path) -> dict[str, Any] | None:
    """The run.json of one notebook's folder, or None if there is none."""
    path = folder / "run.json"
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or was not written by fslkit. Choose another folder.") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, and this fslkit reads {FORMAT}. Upgrade fslkit.")
    return record


def find_run(path: str, notebook: str, finished: bool = True) -> tuple[Path, dict[str, Any]]:
    """The folder and record of a notebook's run, given that folder or the one above it."""
    for folder in (Path(path).expanduser() / notebook, Path(path).expanduser()):
        record = read_record(folder)
        if record and record["notebook"] == notebook and (record["finished"] or not finished):
            return folder, record
    raise FileNotFoundError(f"{Path(path).expanduser().resolve()} holds no {'finished ' * finished}run of {notebook}.")


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Write run.json atomically."""
    record = {"format": FORMAT} | relative(record)
    _files.write_text(folder / "run.json", json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def relative(value: Any) -> Any:
    """Plain data with no absolute path in it, since records are passed on and a path can name its owner."""
    if isinstance(value, dict):
        return {relative(key): relative(item) for key, item in value.items()}
    if isinstance(value, list):
        return [relative(item) for item in value]
    if not isinstance(value, str) or os.sep not in value:
        return value
    if not os.path.isabs(value):  # a sentence, which may hold a path
        return _files.without_paths(value, Path.cwd())
    path = Path(value)
    if path.is_relative_to(Path.home()) and not path.is_relative_to(Path.cwd()):
        return f"~/{path.relative_to(Path.home()).as_posix()}"
    return Path(os.path.relpath(path)).as_posix() if path.drive == Path.cwd().drive else path.name


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How two runs' settings differ. A parameter that only one of them has is no difference."""
    before, now = relative(dict(before)), relative(dict(now))
    return [f"{name}={old!r}, not {now[name]!r}" for name, old in before.items() if now.get(name, old) != old]


def open_folders(notebooks: Sequence[str], settings: dict[str, Any]) -> Iterator[Path]:
    """The folders in which this command could go on, or begin."""
    request = json.dumps([sorted(notebooks), settings, os.environ.get("FSLKIT_DATA")], sort_keys=True)
    stem = f"{settings['profile']}-{_files.digest(request)[:6]}"
    for number in itertools.count(1):
        root = _files.runs_folder() / f"{stem}-{number}"
        folders = [root / name for name in notebooks]
        if not all(map(is_finished, folders)) and not any(map(has_lost_its_record, folders)):
            yield root


def has_work(folder: Path) -> bool:
    """Whether a notebook's folder holds anything that took time to make."""
    return is_finished(folder) or any((folder / name).exists() for name in ("checkpoints", "weights", "metrics.csv"))


def has_lost_its_record(folder: Path) -> bool:
    """Whether it holds work, and nothing that says how the work was made."""
    return has_work(folder) and read_record(folder) is None


def is_finished(folder: Path) -> bool:
    """Whether a notebook has run to its end in this folder."""
    record = read_record(folder)
    return record is not None and record["finished"]
