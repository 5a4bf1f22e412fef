"""What a table's columns mean for a stream: the task, codes for "missing", copies of the target, and mixed series."""

from itertools import product

import numpy as np
import pandas as pd

from fslkit.apply.stream import scales
from fslkit.datasets.tables import Table

EXACT = 0.03  # the share of a usual move that rounding may leave unexplained
MOSTLY = 0.9  # the share of the rows that counts as nearly all
SMOOTHER = 0.5  # mixed series move by less than this share of what their mixture does


def choose_task(table: Table, target: str, task: str) -> tuple[str, str]:
    """The task, "regression" or "classification", and the reason for it."""
    if task not in ("auto", "regression", "classification"):
        raise ValueError(f"task={task!r} must be 'auto', 'regression' or 'classification'.")
    kind = table.kind(target)
    if kind == "empty":
        raise ValueError(f"{table.path}: column {target!r} is empty, so there is nothing to learn from.")
    if task != "auto":
        return task, "as asked"
    if kind == "dates":
        raise ValueError(f"{table.path}: column {target!r} holds dates. The target must hold numbers or labels.")
    if table.is_boolean(target):
        return "classification", "since it holds booleans"
    if kind == "text":
        cells = table.column(target).dropna()
        if cells.nunique() > max(10, len(cells) / 2):
            raise ValueError(
                f"{table.path}: column {target!r} holds text, such as {cells.iloc[0]!r}, that is too varied for "
                "labels. Remove any units from its numbers, or give --task classification."
            )
        return "classification", "since it holds text"
    values = set(table.numbers([target])[target].dropna())
    codes = [set(range(first, first + count)) for first in (0, 1) for count in (3, 4, 5)]
    if len(values) == 2 or values in codes:
        return "classification", f"since its {len(values)} values look like labels (--task regression overrides that)"
    return "regression", "since it holds a quantity (--task classification overrides that)"


def without_missing_codes(numbers: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The columns with NaN for each code for "missing", such as -200 from a sensor that is down, and a note on each.

    A code is a value that recurs exactly, far beyond all the others. 0 is never one, since a closed shop does sell 0.
    """
    codes = {name: [code for code in scales.far_repeats(numbers[name]) if code != 0] for name in numbers}
    notes = [
        f"In {name!r}, {code:.12g} is taken as missing: it lies far from every other value, and fills "
        f"{(numbers[name] == code).sum():,} rows."
        for name in numbers
        for code in codes[name]
    ]
    return numbers.apply(lambda column: column.mask(column.isin(codes[column.name]))), notes


def copies_of_target(x: pd.DataFrame, y: pd.Series) -> list[str]:
    """The features from which the target can be worked out exactly, as sales can from revenue and price.

    They would explain every switch away. A fit on logarithms finds a product, as a plain one finds a sum.
    """
    for features, target in product([x, np.log(x.where(x > 0))], [y, np.log(y.where(y > 0))]):
        if names := _exact_fit(features, target):
            return names + copies_of_target(x.drop(columns=names), y)
    return []


def refuse_mixed_series(stamps: pd.Series, y: pd.Series, unused: pd.DataFrame) -> None:
    """Raise if most times have a row from each of several series, such as shops. All three are in time order.

    One of the `unused` columns may name the series. Otherwise the first rows of all times are tried as one series, the
    second rows as another, and so on.
    """
    place = stamps.groupby(stamps).cumcount()
    if stamps.duplicated(keep=False).mean() < 0.5 or stamps.nunique() < 3:
        return
    remedy = "Give each series a file of its own. If the rows are one series, --time none reads them in file order."
    for name, cells in unused.items():
        is_once_a_time = ~pd.concat([stamps, cells], axis=1).duplicated(keep=False)
        if is_once_a_time.mean() >= MOSTLY and cells.nunique() <= 2 * place.max():
            raise ValueError(f"The file mixes {cells.nunique():,} series, one for each value of {name!r}. {remedy}")
    if y.groupby(place).diff().abs().quantile(0.75) < SMOOTHER * y.diff().abs().quantile(0.75):
        raise ValueError(f"The file mixes several series: each time has up to {place.max() + 1:,} rows. {remedy}")


def _exact_fit(x: pd.DataFrame, y: pd.Series) -> list[str]:
    """The columns that count in a least-squares fit of y, if that fit leaves only rounding."""
    x = x.loc[y.notna(), x[y.notna()].notna().mean() >= MOSTLY].dropna()
    x, y = x.loc[:, x.std() > 0], y[x.index]
    if x.empty or len(x) < x.shape[1] + scales.FEWEST_MOVES:
        return []
    standard, centred = ((x - x.mean()) / x.std()).to_numpy(), (y - y.mean()).to_numpy()
    effects = np.linalg.lstsq(standard, centred, rcond=None)[0]
    tolerance = EXACT * scales.usual_move(y)
    is_exact = np.std(centred - standard @ effects, ddof=x.shape[1] + 1) < tolerance
    return list(x.columns[np.abs(effects) > tolerance]) if is_exact else []
