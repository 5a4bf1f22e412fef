"""The lines that tell a user how a table was read. Every command prints them before it starts its work."""

from fslkit.datasets.tables import Table
from fslkit.datasets.tables.features import Features
from fslkit.datasets.tables.messages import label_key, listed, shown

MAX_EXAMPLES = 5


def describe(table: Table, target: str, features: Features, time_line: str = "") -> str:
    """The rows, the time, the features, and what was left out and why.

    Call it after reading the target, so that it can say how the target's numbers were read.
    """
    target = table.name(target)
    parsed = table.parsed
    n_known = len(parsed[target].values) if target in parsed else table.column(target).count()
    n_rows = len(table.cells)
    rows = "1 row" if n_rows == 1 else f"{n_rows:,} rows"
    lines = [
        f"Read {table.path.name} ({table.source}): {rows}, {n_rows - n_known:,} without a target.",
        *table.notes,
    ]
    if time_line:
        lines.append(time_line)

    names = features.numbers + [f"{name} ({table.labels(name).nunique():,} categories)" for name in features.categories]
    lines.append(f"Features: {listed(names) or 'none'}.")
    counts = {name: len(table.parse(name).values) for name in features.numbers}
    counts |= table.cells[features.categories].count().to_dict()
    if gaps := [f"{name} ({n_rows - count:,})" for name, count in counts.items() if count < n_rows]:
        lines.append(f"Missing cells: {listed(gaps)}.")
    if features.left_out:
        reasons = [f"{listed([name])} ({reason})" for name, reason in features.left_out.items()]
        lines.append(f"Left out: {listed(reasons)}.")

    examples = {name: parsed[name].example for name in [target, *features.numbers] if name in parsed}
    lines += [f"In {name!r}, {example}." for name, example in examples.items() if example][:MAX_EXAMPLES]
    lines += [line for name in [target, *features.categories] if (line := _twins_line(table, name))]
    return "\n".join(lines)


def _twins_line(table: Table, name: str) -> str:
    """If two labels differ only in how they were typed, say whether they count as one."""
    if table.kind(name) != "text":
        return ""
    cells, labels = table.column(name).dropna(), table.labels(name).dropna()
    spellings = labels.drop_duplicates()
    if len(twins := spellings[spellings.map(label_key).duplicated()]):
        second = twins.iloc[0]
        first = next(label for label in spellings if label_key(label) == label_key(second))
        return f"In {name!r}, {shown(first)} and {shown(second)} count as different. If they are one, spell them alike."
    rows = cells.index[cells != labels]
    return f"In {name!r}, {shown(cells[rows[0]])} is {shown(labels[rows[0]])}." if len(rows) else ""
