"""Where the kit keeps its files, and how it writes one without ever leaving half of it."""

import errno
import hashlib
import os
import pickle
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from platformdirs import user_cache_path

if TYPE_CHECKING:
    import pandas as pd

PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (PACKAGE / "notebooks").is_dir()  # the wheel carries these folders inside the package
HOME = PACKAGE.parent if IN_CHECKOUT else PACKAGE
NOTEBOOKS = HOME / "notebooks"
WEIGHTS = HOME / "weights"
RESULTS = HOME / "results"
FEATURES = HOME / "data" / "features"
READING_ORDER = (
    "start_here",
    "maml_sinusoid",
    "maml_omniglot",
    "maml_results",
    "maml_rivals",
    "moca_sinusoid",
    "moca_classification",
    "moca_bouncing_balls",
    "moca_images",
    "firth_features",
)
UNREADABLE = (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError)  # how torch.load meets a bad file
OUTPUT_LIST = ".fslkit-outputs"  # see claim_outputs

_PARTIAL = ".partial-"  # a scratch folder is named .partial-HOST-PID-RANDOM, after its writer
_HOST = hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]
_ABANDONED_AFTER_SECONDS = 24 * 60 * 60
_SIGNED_NUMBER = re.compile(r"[+-](?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?")
_BEFORE_A_PATH = r"^|[^\w/+.~-]|file://|\x1b\[[\d;]*m"  # not part of a URL or of base 64; the last is a colour code
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_NO_ROOM = (*_NO_SPACE, errno.EFBIG)  # the last is a limit on the size of one file
_REPLACE_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0)  # seconds
_TORCH_WRITE_FAILED = re.compile("PytorchStreamWriter failed|unexpected pos|iostream error")


class _CannotWrite(OSError):
    """A write failed for lack of space or permission. The message is one line, with the path and the remedy."""


def notebook_names() -> list[str]:
    """The names of the kit's notebooks, sorted."""
    return sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))


def in_reading_order(names: Sequence[str]) -> list[str]:
    """The kit's notebooks among these names, and then any others."""
    return [name for name in READING_ORDER if name in names] + [name for name in names if name not in READING_ORDER]


def _chosen_cache() -> Path | None:
    """The folder that FSLKIT_CACHE names, if it is set."""
    name = os.environ.get("FSLKIT_CACHE")
    return Path(name).expanduser().resolve() if name else None


def user_cache() -> Path:
    """The folder for state that never belongs in a checkout, such as IPython's and matplotlib's. It may not exist."""
    return _chosen_cache() or user_cache_path("fslkit")


def cache_folder() -> Path:
    """The folder for downloads and caches: FSLKIT_CACHE, or else a checkout's data/, or else the user's cache."""
    return _chosen_cache() or (HOME / "data" if IN_CHECKOUT else user_cache())


def tool_folders() -> dict[str, str]:
    """The variables that keep IPython and matplotlib from making folders of their own in the user's home."""
    with suppress(OSError):  # both fall back on a temporary folder, with a warning
        user_cache().mkdir(parents=True, exist_ok=True)
    return {name: os.environ.get(name, str(user_cache() / name.lower())) for name in ("IPYTHONDIR", "MPLCONFIGDIR")}


def runs_folder() -> Path:
    """The folder for runs that were given no folder of their own."""
    default = (HOME if IN_CHECKOUT else Path.cwd()) / "results" / "runs"
    return Path(os.environ.get("FSLKIT_RUNS") or default).expanduser().resolve()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` only if the block succeeds.

    A full disk, a file too large or a folder that cannot be written raises an OSError that names `path` and the remedy.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(path.parent)
        scratch = tempfile.TemporaryDirectory(prefix=f"{_PARTIAL}{_HOST}-{os.getpid()}-", dir=path.parent)
    except OSError as error:
        raise _cannot_write(path, error) from error
    with scratch:
        draft = Path(scratch.name) / path.name
        try:
            yield draft
            _replace(draft, path)
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise _cannot_write(path, error) from error
            raise
        except RuntimeError as error:
            if _TORCH_WRITE_FAILED.search(str(error)):  # torch.save reports a failed write so, without the errno
                cause = OSError(errno.ENOSPC, "The disk is full, or the file is larger than this system allows")
                raise _cannot_write(path, cause) from error
            raise


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses to replace a file while another program has it open, which is often for a moment only."""
    for pause in _REPLACE_PAUSES:
        with suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(pause)
    raise _CannotWrite(f"Cannot replace {path}: it is protected, or open in another program. Close it and try again.")


def _clear_abandoned(folder: Path) -> None:
    """Remove the scratch folders that killed writers left in this folder."""
    for scratch in folder.glob(f"{_PARTIAL}*"):
        with suppress(OSError):  # its writer may finish, or a neighbour may clear it, at any moment
            if _is_abandoned(scratch):
                shutil.rmtree(scratch)


def _is_abandoned(scratch: Path) -> bool:
    """Whether its writer has died. Another machine's processes cannot be seen, so there a day's silence decides."""
    if writer := re.match(rf"{_PARTIAL}{_HOST}-(\d+)-", scratch.name):
        return not psutil.pid_exists(int(writer[1]))
    if not re.fullmatch(rf"{_PARTIAL}(\w{{8}}-\d+-)?\w{{8}}", scratch.name):  # 0.1.0 named no writer
        return False  # it is the user's own
    last_write = max(each.stat().st_mtime for each in (scratch, *scratch.rglob("*")))
    return time.time() - last_write > _ABANDONED_AFTER_SECONDS


def _cannot_write(path: Path, error: OSError) -> _CannotWrite:
    """The error to show for a failed write, with the setting that moves this kind of file."""
    if path.is_relative_to(runs_folder()):
        setting = " with --out or FSLKIT_RUNS"
    elif path.is_relative_to(cache_folder()):
        setting = " with FSLKIT_CACHE"
    else:
        setting = ""
    remedy = "Free some space, or choose" if error.errno in _NO_SPACE else "Choose"
    return _CannotWrite(f"Cannot write to {path}: {error.strerror}. {remedy} another folder{setting}.")


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically."""
    with atomic(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_csv(path: Path, table: "pd.DataFrame", **options: Any) -> None:
    """Write a table atomically, so that a spreadsheet takes its text for text. `options` are those of `to_csv`."""

    def safe(cell: Any) -> Any:
        return as_text(cell) if isinstance(cell, str) else cell

    table = table.rename(index=safe, columns=safe)
    table = table.apply(lambda column: column if column.dtype.kind in "biuf" else column.astype(object).map(safe))
    options = {"index": "index_label" in options} | options
    text = table.to_csv(lineterminator="\n", **options)
    if "\r" in text:  # the csv module quotes a carriage return only if the lines end in one
        text = table.to_csv(lineterminator="\r\n", **options)
    write_text(path, text)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that opens like a formula. An apostrophe keeps it text."""
    is_formula = cell.lstrip().startswith(tuple("=+-@")) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def csv_path(out: Path | str) -> Path:
    """The path of a table to be written, or a message."""
    path = Path(out).expanduser()
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise ValueError(f"The output must be a file whose name ends in .csv, not {path}.")
    return path


@contextmanager
def claim_outputs(command: str, *paths: Path) -> Iterator[None]:
    """Reserve every file that a command may write, its side files too. Do the work and the writing inside the block:

        with claim_outputs("stream", out, out.with_suffix(".png")):
            ...

    On entry it makes the folders, and raises FileExistsError for a file that is not this command's own. A file is its
    own if the command wrote it under this name and nobody has changed it since. To know that, the block ends by adding
    a line for each file to a hidden list in the file's folder. A path that the block never writes does no harm.
    """
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{short(path)} is a folder. Choose another name for the output.")
        if path.exists() and not _is_listed(command, path):
            raise FileExistsError(
                f"{short(path)} is in the way: `fslkit {command}` did not write it, or it has been changed since. "
                "Choose another name for the output, or move that file."
            )
    for path in paths:
        make_folder(path.parent)
    try:
        yield
    finally:  # a command that fails halfway may have written some of them
        for path in paths:
            if path.is_file() and not _is_listed(command, path):
                with (path.parent / OUTPUT_LIST).open("a", encoding="ascii") as listed:
                    listed.write(_output_line(command, path))


def _output_line(command: str, path: Path) -> str:
    """The command, and one digest of the file's name and content."""
    return f"{command} {hashlib.sha256(os.fsencode(path.name) + path.read_bytes()).hexdigest()}\n"


def _is_listed(command: str, path: Path) -> bool:
    listed = path.parent / OUTPUT_LIST
    return listed.is_file() and _output_line(command, path) in listed.read_text(encoding="ascii", errors="replace")


def make_folder(path: Path) -> None:
    """Create a folder, and prove that it can be written."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise _cannot_write(path, error) from error


def short(path: Path) -> str:
    """A path as it is best shown: from the working folder, or from the checkout, if it lies below one."""
    base = next((base for base in (Path.cwd(), HOME) if path.is_relative_to(base)), None)
    return os.fspath(path.relative_to(base) if base else path)


def without_paths(data: Any, root: Path, others: Iterable[Path] = ()) -> Any:
    """Text, or lists and dicts that hold text, with none of this machine's folders in it, so that it can be passed on.

    A path below the run's `root` or the working folder becomes relative. The home folder becomes `~`. The folders of
    Python, the kit, its data and any `others` become `...`.
    """
    hidden = [*others, *folders_of([os.environ.get("FSLKIT_DATA")]), PACKAGE.parent, cache_folder(), runs_folder()]
    hidden += map(Path, [sys.prefix, sys.base_prefix, tempfile.gettempdir()])
    marks = dict.fromkeys(hidden, "...") | {Path.home(): "~", Path.cwd(): ".", root.absolute(): "."}
    spellings = {
        spelling: mark
        for folder, mark in marks.items()
        for form in (folder, folder.resolve())
        for spelling in (str(form), form.as_posix(), str(form).replace("\\", "\\\\"))  # a repr doubles backslashes
        if form.name  # a file system's root begins every path
    }
    longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    pattern = re.compile(rf"({_BEFORE_A_PATH})({longest_first})(?![\w-]|\.\w)")

    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: cleaned(value) for key, value in item.items()}
        if isinstance(item, list):
            return [cleaned(value) for value in item]
        if isinstance(item, str) and any(spelling in item for spelling in spellings):  # few pictures pass this
            return pattern.sub(lambda found: found[1] + spellings[found[2]], item)
        return item

    return cleaned(data)


def folders_of(values: Iterable[Any]) -> list[Path]:
    """The folder that holds each of these values that is an absolute path."""
    return [Path(value).parent for value in values if isinstance(value, str) and os.path.isabs(value)]


def digest(text: str) -> str:
    """Twelve hexadecimal digits that depend on the text alone."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
