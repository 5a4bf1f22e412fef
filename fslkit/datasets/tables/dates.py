"""Which cells look like dates or times of day. `fslkit.apply.table_dates` turns them into timestamps."""

import re

import pandas as pd

ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
NEARLY_ALL = 0.9

_IN_DIGITS = r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(?:[T\s].*)?|\d{4}-\d\d|\d{1,2}:\d\d.*|\d{1,2}h[0-5]\d"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_NAMED = rf"(?:[a-z]{{3,9}},? )?(?:{DAY}[ /-]?{MONTH}|{MONTH}[ -]{DAY}),?[ /-]?\d\d(?:\d\d)?(?:[, ].*)?"
_PERIOD = rf"{MONTH},? \d{{4}}|{MONTH}-\d\d(?:\d\d)?|\d{{4}}[ -]{MONTH}(?:[ -]\d\d?)?|\d\d?/\d{{4}}|\d{{4}}[/m]\d\d"
_OTHER = r"\d{4}[ -]?q[1-4]|q[1-4][ -]\d{4}|\d{4}-?w\d\d|\d{8}t\d{4}.*|\d{4}年\d\d?月(?:\d\d?日)?"
_SHAPE = re.compile(f"{_IN_DIGITS}|{_NAMED}|{_PERIOD}|{_OTHER}", re.IGNORECASE)
THREE_PARTS = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d),?((?:[T\s].*)?)")
_CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:\s?[ap]m)?", re.IGNORECASE)
COMPACT = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])(?:\d{4}|\d{6})?")


def is_date(cell: str) -> bool:
    """Whether the cell has the shape of a date or a time of day."""
    return bool(_SHAPE.fullmatch(cell) or THREE_PARTS.fullmatch(cell))


def is_clock(cell: str) -> bool:
    """Whether the cell is a time of day, without a date."""
    return _CLOCK.fullmatch(cell) is not None


def are_compact(cells: pd.Series) -> bool:
    """Whether nearly every cell is a date such as 20240131, perhaps with a time. Other numbers rarely are."""
    return sum(bool(COMPACT.fullmatch(cell)) for cell in cells.to_numpy()) >= NEARLY_ALL * len(cells)
