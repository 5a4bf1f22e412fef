"""The table reader's errors, and how it matches and shows the names of columns."""

import difflib
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

MAX_LISTED, MAX_SHOWN = 30, 60  # names in one message, and characters of one cell


class TableError(ValueError):
    """A fault in a table. `message` says how to mend the file, and `flag` what a command line can give instead."""

    def __init__(self, message: str, flag: str = "") -> None:
        super().__init__(f"{message} {flag}".strip())
        self.message, self.flag = message, flag

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return TableError, (self.message, self.flag)  # so that it can leave a worker process


class CellError(TableError):
    """A fault in some cells of one column. The message shows the first, and `cause` is its short form."""

    def __init__(self, cells: pd.Series, fault: str, remedy: str, flag: str = "") -> None:
        cell, row = shown(cells.iloc[0]), cells.index[0]
        super().__init__(f"{cell} in column {cells.name!r}, row {row} (counting from 0), {fault}. {remedy}", flag)
        self.cause = f"{cell} in row {row} {fault}"
        self.rows = cells.index

    def within(self, path: Path) -> "CellError":
        """The same fault, with the name of its file."""
        self.message = f"{path}: {self.message}"
        self.args = (f"{self.message} {self.flag}".strip(),)
        return self


def shown(cell: str) -> str:
    return repr(cell if len(cell) <= MAX_SHOWN else f"{cell[:MAX_SHOWN]}...")


def listed(names: Sequence[str]) -> str:
    """Names on one line, with a name that holds a line break or a control character in quotes."""
    first = ", ".join(name if name.isprintable() else shown(name) for name in names[:MAX_LISTED])
    return first + f" and {len(names) - MAX_LISTED:,} more" * (len(names) > MAX_LISTED)


def loosely(name: str) -> str:
    """A name without what people cannot see or do not mind: its case, its spacing and the form of its accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def label_key(label: str) -> str:
    """What is the same in every way of typing a label."""
    return loosely(label).rstrip(".")


def matches(name: str, names: Sequence[str]) -> list[str]:
    """The names that someone who typed `name` means: those spelled just so, or else those spelled nearly so."""
    name = unicodedata.normalize("NFC", name)
    return [each for each in names if each == name] or [each for each in names if loosely(each) == loosely(name)]


def no_column(path: Path, name: str, names: Sequence[str], flag: str = "") -> TableError:
    by_key = {loosely(each): each for each in names}
    close = difflib.get_close_matches(loosely(name), by_key, 1)
    advice = f" Did you mean {by_key[close[0]]!r}?" if close else ""
    columns = listed([each[:MAX_SHOWN] for each in names])
    return TableError(f"{path} has no column {name!r}.{advice} Its columns are: {columns}.", flag)
