"""A comparison as a table to read: in a terminal, in Markdown or in LaTeX."""

import re
from collections.abc import Callable

import pandas as pd

from fslkit.runs import claims
from fslkit.runs.comparison import DIFFERENCE, NOT_PAIRED, OWN_INTERVAL, Comparison, paper_table

LARGE = 10  # from this size on, a mean of unknown unit gets the two decimals of a percentage
MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|$&~#]")
# pandas' own escaping leaves out the last six, which LaTeX would misprint or refuse.
LATEX_ESCAPES = str.maketrans(
    {mark: rf"\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "λ": r"$\lambda$"}
)


def plain(comparison: Comparison) -> str:
    tables = _tables(comparison, _one_line, bold="*{}*", style="simple")
    return "\n\n".join([*tables, "\n".join(map(_one_line, _notes(comparison)))])


def markdown(comparison: Comparison) -> str:
    tables = _tables(comparison, _for_markdown, bold="**{}**", style="pipe")
    return "\n\n".join([*tables, *map(_for_markdown, _notes(comparison))]) + "\n"


def latex(comparison: Comparison) -> str:
    """A `tabular` to \\input, below comments that hold what its caption should say, and the paired differences."""

    def cell(mean: str, half_width: str, is_best: bool) -> str:
        return rf"$\mathbf{{{mean}}} \pm {half_width}$" if is_best else rf"${mean} \pm {half_width}$"

    table = paper_table.arranged(_results(comparison), cell, _for_latex).replace(paper_table.MISSING, "--")
    alignment = "l" * table.index.nlevels + "c" * len(table.columns)
    tabular = table.style.to_latex(hrules=True, column_format=alignment, multicol_align="c", multirow_align="naive")
    differences = "".join(_tables(comparison, _one_line, bold="{}", style="simple")[1:]).splitlines()
    notes = [r"Needs \usepackage{booktabs}.", *map(_one_line, _notes(comparison)), *differences]
    return "".join(f"% {note}\n" for note in notes) + tabular


def headings(table: pd.DataFrame) -> list[str]:
    """For each row, its claim's title and unit."""
    return [f"{row.title} ({row.unit})" if row.unit else row.title for row in table.itertuples()]


def _results(comparison: Comparison) -> pd.DataFrame:
    """The comparison's rows, with their places in a paper's table and the `digits` that they deserve."""
    table = comparison.table
    is_large = table["mean"].abs().groupby(table.claim).transform("max") >= LARGE
    digits = (is_large | table.unit.isin([claims.PERCENT, claims.POINTS])).map({True: 2, False: 4})
    return table.join(comparison.places).assign(digits=digits)


def _tables(comparison: Comparison, escape: Callable[[str], str], bold: str, style: str) -> list[str]:
    """The paper's table in this style of `tabulate`, and then the paired differences if there are any."""

    def cell(mean: str, half_width: str, is_best: bool) -> str:
        return f"{bold.format(mean) if is_best else mean} ± {half_width}"

    def joined(heading: str | tuple[str, ...]) -> str:
        return heading if isinstance(heading, str) else ", ".join(filter(None, heading))

    results = _results(comparison)
    means = paper_table.arranged(results, cell, escape)
    means = means.set_axis(list(map(joined, means.index))).set_axis(list(map(joined, means.columns)), axis=1)
    tables = [means.to_markdown(tablefmt=style, disable_numparse=True)]
    if len(paired := results[results.difference.notna()]):
        tables.append(_differences(paired, escape).to_markdown(index=False, tablefmt=style, disable_numparse=True))
    return tables


def _differences(paired: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    rows = []
    for row in paired.itertuples():
        difference, low, high = (f"{getattr(row, column):+.{row.digits}f}" for column in DIFFERENCE)
        measured = ", ".join([*(part for part in (row.data, row.form) if part not in row.measure), row.measure])
        rows.append((escape(row.method), escape(measured), f"{difference} ({low}, {high})", row.paired))
    return pd.DataFrame(rows, columns=["Method", "Measured", "Difference (95% interval)", "Paired over"])


def _notes(comparison: Comparison) -> list[str]:
    table = comparison.table
    notes = ["A cell is a mean ± its 95% interval. The best mean is marked, whether or not its lead is clear."]
    if counts := sorted(set(table.seeds[table.seeds > 1])):
        notes.append(f"With several seeds ({' or '.join(map(str, counts))}), the interval is Student's over the seeds.")
    if len(lone := table.setting[table.interval == OWN_INTERVAL].unique()):
        which = f" ({'; '.join(lone)})" if counts else ""
        notes.append(f"With one seed{which}, the interval is that run's own, and does not cover another seed.")
    if table.difference.notna().any():
        notes.append("A difference is a method minus the first one, on the same test episodes.")
    if (table.paired == NOT_PAIRED).any():
        notes.append("A method without a difference shares no stored test episodes with the first one.")
    return notes + comparison.notes


def _one_line(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def _for_markdown(text: str) -> str:
    return MARKDOWN_MARKS.sub(r"\\\g<0>", _one_line(text))


def _for_latex(text: str) -> str:
    return _one_line(text).translate(LATEX_ESCAPES)
