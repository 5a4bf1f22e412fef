"""A comparison as a table to read: in a terminal, in Markdown or in LaTeX."""

import re
from collections.abc import Callable

import pandas as pd

from fslkit.runs import claims
from fslkit.runs.comparison import NOT_PAIRED, OWN_INTERVAL, Comparison

MEAN, DIFFERENCE = "Mean (95% interval)", "Difference (95% interval)"
LARGE = 10  # from this size on, a mean of unknown unit gets the two decimals of a percentage
MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|$&~#]")
# pandas' own escaping leaves out the last six, which LaTeX would misprint or refuse.
LATEX_ESCAPES = str.maketrans(
    {mark: rf"\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "λ": r"$\lambda$"}
)


def plain(comparison: Comparison) -> str:
    table = _readable(comparison.table, _one_line).to_markdown(index=False, tablefmt="simple", disable_numparse=True)
    return "\n".join([table, "", *map(_one_line, _notes(comparison))])


def markdown(comparison: Comparison) -> str:
    table = _readable(comparison.table, _for_markdown).to_markdown(index=False, disable_numparse=True)
    return "\n\n".join([table, *map(_for_markdown, _notes(comparison))]) + "\n"


def latex(comparison: Comparison) -> str:
    """A `tabular` to \\input, below comments that hold what its caption should say."""
    table = _readable(comparison.table, _for_latex, number="${}$").rename(columns=_for_latex)
    comments = [f"% {_one_line(note)}\n" for note in [r"Needs \usepackage{booktabs}.", *_notes(comparison)]]
    return "".join(comments) + table.to_latex(index=False, escape=False)


def headings(table: pd.DataFrame) -> list[str]:
    """For each row, its claim's title and unit."""
    return [f"{row.title} ({row.unit})" if row.unit else row.title for row in table.itertuples()]


def _readable(table: pd.DataFrame, escape: Callable[[str], str], number: str = "{}") -> pd.DataFrame:
    """Every cell as text. `number` is the template that each number goes into."""

    def interval(mean: float, low: float, high: float, digits: int, sign: str = "") -> str:
        texts = [number.format(f"{value:{sign}.{digits}f}") for value in (mean, low, high)]
        if pd.isna(mean):
            return ""
        return texts[0] if pd.isna(low) else "{} ({}, {})".format(*texts)

    is_large = table["mean"].abs().groupby(table.claim).transform("max") >= LARGE
    table = table.assign(
        heading=headings(table),
        is_first=table.claim != table.claim.shift(),
        digits=(is_large | table.unit.isin([claims.PERCENT, claims.POINTS])).map({True: 2, False: 4}),
    )
    readable = pd.DataFrame(
        {
            "Claim": escape(row.heading) if row.is_first else "",
            "Setting": escape(row.setting),
            "Seeds": "1 (own interval)" if row.interval == OWN_INTERVAL else str(row.seeds),
            MEAN: interval(row.mean, row.low, row.high, row.digits) or "diverged",
            DIFFERENCE: interval(row.difference, row.difference_low, row.difference_high, row.digits, "+")
            or row.paired,
            "Paired over": row.paired if pd.notna(row.difference) else "",
        }
        for row in table.itertuples()
    )
    return readable if table.difference.notna().any() else readable.drop(columns=[DIFFERENCE, "Paired over"])


def _notes(comparison: Comparison) -> list[str]:
    table, notes = comparison.table, []
    if (table.seeds > 1).any():
        notes.append("With several seeds, an interval is Student's over the seeds.")
    if (table.interval == OWN_INTERVAL).any():
        notes.append("With one seed, the interval is that run's own, and does not cover another seed.")
    if table.difference.notna().any():
        notes.append("A difference is the row minus the baseline, on the same test episodes.")
    if (table.paired == NOT_PAIRED).any():
        notes.append("A row without a difference shares no stored test episodes with the first setting.")
    return notes + comparison.notes


def _one_line(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def _for_markdown(text: str) -> str:
    return MARKDOWN_MARKS.sub(r"\\\g<0>", _one_line(text))


def _for_latex(text: str) -> str:
    return _one_line(text).translate(LATEX_ESCAPES)
