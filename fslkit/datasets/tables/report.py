"""The lines that tell a user how a table was read. Every command prints them before it starts its work."""

from collections import defaultdict

from fslkit.datasets.tables import Table
from fslkit.datasets.tables.features import Features
from fslkit.datasets.tables.messages import listed, loosely, shown
from fslkit.datasets.tables.time import Time

MAX_EXAMPLES = 5
NO_TIME = "Time: none, so the rows are read in the file's order (--time COLUMN orders them by a column)."
DIRECTIONS = {
    "oldest first": "The rows are in time order.",
    "newest first": "The file is newest first, so it is read backwards, in date order (--time none keeps its order).",
    "out of order": "The rows are out of order, so they are read in date order (--time none keeps the file's order).",
}


def describe(table: Table, target: str, features: Features, time: Time | None = None, in_order: bool = False) -> str:
    """The rows, the time and its order, the features, and what was left out and why.

    Call it after reading the target, so that it can say how its numbers were read. With `in_order`, the order of the
    rows matters to the command, and so the lack of a time is worth a line.
    """
    target = table.name(target)
    parsed = table._parsed
    n_known = len(parsed[target].values) if target in parsed else table.column(target).count()
    n_rows = len(table.cells)
    rows = "1 row" if n_rows == 1 else f"{n_rows:,} rows"
    lines = [
        f"Read {table.path.name} ({table._reading.source}): {rows}, {n_rows - n_known:,} without a target.",
        *table._reading.notes,
    ]
    if time or in_order:
        lines.append(_time_line(time) if time else NO_TIME)

    names = features.numbers + [f"{name} ({table.labels(name).nunique():,} categories)" for name in features.categories]
    lines.append(f"Features: {listed(names) or 'none'}.")
    numbers = {name: parsed.get(name) or table._numbers(name) for name in features.numbers}
    counts = {name: len(each.values) for name, each in numbers.items()}
    counts |= table.cells[features.categories].count().to_dict()
    if gaps := [f"{name} ({n_rows - count:,})" for name, count in counts.items() if count < n_rows]:
        lines.append(f"Missing cells: {listed(gaps)}.")
    if features.left_out:
        lines.append(left_out_line(features.left_out))

    examples = {name: parsed[name].example for name in [target, *features.numbers] if name in parsed}
    lines += [f"In {name!r}, {example}." for name, example in examples.items() if example][:MAX_EXAMPLES]
    lines += [line for name in [target, *features.categories] if (line := twins_line(table, name))]
    return "\n".join(lines)


def left_out_line(reasons: dict[str, str]) -> str:
    return f"Left out: {listed([f'{listed([name])} ({reason})' for name, reason in reasons.items()])}."


def twins_line(table: Table, name: str) -> str:
    """A warning, if two labels may be one that was typed in two ways. They stay apart, since "a" and "A" may differ."""
    if table.kind(name) != "text":
        return ""
    spellings = defaultdict(list)
    for label in table.column(name).dropna().unique():
        spellings[loosely(label).rstrip(".")].append(label)
    twins = next((labels for labels in spellings.values() if len(labels) > 1), None)
    if twins is None:
        return ""
    return (
        f"In {name!r}, {shown(twins[0])} and {shown(twins[1])} count as different. If they are one, spell them alike."
    )


def _time_line(time: Time) -> str:
    known = time.stamps[time.order].dropna()
    first, last = time.text[known.index[0]], time.text[known.index[-1]]
    line = f"Time: {listed(time.columns)} ({time.form}), from {first} to {last}. {DIRECTIONS[time.direction]}"
    if n_repeats := known.duplicated().sum():
        line += f" Rows that repeat a time: {n_repeats:,}."
    if n_missing := len(time.stamps) - len(known):
        line += f" Rows without a time, which stay beside their neighbours: {n_missing:,}."
    unread = time.text[time.stamps.isna()].dropna()
    return line + (f" {shown(unread.iloc[0])} in row {unread.index[0]} is no date." if len(unread) else "")
