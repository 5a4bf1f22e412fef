"""The table that goes into a paper: a row for each method, and a column for each data set and size of episode."""

from collections.abc import Callable

import pandas as pd

from fslkit.runs import claims

MISSING = "–"
_MOST_COLUMNS = 8  # beyond which a table with fewer methods than that is turned on its side
_HIGHER_IS_BETTER = {claims.PERCENT: True, claims.POINTS: True, claims.SQUARED_ERROR: False, claims.NATS: False}

Cell = Callable[[str, str, bool], str]  # from a mean, its half-width and whether it is its column's best


def arranged(results: pd.DataFrame, cell: Cell, escape: Callable[[str], str]) -> pd.DataFrame:
    """The cells as text, with two levels of headings: the data, and what was measured on it.

    `results` has a row for each `method`, `data`, `form` of episode and `claim`, with its `measure`, `unit`, `mean`,
    `low`, `high` and `digits`.
    """
    columns = {}
    for data, on_data in results.groupby("data", sort=False):
        for (form, claim), rows in on_data.groupby(["form", "claim"], sort=False):
            is_alone = on_data.claim[on_data.form == form].nunique() == 1
            heading = _heading(rows, form if is_alone else "")
            if (escape(data), escape(heading)) in columns:
                heading = f"{heading}: {' '.join(filter(None, [claim, form]))}"
            columns[escape(data), escape(heading)] = dict(zip(rows.method, _cells(rows, cell), strict=True))

    table = pd.DataFrame(columns, index=results.method.unique()).fillna(MISSING).rename(index=escape)
    return table.T if table.shape[1] > max(_MOST_COLUMNS, len(table)) else table


def _heading(rows: pd.DataFrame, form: str) -> str:
    measure, unit = rows.measure.iloc[0], rows.unit.iloc[0]
    return f"{form or measure} ({unit})" if unit else form or measure


def _cells(rows: pd.DataFrame, cell: Cell) -> list[str]:
    """One column's. Means that tie as printed are all the best. Nothing is, in a unit that has no known direction."""
    digits = rows.digits.iloc[0]
    means = rows["mean"].round(digits)
    half_widths = pd.concat([rows.high - rows["mean"], rows["mean"] - rows.low], axis=1).max(axis=1)
    higher_is_better = _HIGHER_IS_BETTER.get(rows.unit.iloc[0])
    is_contest = higher_is_better is not None and len(rows) > 1
    is_best = (means == (means.max() if higher_is_better else means.min())) & is_contest
    return [
        "diverged" if pd.isna(mean) else cell(f"{mean:.{digits}f}", f"{half_width:.{digits}f}", best)
        for mean, half_width, best in zip(means, half_widths, is_best, strict=True)
    ]
