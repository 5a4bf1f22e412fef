"""Which of a file's first rows is the header of its table."""

from pathlib import Path
from typing import NamedTuple

from fslkit.datasets.tables.messages import TableError, loosely, no_column
from fslkit.datasets.tables.numbers import is_number

HEADER_LINES = 50


class Grid(NamedTuple):
    """Stripped text. Every row is as long as `names`, where an unnamed column has ""."""

    names: list[str]
    rows: list[list[str]]
    separator: str  # "" for a workbook
    source: str  # such as "UTF-8 text with commas"
    notes: list[str]


def header_rank(top: list[list[str]], column: str) -> tuple[int, bool, int, int] | None:
    """How good the best header in these rows is. It names `column`; a fuller row wins, and then one above numbers."""
    ranks = [
        (sum(map(bool, row)), any(map(is_number, below)), -number, len(row))
        for number, (row, below) in enumerate(zip(top, [*top[1:], []], strict=False))
        if loosely(column) in map(loosely, filter(None, row))
    ]
    return max(ranks, default=None)


def best_header(path: Path, tops: dict[str, list[list[str]]], column: str, flag: str = "") -> tuple[str, int]:
    """Which of these ways to read the first rows has the likeliest header, and the number of that row."""
    ranks = {key: rank for key, top in tops.items() if (rank := header_rank(top, column))}
    if ranks:
        best = max(ranks, key=ranks.__getitem__)
        return best, -ranks[best][2]
    rows = [list(filter(None, row)) for top in tops.values() for row in top]
    if not any(rows):
        raise TableError(f"{path} is empty.")
    # The header has the most words. A line that was split at the wrong mark has one at the most.
    names = max(rows, key=lambda row: (sum(cell[0].isalpha() for cell in row), len(row)))
    error = no_column(path, column, names, flag)
    if any(map(is_number, names)):
        raise TableError(f"{error.message} If these are values, add a line of names above them.", flag)
    raise error


def notes_above(rows: list[list[str]]) -> list[str]:
    count = sum(map(any, rows))
    return [f"Skipped {count} {'row' if count == 1 else 'rows'} above the header."] if count else []
