"""The sizes that give a prior its units, measured so that a wild value (an outlier) does not move them.

A *move* is the difference between one value and the next. NaN marks a missing value. A result for each
row uses no later row, unless it is `centred`.
"""

import numpy as np
import pandas as pd

RECENT, WINDOW = 50, 500  # the rows over which the usual step, and the spread, are measured
FEWEST = 5  # values among which one can be called wild
FENCE = 3.0  # how far past the middle 80% of its neighbours a value may lie, in units of their range
FEWEST_MOVES = 10  # from which the usual move can be told
FAR_MOVES = 10  # in usual moves, the gap that sets a recurring value apart from all the others


def tamed(values: pd.Series, centred: bool = False, fence: float = FENCE) -> pd.Series:
    """The values with each outlier replaced by the median of its neighbours."""
    known = values.dropna()
    near = known.rolling(RECENT, min_periods=1, center=centred)
    low, high = near.quantile(0.1, interpolation="higher"), near.quantile(0.9, interpolation="lower")
    reach = fence * np.fmax(high - low, resolution(known).shift())
    inside = known.between(low - reach, high + reach) | (near.count() < FEWEST)
    return known.where(inside, near.median()).reindex(values.index)


def spread(values: pd.Series, centred: bool = False) -> pd.Series:
    """The standard deviation of the rows nearby."""
    return _near(values, WINDOW, centred).std().reindex(values.index).ffill().fillna(0)


def step(values: pd.Series, centred: bool = False) -> pd.Series:
    """The mean size of the moves from value to value, without the rare jumps."""
    moves = tamed(values.dropna().diff().abs(), centred)
    return _near(moves, WINDOW if centred else RECENT, centred).mean().reindex(values.index).ffill().fillna(0)


def jitter(values: pd.Series, centred: bool = False) -> pd.Series:
    """The standard deviation of those moves, jumps and all."""
    return spread(values.dropna().diff().reindex(values.index), centred)


def resolution(values: pd.Series) -> pd.Series:
    """The smallest move so far, as 1 is for counts. It is NaN until the series has varied."""
    moves = values.dropna().diff().abs()
    return moves.where(moves > 1e-13 * values.dropna().abs()).cummin().reindex(values.index).ffill()


def usual_move(values: pd.Series) -> float:
    """The median size of the whole series' moves, without those of 0. It is NaN if there are too few."""
    moves = values.dropna().diff().abs()
    return moves[moves > 0].median() if (moves > 0).sum() >= FEWEST_MOVES else np.nan


def far_repeats(values: pd.Series) -> list[float]:
    """The values that recur exactly, far above or below all the others of the whole series."""
    for extreme in (values.min(), values.max()):
        others = values[values != extreme]
        if (values == extreme).sum() > 1 and (others - extreme).abs().min() > FAR_MOVES * usual_move(others):
            return [extreme, *far_repeats(others)]
    return []


def usual_gap(gaps: np.ndarray) -> pd.Series:
    """The median of the recent gaps in time, leaving out those of 0."""
    positive = pd.Series(gaps).where(gaps > 0)
    return _near(positive, RECENT, False).median().reindex(positive.index).ffill().fillna(1.0)


def _near(values: pd.Series, n_rows: int, centred: bool) -> "pd.api.typing.Rolling":
    """A centred window reaches `n_rows` each way, so that on a short series every row sees the whole."""
    return values.dropna().rolling(2 * n_rows if centred else n_rows, min_periods=1, center=centred)
