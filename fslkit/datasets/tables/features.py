"""The columns of a table that are its features, and how to tell those that only name the rows."""

import re
from typing import NamedTuple

from fslkit.datasets.tables import Table, numbers
from fslkit.datasets.tables.messages import CellError

MIN_COUNTED = 20  # with fewer rows, 1, 2, 3, ... may well be a dose or an age
PANDAS_INDEX = re.compile(r"unnamed: \d+(?:\.\d+)?|__index_level_\d+__", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(?:.*[\W_])?id|id[\W_].*)|.*[a-z](?:Id|ID)")
# Such a name marks an identifier only if no value repeats. "patientid" does, but "lipid" is a word.
COUNTER_NAME = re.compile(
    r"index|idx|level_0|rows?|row_?names?|obs|#|key|mrn|patient|subject|participant"
    r"|.*(?<!pa|ac)(?<!lip|flu|sol|iqu)(?<!\b[bm])(?<!_[bm])id|.*(?:(?<![aioun])no|nr|number|nummer)\.?",
    re.IGNORECASE,
)
QUANTITY_NAME = re.compile(
    r"(?:age|dose|dosage|height|weight|score|temperature|pressure|income|salary|price|population)(?:[\W_].*)?",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"\d[\d.,'’\s]*(?:[eE]\+?\d+)?")  # with no sign or unit


class Features(NamedTuple):
    numbers: list[str]  # for `Table.numbers`, which will not raise on them
    categories: list[str]  # for `Table.labels`
    left_out: dict[str, str]  # every other column but the target and the time, with the reason


def identifier(table: Table, name: str) -> str | None:
    """For a column of numbers that only names its rows, "row numbers" or "an identifier"; or else None."""
    if PANDAS_INDEX.fullmatch(name):
        return "row numbers"
    try:
        values = table.parse(name).values
    except CellError:
        values = numbers.roughly(table.cells[name].dropna()).dropna()
    if values.empty or (values % 1).any() or not all(map(_DIGITS.fullmatch, table.cells[name][values.index])):
        return None
    if ID_NAME.fullmatch(name):
        return "an identifier"
    if not values.is_unique or QUANTITY_NAME.fullmatch(name):
        return None
    if len(values) >= MIN_COUNTED and values.max() - values.min() == len(values) - 1:
        return "row numbers"
    return "an identifier" if COUNTER_NAME.fullmatch(name) else None


def has_units(table: Table, name: str) -> bool:
    """Whether most of a column is numbers with a word, such as "3 mm", which count as text."""
    cells = table.column(name).dropna()
    return sum(numbers.has_unit(cell) or numbers.is_number(cell) for cell in cells) > len(cells) / 2
