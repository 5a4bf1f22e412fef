"""Which columns of a table are features, and why each of the others is not.

features = choose_features(table, target, names, categories=True)     # `names` is the flag --features
x = table.numbers(features.numbers)                                   # booleans are 0 and 1; NaN where missing
groups = {name: table.labels(name) for name in features.categories}   # text; NaN where missing
"""

import re
from typing import NamedTuple

from fslkit.datasets.tables import Table
from fslkit.datasets.tables import numbers as _table_numbers
from fslkit.datasets.tables.messages import CellError, TableError, shown
from fslkit.datasets.tables.time import Time

MAX_CATEGORIES = 30
MAX_CODES = 10  # a column of so few values may hold codes, such as 0, 1, 2 and 3+
MIN_COUNTED = 20  # with fewer rows, 1, 2, 3, ... may well be a dose or an age
WHOLE_NUMBER = re.compile(r"\d+(?:[.,]00?)?")
PANDAS_INDEX = re.compile(r"unnamed: \d+(?:\.\d+)?|__index_level_\d+__", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(?:.*[\W_])?id|id[\W_].*)|.*[a-z](?:Id|ID)")
COUNTER_NAME = re.compile(
    r"index|idx|level_0|rows?|row_?names?|obs|#|key|mrn|patient|subject|participant|(?:.*[\W_])?(?:no|nr|number)\.?",
    re.I,
)
QUANTITY_NAME = re.compile(r"(?:age|dose|dosage|height|weight|score|temperature)(?:[\W_].*)?", re.I)


class Features(NamedTuple):
    numbers: list[str]  # for `Table.numbers`, which will not raise on them
    categories: list[str]  # for `Table.labels`
    left_out: dict[str, str]  # every other column but the target and the time, with the reason


def choose_features(
    table: Table, target: str, names: list[str] | None = None, *, categories: bool = False, time: Time | None = None
) -> Features:
    """The named columns, or else every one that can serve. With `categories`, text that recurs can.

    A fault in a named column raises. Any other column is left out for it, and never stops a run.
    """
    target = table.name(target)
    left_out = dict.fromkeys(table._reading.unnamed, "no name")
    others = [name for name in table.cells if name != target and not (time and name in time.columns)]
    if names is None:
        left_out |= {name: reason for name in others if (reason := _objection(table, name, categories))}
        chosen = [name for name in others if name not in left_out]
    else:
        chosen = list(dict.fromkeys(map(table.name, names)))
        left_out |= {name: "not asked for" for name in others if name not in chosen}
        for name in chosen:
            _check(table, name, target, categories)
    text = [name for name in chosen if table.kind(name) == "text"]
    return Features([name for name in chosen if name not in text], text, left_out)


def identifier(table: Table, name: str) -> str | None:
    """For a column of numbers that only names its rows, "row numbers" or "an identifier"; or else None."""
    name = table.name(name)
    if PANDAS_INDEX.fullmatch(name):
        return "row numbers"
    cells = table.column(name).dropna()
    if cells.empty or not all(map(WHOLE_NUMBER.fullmatch, cells.to_numpy())):
        return None
    values = cells.str.replace(",", ".").astype(float)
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
    return sum(_table_numbers.has_unit(cell) or _table_numbers.is_number(cell) for cell in cells) > len(cells) / 2


def _objection(table: Table, name: str, categories: bool) -> str | None:
    kind, cells = table.kind(name), table.column(name).dropna()
    if kind in ("empty", "dates"):
        return kind
    if kind == "text":
        is_varied = cells.nunique() > min(MAX_CATEGORIES, max(2, len(cells) / 2))
        if (is_varied or not categories) and has_units(table, name):
            return f"numbers with a unit, such as {shown(cells.iloc[0])}: move the unit into the header to use them"
        if not categories:
            return "text"
        if is_varied:
            return f"text with {cells.nunique():,} different values in {len(cells):,} rows, too varied for categories"
        return "the same in every row" if cells.nunique() == 1 and len(cells) == len(table.cells) else None
    try:
        values = table._numbers(name).values
    except CellError as error:
        if error.flag:
            return f"{error.cause}: give --decimal to use it"
        could_be_coded = categories and cells.nunique() <= MAX_CODES
        return error.cause + ": --categories takes it as categories" * could_be_coded
    if values.nunique() == 1 and len(values) == len(table.cells) > 1:
        return "the same in every row"
    return identifier(table, name)


def _check(table: Table, name: str, target: str, categories: bool) -> None:
    kind = table.kind(name)
    is_compact = kind == "dates" and _table_numbers.plain(table.column(name).dropna()) is not None
    if name == target or not (kind == "numbers" or is_compact or (categories and kind == "text")):
        held = "is the target" if name == target else "is empty" if kind == "empty" else f"holds {kind}"
        allowed = "numbers or categories" if categories else "numbers"
        raise TableError(
            f"Column {name!r} cannot be a feature: it {held}, and features are other columns of {allowed}."
        )
    if kind != "text":
        table.numbers([name])
