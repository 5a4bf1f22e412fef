"""Which columns of a user's table are features, and why each of the others is not."""

from collections.abc import Sequence

import numpy as np

from fslkit.apply.table_dates import are_numbered_dates
from fslkit.datasets.tables import Table, numbers
from fslkit.datasets.tables.features import Features, has_units, identifier
from fslkit.datasets.tables.messages import CellError, TableError, shown

MAX_CATEGORIES = 30
MAX_CODES = 10  # a column of so few values may hold codes, such as 0, 1, 2 and 3+
STRAY_SHARE = 0.1  # of a column's cells; more faults than this are a pattern, and not slips of the hand


def choose_features(
    table: Table,
    target: str,
    names: list[str] | None = None,
    *,
    categories: bool = False,
    skip: Sequence[str] = (),
) -> Features:
    """The named columns, or else every column of numbers. With `categories`, also text whose values repeat.

    A cell that cannot be read raises if its column is named. Otherwise a few such cells become missing in `table`.
    `skip` has the columns that serve another purpose, such as the time.
    """
    target = table.name(target)
    left_out = dict.fromkeys(table.unnamed, "no name")
    others = [name for name in table.cells if name != target and name not in skip]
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


def _objection(table: Table, name: str, categories: bool) -> str | None:
    kind = table.kind(name)
    if kind in ("empty", "dates"):
        return kind
    if kind == "text":
        cells = table.column(name).dropna()
        is_varied = cells.nunique() > min(MAX_CATEGORIES, max(2, len(cells) / 2))
        if (is_varied or not categories) and has_units(table, name):
            return f"numbers with a unit, such as {shown(cells.iloc[0])}: move the unit into the header to use them"
        if not categories:
            return "text"
        if is_varied:
            return f"text with {cells.nunique():,} different values in {len(cells):,} rows, too varied for categories"
        return "the same in every row" if cells.nunique() == 1 and len(cells) == len(table.cells) else None
    if reason := identifier(table, name) or _clear_stray_cells(table, name, categories):
        return reason
    values = table.parse(name).values
    if values.nunique() == 1 and len(values) == len(table.cells) > 1:
        return "the same in every row"
    return "dates, written as numbers" if are_numbered_dates(table, name) else None


def _clear_stray_cells(table: Table, name: str, categories: bool) -> str | None:
    """Make a column's unreadable cells missing, with a note. Raise if they are many.

    If they are most of the column, it is not a column of numbers after all, and the reason is returned.
    """
    cells = table.cells[name].dropna()
    faults: list[CellError] = []
    while name not in table.parsed:
        try:
            table.parse(name)
        except CellError as fault:
            if fault.flag:  # the numbers could be read in two ways
                raise
            faults.append(fault)
            table.cells.loc[fault.rows, name] = np.nan
    if not faults:
        return None

    n_faulty = sum(len(fault.rows) for fault in faults)
    if n_faulty > len(cells) / 2:
        table.cells[name] = cells
        del table.parsed[name]
        return faults[0].cause
    advice = " If they are codes, name the column in --categories." * (categories and cells.nunique() <= MAX_CODES)
    if n_faulty > max(1, STRAY_SHARE * len(cells)):
        message = f"{faults[0].message} The column has {n_faulty:,} such cells."
        raise TableError(message, f"Or leave it out, by naming the others in --features.{advice}")
    table.notes.append(f"Cells of {name!r} that are taken as missing: {n_faulty:,} ({faults[0].cause}).{advice}")
    return None


def _check(table: Table, name: str, target: str, categories: bool) -> None:
    kind = table.kind(name)
    is_compact = kind == "dates" and numbers.plain(table.column(name).dropna()) is not None
    if name == target or not (kind == "numbers" or is_compact or (categories and kind == "text")):
        held = "is the target" if name == target else "is empty" if kind == "empty" else f"holds {kind}"
        allowed = "numbers or categories" if categories else "numbers"
        raise TableError(
            f"Column {name!r} cannot be a feature: it {held}, and features are other columns of {allowed}."
        )
    if kind != "text":
        table.numbers([name])
