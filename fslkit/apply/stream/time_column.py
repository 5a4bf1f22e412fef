"""Which column of a table is its time, and the order of the rows in time.

time = find_time(table, target, name)     # `name` is the flag --time; None if the table has no time
rows = time.order if time else table.cells.index
y = table.numbers([target]).loc[rows]     # oldest first, and still indexed by the file's row numbers
result.set_axis(rows).sort_index()        # back in the file's order
"""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from fslkit.apply import table_dates
from fslkit.apply.table_dates import DATE_NAME, Dates, are_numbered_dates, is_in_order
from fslkit.datasets.tables import Table
from fslkit.datasets.tables.dates import ORDERS
from fslkit.datasets.tables.messages import CellError, TableError, listed, loosely, shown

NO_TIME = "none"
PLAIN_NAME = re.compile(r"date|date[ _]?time|time[ _]?stamp|datum|fecha|time|day|week|month|quarter|period|ds|column 1")
YEAR_NAME = re.compile(r"year|yr|jahr|année|año")
TIME_NAME = re.compile(
    rf"{PLAIN_NAME.pattern}|{DATE_NAME.pattern}|ts|dt|epoch|unix.*|yyyymm|year_?month|.*_at"
    rf"|(?:.*[\W_])?(?:{YEAR_NAME.pattern})(?:[\W_].*)?"
)
CLOCK_NAME = re.compile(r"time|time[ _]of[ _]day|hour|hr|clock|uhrzeit|zeit|heure|hora|ora")
MOSTLY = 0.9  # the share of steps that must go one way, for a column to be nearly in order
DIRECTIONS = {
    "oldest first": "The rows are in time order.",
    "newest first": "The file is newest first, so it is read backwards, in date order (--time none keeps its order).",
    "out of order": "The rows are out of order, so they are read in date order (--time none keeps the file's order).",
}


class Time(NamedTuple):
    """Each series is in the file's order, and indexed by its row numbers."""

    columns: list[str]  # one, or those that were joined: a date and a time of day, or a year, a month and a day
    stamps: pd.Series  # datetime64[us] without a zone, NaT where missing; floats if `is_dates` is false
    text: pd.Series  # the cells as the file has them, for printing; NaN where missing
    order: pd.Index  # the row numbers, oldest first. Equal times keep their order, and a row without one its place
    form: str  # "dates", "dates, day first", "years", "times of day" (from 1 January 1970 on), "numbers", ...
    direction: str  # how the file has its rows: "oldest first", "newest first" or "out of order"

    @property
    def is_dates(self) -> bool:
        """False for plain numbers, such as seconds since the start, which serve as time only if they are named."""
        return self.form != "numbers"


def find_time(table: Table, target: str, name: str | None = None) -> Time | None:
    """The column `name`, or none for "none". By default, the likeliest column of dates, if there is one."""
    if name is not None and loosely(name) == NO_TIME and name not in table.cells:
        return None
    target = table.name(target)
    others = [each for each in table.cells if each != target]
    try:
        found = _likeliest(table, others) if name is None else _named(table, table.name(name), target)
        if found is None:
            return None
        columns, dates = _joined(table, *found, others)
    except CellError as error:
        raise error.within(table.path) from None

    stamps = dates.stamps.reindex(table.cells.index)
    is_reversed = _share_rising(stamps) < 0.5
    stamps = stamps[::-1] if is_reversed else stamps
    if dates.form == "times of day" and _share_rising(stamps) >= MOSTLY:
        stamps = _past_midnight(stamps)
    placed = stamps.ffill().bfill()
    direction = "out of order" if not is_in_order(placed) else "newest first" if is_reversed else "oldest first"

    first, *rest = (table.cells[each] for each in columns)
    text = first.str.cat(rest, sep=" ", na_rep="").str.strip().where(first.notna()) if rest else first
    return Time(columns, stamps.sort_index(), text, placed.sort_values(kind="stable").index, dates.form, direction)


def time_line(time: Time | None) -> str:
    """What the user is told about the time and the order of the rows."""
    if time is None:
        return "Time: none, so the rows are read in the file's order (--time COLUMN orders them by a column)."
    known = time.stamps[time.order].dropna()
    first, last = time.text[known.index[0]], time.text[known.index[-1]]
    line = f"Time: {listed(time.columns)} ({time.form}), from {first} to {last}. {DIRECTIONS[time.direction]}"
    if n_repeats := known.duplicated().sum():
        line += f" Rows that repeat a time: {n_repeats:,}."
    if n_missing := len(time.stamps) - len(known):
        line += f" Rows without a time, which stay beside their neighbours: {n_missing:,}."
    unread = time.text[time.stamps.isna()].dropna()
    return line + (f" {shown(unread.iloc[0])} in row {unread.index[0]} is no date." if len(unread) else "")


def _named(table: Table, name: str, target: str) -> tuple[str, Dates]:
    if name == target:
        raise TableError(f"Column {name!r} cannot be both the time and the target.")
    if table.kind(name) == "numbers":
        values = table.parse(name).values
        is_dated = (
            TIME_NAME.fullmatch(loosely(name)) or values.between(1500, 2100).all() or are_numbered_dates(table, name)
        )
        return name, (is_dated and table_dates.from_numbers(values)) or Dates(values, "numbers")
    if dates := _dates(table, name):
        return name, dates
    cells = table.column(name).dropna()
    held = f"holds cells such as {shown(cells.iloc[0])}" if len(cells) else "is empty"
    raise TableError(f"{table.path}: column {name!r} {held}. The time must be dates, such as 2024-01-31, or numbers.")


def _likeliest(table: Table, names: list[str]) -> tuple[str, Dates] | None:
    """Dates come before times of day, and then a column that is in order before one that is not."""
    found, faults = {}, []
    for name in names:
        try:
            if (dates := _dates(table, name)) and _may_be_time(table, name, dates):
                found[name] = dates
        except CellError as error:
            if _is_plainly_named(name) or _is_in_order_somehow(table.column(name).dropna()):
                faults.append(error)

    def rank(name: str) -> tuple[bool, bool, bool]:
        stamps, form = found[name]
        return form != "times of day", is_in_order(stamps), table.kind(name) == "dates"

    best = max(found, key=rank, default=None)
    if faults and (best is None or not all(rank(best))):
        raise faults[0]
    return None if best is None else (best, found[best])


def _dates(table: Table, name: str) -> Dates | None:
    """A column's timestamps, if most of its cells can be read as such."""
    kind, cells = table.kind(name), table.column(name).dropna()
    if kind == "dates":
        dates = table_dates.parse(cells, table.date_order)
        return dates if dates.stamps.notna().mean() > 0.5 else None
    with suppress(CellError):
        if kind == "numbers" and (TIME_NAME.fullmatch(loosely(name)) or are_numbered_dates(table, name)):
            return table_dates.from_numbers(table.parse(name).values)
    return None


def _may_be_time(table: Table, name: str, dates: Dates) -> bool:
    """Whether the dates say when each row happened. A date of birth, a car's year and a runner's time do not."""
    stamps = dates.stamps.dropna()
    if len(stamps) <= len(table.cells) / 2:
        return False
    if dates.form == "times of day":
        return _is_nearly_in_order(stamps)
    if stamps.nunique() == 1:
        return len(_joined(table, name, dates, list(table.cells))[0]) > 1
    if table.kind(name) == "dates":
        return _is_plainly_named(name) or _is_nearly_in_order(stamps)
    is_yearly = YEAR_NAME.fullmatch(loosely(name)) is not None and stamps.is_unique
    return is_in_order(stamps) or is_yearly or loosely(name) in ("date", "timestamp")


def _is_plainly_named(name: str) -> bool:
    return PLAIN_NAME.fullmatch(loosely(name)) is not None or name.startswith("Unnamed: 0")


def _is_nearly_in_order(stamps: pd.Series) -> bool:
    return max(_share_rising(stamps), _share_rising(stamps[::-1])) >= MOSTLY


def _is_in_order_somehow(cells: pd.Series) -> bool:
    """Whether unclear dates are nearly in order in one of their readings, and so may be the time."""
    for order in ORDERS:
        with suppress(CellError):
            if _is_nearly_in_order(table_dates.parse(cells, order).stamps):
                return True
    return False


def _joined(table: Table, name: str, dates: Dates, others: list[str]) -> tuple[list[str], Dates]:
    """Times that repeat, with the columns that tell them apart: a month and a day, or a time of day."""
    columns, stamps = [name], dates.stamps
    if stamps.is_unique:
        return columns, dates
    by_key = {loosely(each): each for each in others}
    if dates.form == "years":
        for key, unit, most in [("month", "M", 12), ("day", "D", 31)]:
            counts = _counts(table.cells[by_key[key]][stamps.index], most) if key in by_key else None
            if counts is None:
                break
            moments = stamps.to_numpy().astype(f"datetime64[{unit}]") + (counts - 1)
            columns, stamps = [*columns, by_key[key]], pd.Series(moments.astype(table_dates.UNIT), stamps.index)
    if (stamps.dt.normalize() == stamps)[stamps.notna()].all():
        for other in (each for each in others if each not in columns):
            since_midnight = _times_of_day(table, other, stamps)
            if since_midnight is not None:
                columns, stamps = [*columns, other], stamps + since_midnight
                break
    return columns, Dates(stamps, "dates" if len(columns) > 1 and dates.form == "years" else dates.form)


def _times_of_day(table: Table, name: str, days: pd.Series) -> pd.Series | None:
    """Each row's time since midnight, if the column holds times of day; or else None.

    18:00 needs a name such as `time`, or must put the rows in order. 18, 1800 and 18.00 may be amounts, and need both.
    """
    cells, kind = table.cells[name][days.index].dropna(), table.kind(name)
    is_named = CLOCK_NAME.fullmatch(loosely(name)) is not None
    if len(cells) < MOSTLY * len(days) or not (is_named or kind == "dates"):
        return None
    if all(map(str.isdecimal, cells)):
        are_hours = cells.str.len().max() <= 2
        cells = cells + ":00" if are_hours else cells.str.zfill(4).str.replace(r"(..)$", r":\1", regex=True)
    try:
        clocks = table_dates.parse(cells.map(table_dates.with_colons) if is_named else cells, None)
    except CellError:
        return None
    since_midnight = clocks.stamps - np.datetime64("1970-01-01", "us")
    if clocks.form != "times of day" or since_midnight.count() < MOSTLY * len(days):
        return None
    is_sure = is_named and kind == "dates"
    return since_midnight if is_sure or _is_nearly_in_order(days + since_midnight) else None


def _counts(cells: pd.Series, most: int) -> np.ndarray | None:
    """Months or days as numbers from 1, if every cell is one."""
    months = "jan feb mar apr may jun jul aug sep oct nov dec".split()
    named = cells.str[:3].str.lower().map({month: number for number, month in enumerate(months, 1)})
    values = pd.to_numeric(cells, errors="coerce").fillna(named)
    return values.to_numpy("int64") if values.isin(range(1, most + 1)).all() else None


def _share_rising(stamps: pd.Series) -> float:
    """Of the steps from one time to another, the share that go forward."""
    values = stamps.dropna().to_numpy()
    n_rising, n_falling = (values[1:] > values[:-1]).sum(), (values[1:] < values[:-1]).sum()
    return n_rising / (n_rising + n_falling) if n_falling else 1.0


def _past_midnight(stamps: pd.Series) -> pd.Series:
    """Times of day, with a day added wherever the clock falls back by more than an hour."""
    days = (stamps.ffill().diff() < -np.timedelta64(1, "h")).cumsum()
    return stamps + days.to_numpy().astype("timedelta64[D]")
