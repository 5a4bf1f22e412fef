"""From a column of a table to timestamps. The whole column decides the order of day and month, and pandas reads it."""

import re
import warnings
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from fslkit.datasets.tables import Table
from fslkit.datasets.tables.dates import COMPACT, DAY, MONTH, ORDERS, THREE_PARTS, is_clock, is_date
from fslkit.datasets.tables.features import QUANTITY_NAME
from fslkit.datasets.tables.messages import CellError, loosely

ORDER_FLAG = "Or give --date-order dmy, mdy or ymd; --time none keeps the file's order and reads no dates."
UNIT = "datetime64[us]"  # nanoseconds, the default of pandas 2, reach back only to 1677
FIRST_SHORT_YEAR = 1940  # two digits stand for 1940 to 2039
YEARS, EXCEL_DAYS, UNIX_SECONDS = (1000, 2200), (10_000, 80_000), (1e8, 5e9)  # the numbers that are taken for each
RECENT_YEARS, NARROW = (1990, 2039), 0.08  # ten years of Excel's day numbers differ by this share of their size
DATE_NAME = re.compile(r"(?:.*[\W_])?(?:date|datetime|timestamp|datum|fecha|dob)(?:[\W_].*)?")
EVEN = 31 / 28  # the longest step over the shortest, in a monthly series
ZONES = dict(CET=1, CEST=2, EET=2, EEST=3, BST=1, JST=9, EST=-5, EDT=-4, CST=-6, CDT=-5, MST=-7, MDT=-6, PST=-8, PDT=-7)

_OTHER_CLOCK = re.compile(r"([01]?\d|2[0-3])[.h]([0-5]\d)(?:[.m]([0-5]\d)s?)?(\s?[ap]m)?", re.IGNORECASE)
_REWRITES = [  # into what pandas reads rightly
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"^(\d{4})[ -]?q([1-4])$", r"\1Q\2"),
        (r"^q([1-4])[ -](\d{4})$", r"\2Q\1"),
        (r"^(\d{4})m(\d\d)$", r"\1-\2"),
        (r"^(\d{4})年(\d+)月(\d+)日$", r"\1-\2-\3"),
        (r"^(\d{4})年(\d+)月$", r"\1-\2"),
        (r"\s?(?:GMT|UTC)(?=[+-]\d)", ""),  # pandas would turn the sign round
    ]
]


class Dates(NamedTuple):
    stamps: pd.Series  # NaT where a cell cannot be read; in UTC if the cells have zones
    form: str  # such as "dates, day first"


def is_in_order(values: pd.Series) -> bool:
    """Whether the values never fall, or never rise."""
    values = values.dropna()
    return values.is_monotonic_increasing or values.is_monotonic_decreasing


def parse(cells: pd.Series, order: str | None) -> Dates:
    """Read a column that has no missing cells. `order` is the user's, or None. Times of day fall on 1 January 1970."""
    cells = _clocks_with_colons(cells)
    parts = {cell: match for cell in cells.unique() if (match := THREE_PARTS.fullmatch(cell))}
    if not parts:
        stamps, is_zoned = _stamps(cells, {})
        form = "times of day" if cells.map(is_clock).mean() > 0.5 else "dates"
        return Dates(stamps, form + ", in UTC" * is_zoned)

    readings = {
        each: _stamps(cells, {cell: _year_first(match, each) for cell, match in parts.items()})
        for each in ([order] if order else ORDERS)
    }
    stamps = {each: reading[0] for each, reading in readings.items()}
    if order is None:
        order = _settle(cells, stamps, has_dots=all(match[2] == "." for match in parts.values()))
    elif (unread := stamps[order].isna() & cells.isin(parts)).any():
        raise CellError(cells[unread], f"is no date with the {ORDERS[order]}", "Correct it.", ORDER_FLAG)
    return Dates(stamps[order], f"dates, {ORDERS[order]}" + ", in UTC" * readings[order][1])


def with_colons(cell: str) -> str:
    """A time of day such as 18.30.00 or 18h30, as 18:30:00. Any other cell stays as it is."""
    clock = _OTHER_CLOCK.fullmatch(cell)
    return f"{clock[1]}:{clock[2]}:{clock[3] or '00'}{clock[4] or ''}" if clock else cell


def _clocks_with_colons(cells: pd.Series) -> pd.Series:
    """Rewrite the time that ends each cell. 10.05.24 alone may be a date, so it is a time only if no cell can be."""
    distinct = cells.unique()
    if all(map(_OTHER_CLOCK.fullmatch, distinct)) and not all(_could_be_date(cell) for cell in distinct):
        return cells.map(with_colons)
    ending = rf"(?<=[\d,][T\s]){_OTHER_CLOCK.pattern}(?=$|[Z\s+-])"
    return cells.str.replace(ending, lambda match: with_colons(match[0]), regex=True, case=False)


def _could_be_date(cell: str) -> bool:
    parts = THREE_PARTS.fullmatch(cell)
    return parts is not None and any(_year_first(parts, order) for order in ORDERS)


def are_numbered_dates(table: Table, name: str) -> bool:
    """Whether a column of numbers holds dates, such as Excel's day numbers. Years alone may be a feature.

    Its name may say so. Or else it counts up or is whole, and lies within a few recent years, as few quantities do.
    """
    values = table.parse(name).values
    dates = from_numbers(values)
    if dates is None or dates.form == "years":
        return False
    if DATE_NAME.fullmatch(loosely(name)):
        return True
    is_recent = dates.stamps.dt.year.between(*RECENT_YEARS).all()
    is_narrow = values.max() - values.min() < NARROW * values.max()
    is_counted = (values % 1 == 0).all() or is_in_order(values)
    return bool(is_recent and is_narrow and is_counted and not QUANTITY_NAME.fullmatch(name))


def from_numbers(values: pd.Series) -> Dates | None:
    """Years, 202401, Excel's count of days or Unix time, by the range of the numbers; or else None."""

    def within(limits: tuple[float, float], scale: float = 1) -> bool:
        return bool(values.between(limits[0] * scale, limits[1] * scale).all())

    def counted(start: str, amounts: pd.Series, unit: str) -> pd.Series:
        moments = np.datetime64(start, unit) + amounts.round().to_numpy("int64")  # type: ignore[call-overload]
        return pd.Series(moments.astype(UNIT), values.index)

    is_whole = bool((values % 1 == 0).all())
    if within(YEARS) and is_whole:
        return Dates(counted("1970", values - 1970, "Y"), "years")
    if within(YEARS, 100) and is_whole and (values % 100).between(1, 12).all():
        return Dates(counted("1970", 12 * (values // 100 - 1970) + values % 100 - 1, "M"), "years and months")
    if within(EXCEL_DAYS):
        return Dates(counted("1899-12-30", values * 86_400, "s"), "Excel's day numbers")
    for scale in (1, 1e3, 1e6, 1e9):
        if within(UNIX_SECONDS, scale):
            return Dates(counted("1970", values * (1e6 / scale), "us"), "Unix time, in UTC")
    return None


def _settle(cells: pd.Series, readings: dict[str, pd.Series], has_dots: bool) -> str:
    """The order of day, month and year that the column itself shows."""
    counts = {order: stamps.count() for order, stamps in readings.items()}
    if not is_in_order(readings["ymd"]) and max(counts["dmy"], counts["mdy"]) > counts["ymd"] / 2:
        del counts["ymd"]  # 13/01/24 is a valid date in 2013 too, so that reading needs more than to be valid
    orders = [order for order, count in counts.items() if count == max(counts.values())]
    best = readings[orders[0]]
    for rival in {"dmy": ["mdy"], "mdy": ["dmy"]}.get(orders[0], []):
        if (against := best.isna() & readings[rival].notna()).any():
            fault = f"has the {ORDERS[rival]}, while other dates have the {ORDERS[orders[0]]}"
            raise CellError(cells[against], fault, "Write all dates as 2024-01-31.")

    if has_dots and "dmy" in orders:
        orders = [order for order in orders if order != "mdy"]
    differs = pd.concat([readings[order] != best for order in orders], axis=1).any(axis=1) & best.notna()
    if not differs.any():
        return orders[0]
    even = [order for order in orders if _is_even(readings[order])]
    if len(even) != 1:
        fault = "could have the " + " or the ".join(ORDERS[order] for order in orders)
        raise CellError(cells[differs], fault, "Write the dates as 2024-01-31.", ORDER_FLAG)
    return even[0]


def _is_even(stamps: pd.Series) -> bool:
    """Whether more than a dozen days are equally far apart, as the firsts of months are in only one reading."""
    steps = np.diff(np.unique(stamps.dropna().to_numpy().astype("datetime64[D]"))).astype(float)
    return len(steps) >= 12 and steps.max() <= EVEN * steps.min()


def _year_first(match: re.Match[str], order: str) -> str:
    """31/01/24 10:00 as 2024-01-31 10:00, or "" if that is no date."""
    part = dict(zip(order, match.group(1, 3, 4), strict=True))
    try:
        return f"{datetime(_full_year(part['y']), int(part['m']), int(part['d'])).date()}{_in_24_hours(match[5])}"
    except ValueError:
        return ""


@lru_cache(maxsize=86_400)
def _in_24_hours(rest: str) -> str:
    """What follows a date, with 2:30 PM as 14:30:00. pandas is slow at that, and the same times come every day."""
    return f" {pd.Timestamp(rest).time()}" if is_clock(rest.strip()) else rest


def _full_year(digits: str) -> int:
    return int(digits) if len(digits) > 2 else FIRST_SHORT_YEAR + (int(digits) - FIRST_SHORT_YEAR) % 100


def _stamps(cells: pd.Series, rewritten: dict[str, str]) -> tuple[pd.Series, bool]:
    """The timestamps, and whether the cells name zones."""
    codes, distinct = cells.factorize()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas 2 warns of each zone that it does not know
        moments = [_moment(rewritten.get(cell, cell)) for cell in distinct]
    is_zoned = np.array([moment is not None and moment.tzinfo is not None for moment in moments])[codes]
    naive = [moment and moment.replace(tzinfo=None) - (moment.utcoffset() or moment - moment) for moment in moments]
    stamps = pd.Series(np.array(naive, dtype=UNIT)[codes], cells.index)
    if is_zoned.any() and (without := stamps.notna() & ~is_zoned).any():
        raise CellError(cells[without], "has no time zone, while other cells have one", "Give all a zone, or none.")
    return stamps, bool(is_zoned.any())


def _moment(cell: str) -> datetime | None:
    if not (is_date(cell) or COMPACT.fullmatch(cell)):
        return None
    try:
        if not cell.isdigit():
            return datetime.fromisoformat(cell)  # the fast path, which also reads weeks
    except ValueError:
        pass
    try:
        return pd.Timestamp(_for_pandas(cell)).to_pydatetime()
    except (ValueError, OverflowError):
        return None


def _for_pandas(cell: str) -> str:
    """A cell without what pandas would guess: today for a time of day, a century, or a zone from its letters."""
    if is_clock(cell):
        return f"1970-01-01 {cell}"
    if not re.search(r"\d{4}", cell):
        short = re.fullmatch(rf"(.*{MONTH}(?:[ -]{DAY},?)?)[ /-]?(\d\d)((?: .*)?)", cell, re.IGNORECASE)
        if short is None:
            raise ValueError(f"{cell} has no year.")
        cell = f"{short[1]} {_full_year(short[2])}{short[3]}"
    for pattern, replacement in _REWRITES:
        cell = pattern.sub(replacement, cell)
    start, _, zone = cell.rpartition(" ")
    return f"{start}{ZONES[zone]:+03}:00" if zone in ZONES else cell
