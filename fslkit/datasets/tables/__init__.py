"""Read a user's table, as a spreadsheet or a program saves it. docs/tables.md says what is read, and how.

table = read_table(path, "sales", decimal=",")    # the cells, as text
target = table.name("sales")                      # as the file spells it
table.numbers([target]), table.labels(target)     # a column is parsed only when it is asked for
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from fslkit.datasets.tables import dates, numbers, rows, text, workbook
from fslkit.datasets.tables.header import Grid
from fslkit.datasets.tables.messages import CellError, TableError, label_key, matches, no_column
from fslkit.datasets.tables.numbers import Numbers

MAX_BYTES, MAX_ROWS = 200_000_000, 1_000_000
MISSING = ["", "na", "n/a", "#n/a", "nan", "null"]

_MARKS = {None: None, ".": ".", ",": ",", "point": ".", "comma": ","}
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".feather", ".sav", ".dta", ".pdf", ".gz", ".zip")
_SHORTEST_WORD = 3  # letters
_SAMPLE = 200  # the cells, spread over a column, that decide its kind


@dataclass(eq=False)
class Table:
    """A table's cells, and how they were read. Rows count from 0, without the empty ones.

    Every method takes a column's name as a user types it, in any case and with either form of its accents.
    """

    cells: pd.DataFrame  # stripped text, or NaN where a cell is missing
    path: Path
    separator: str  # "" for a workbook
    source: str  # such as "UTF-8 text with commas"
    decimal: str | None  # the decimal mark, if the user gave one
    date_order: str | None  # "dmy", "mdy" or "ymd", if the user gave one
    notes: list[str]  # a sentence for each kind of row or cell that was skipped
    blank: list[str]  # the columns with nothing in them, not even "NaN"
    unnamed: list[str] = field(default_factory=list)  # the columns that were dropped for lack of a name
    parsed: dict[str, Numbers] = field(default_factory=dict)  # the columns that have been read as numbers so far

    def name(self, name: str) -> str:
        """The file's own spelling of a column's name, or a message that lists the columns."""
        if name in self.cells:
            return name
        found = matches(name, list(self.cells))
        if len(found) != 1:
            raise no_column(self.path, name, list(self.cells))
        return found[0]

    def column(self, name: str) -> pd.Series:
        """The cells of one column."""
        return self.cells[self.name(name)]

    def kind(self, name: str) -> str:
        """What most cells of a column are: "dates", "numbers", "text" or "empty". True and False are numbers."""
        cells = self.column(name).dropna()
        if cells.empty:
            return "empty"
        if dates.are_compact(_sample(cells)):
            return "dates"
        if numbers.plain(_sample(cells)) is not None or self.is_boolean(name):
            return "numbers"
        sample = numbers.present(_sample(cells))
        if sum(map(dates.is_date, sample)) > len(sample) / 2:
            return "dates"
        return "numbers" if sum(map(numbers.is_number, sample)) > len(sample) / 2 else "text"

    def is_boolean(self, name: str) -> bool:
        """Whether a column holds only True and False, or yes and no. As numbers they are 1 and 0."""
        return numbers.booleans(self.column(name).dropna()) is not None

    def numbers(self, names: list[str]) -> pd.DataFrame:
        """These columns as floats, with NaN where a cell is missing. A cell that cannot be read raises."""
        columns = {name: self.parse(name).values for name in names}
        return pd.DataFrame(columns, index=self.cells.index, columns=names, dtype=float)

    def labels(self, name: str) -> pd.Series:
        """A column as labels. Spellings of one label, such as 1 and 1.0 or Cat and cat, all become the commonest."""
        cells = self.column(name)
        spellings = defaultdict(list)
        for cell in cells.value_counts(sort=False).sort_values(ascending=False, kind="stable").index:
            is_number = re.fullmatch(numbers.NUMBER, cell)
            spellings[Decimal(cell.translate(numbers.TO_PYTHON)) if is_number else label_key(cell)].append(cell)
        is_boolean = self.is_boolean(name)
        alike = (group for key, group in spellings.items() if is_boolean or not _case_may_matter(key, group))
        commonest = {cell: group[0] for group in alike for cell in group[1:]}
        return cells.mask(cells.isin(commonest), cells.map(commonest))

    def parse(self, name: str) -> Numbers:
        """One column's numbers, without its missing cells. A cell that cannot be read raises CellError."""
        name = self.name(name)
        if name not in self.parsed:
            separator = self.separator if len(self.cells.columns) > 1 else ""
            try:
                self.parsed[name] = numbers.parse(
                    self.cells[name].dropna(), self.decimal, lambda: self._mark, separator
                )
            except CellError as error:
                raise error.within(self.path) from None
        return self.parsed[name]

    @cached_property
    def _mark(self) -> str | None:
        """The decimal mark, if the columns that show one agree."""
        columns = (self.cells[name].dropna() for name in self.cells if self.kind(name) == "numbers")
        marks = set(map(numbers.mark_of, columns)) - {None}
        return marks.pop() if len(marks) == 1 else None


def read_table(
    path: Path | str,
    column: str,
    *,
    lower: bool = False,
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read delimited text or an .xlsx workbook. The header is the row that names `column`.

    lower       puts the names of the columns in lower case
    decimal     "point" or "comma", or the mark itself
    date_order  "dmy", "mdy" or "ymd", for dates such as 01/02/03
    encoding    any that Python knows
    sheet       the name of a workbook's sheet

    The last four are worked out from the file, unless they are given.
    """
    path = Path(path).expanduser()
    if decimal not in _MARKS:
        raise TableError(f"The decimal mark must be 'point' or 'comma', not {decimal!r}.")
    if date_order not in (None, *dates.ORDERS):
        raise TableError(f"The order of dates must be 'dmy', 'mdy' or 'ymd', not {date_order!r}.")
    grid = _read_grid(path, column, encoding, sheet, _MARKS[decimal] or ".")

    # Joined files repeat their header. In a table of one column, an empty cell is a missing value.
    filled = [row for row in grid.rows if row != grid.names and (any(row) or len(row) == 1)]
    if not filled:
        raise TableError(f"{path} has a header but no rows.")
    given = [name.lower() for name in grid.names] if lower else grid.names
    target, *twins = matches(column, given)
    if twins:
        raise TableError(f"{path} has two columns named {target!r}. Rename one.")

    cells = pd.DataFrame(filled, columns=_distinct(given), dtype=object)
    unnamed = [place for place, name in enumerate(given) if not name]
    blank = [name for name in cells if not any(cells[name].to_numpy())]
    cells, notes = rows.without_remarks(cells.mask(cells.isin(_in_every_case(MISSING))), target)
    rows.refuse_summary(path, cells, target)
    table = Table(cells, path, grid.separator, grid.source, _MARKS[decimal], date_order, grid.notes + notes, blank)

    # A column without a name holds row numbers, unless it holds dates, as the index of a data frame may.
    kinds = {name: table.kind(name) for name in cells.columns[unnamed]}
    table.cells = cells.drop(columns=[name for name, kind in kinds.items() if kind != "dates"])
    table.unnamed = [name for name, kind in kinds.items() if kind not in ("dates", "empty")]
    return table


def _read_grid(path: Path, column: str, encoding: str | None, sheet: str | None, decimal: str) -> Grid:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise TableError(f"{path} is a {path.suffix} file, which cannot be read. Save the table as .csv or .xlsx.")
    if path.stat().st_size > MAX_BYTES:
        raise TableError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB. Split it.")
    content = path.read_bytes()
    if content.startswith(workbook.SIGNATURE):
        grid = workbook.read_workbook(path, content, column, MAX_BYTES, MAX_ROWS + 1, sheet, decimal)
    elif sheet is not None:
        raise TableError(f"{path} is text, and has no sheets.", "Leave out --sheet.")
    else:
        grid = text.read_text(path, content, column, MAX_ROWS + 1, encoding)
    if len(grid.rows) > MAX_ROWS:
        raise TableError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Split it.")
    return grid


def _case_may_matter(key: Decimal | str, spellings: list[str]) -> bool:
    """Whether these are codes, such as the letters a and A or the genotypes AaBb and aabb, and not one word."""
    if isinstance(key, Decimal):
        return False
    usual = (cell in (cell.lower(), cell.upper(), cell.capitalize(), cell.title()) for cell in spellings)
    return len(key) < _SHORTEST_WORD or not all(usual)


def _sample(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: 1 + len(cells) // _SAMPLE]


def _distinct(names: list[str]) -> list[str]:
    """A name of its own for each column: "column 3" for one without, and "note (2)" for the second "note"."""
    taken: dict[str, None] = {}
    counts: Counter[str] = Counter()
    own = set(names)
    for place, name in enumerate(names, 1):
        chosen = stem = name or f"column {place}"
        while chosen in taken or (chosen != name and chosen in own):
            counts[stem] += 1
            chosen = f"{stem} ({counts[stem] + 1})"
        taken[chosen] = None
    return list(taken)


def _in_every_case(words: list[str]) -> np.ndarray:
    """Each spelling of these short words, which is far cheaper than the lower case of each cell."""
    spellings = {"".join(letters) for word in words for letters in product(*zip(word, word.upper(), strict=True))}
    return np.array(sorted(spellings), dtype=object)
