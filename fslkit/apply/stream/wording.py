"""The season and the switches of `fslkit stream`, in words."""

import math

import pandas as pd

from fslkit.apply.stream.changes import Change
from fslkit.apply.stream.clock import Clock
from fslkit.apply.stream.time_column import Time

MOST_LISTED = 20  # rows in the first line
MOST_DIGITS = 12


def describe_season(period: int, clock: Clock) -> str:
    first, *rest = clock.unit.split()
    length = " ".join([f"{period * clock.step:,g}", f"{first}s", *rest])
    return f"A season of {length} is used where the rows show one (--season changes that)."


def describe_switches(
    rows: pd.Index, times: Time | None, changes: list[list[Change]], clock: Clock, features: list[str]
) -> str:
    """A line of the switches' rows, in the file's numbering, then a line for each with its date and its changes."""
    listed = ", ".join(map(str, rows[:MOST_LISTED])) + ", ..." * (len(rows) > MOST_LISTED)
    lines = [f"In hindsight, the switches are at rows: {listed or 'none'}."]
    for row, its_changes in zip(rows, changes, strict=True):
        date = f", {times.text[row]}" if times and pd.notna(times.text[row]) else ""
        what = "; ".join(_in_words(change, clock, features) for change in its_changes)
        lines.append(f"  Row {row}{date}: {what or 'the labels or their features change'}")
    return "\n".join(lines)


def _in_words(change: Change, clock: Clock, features: list[str]) -> str:
    if isinstance(change.what, int):
        return f"effect of {features[change.what]!r} {_from_to(change.before, change.after)}"
    if change.what == "slope":
        return f"slope {_from_to(change.before / clock.step, change.after / clock.step)} per {clock.unit}"
    return f"{change.what} {_from_to(change.before, change.after)}"


def _from_to(before: float, after: float) -> str:
    """With the digits that show the difference to two figures, and neither value as 0 unless it is tiny."""
    smaller = min(abs(before), abs(after))
    size = min(abs(after - before), smaller) if smaller > 1 else abs(after - before)
    decimals = 1 - math.floor(math.log10(size or 1))
    if abs(decimals) > MOST_DIGITS:
        return f"from {before:.4g} to {after:.4g}"
    return "from {:z,.{n}f} to {:z,.{n}f}".format(round(before, decimals), round(after, decimals), n=max(decimals, 0))
