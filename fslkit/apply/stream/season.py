"""A season that all tasks share: what each place in the cycle added to the trend in the cycles nearby."""

import numpy as np
import pandas as pd

from fslkit.apply.stream import scales

N_CYCLES = 7
SPARSEST = 50  # with more steps than this to a row, too few rows share a place in the cycle
DOUBT = 6.0  # a season counts once its squared t statistic passes this
FEWEST_ROWS = 7  # over which two profiles are compared
FAR_BETTER = 0.7  # the share of the misfit that is left
MOST_GROWTH = 1.5  # how much larger it may be than in those cycles


def seasonal_part(values: pd.Series, steps: np.ndarray, period: int, hindsight: bool = False) -> pd.Series:
    """The seasonal part of each value, which is 0 where the series shows none.

    `steps` (row,) are the rows' times as whole numbers, and `period` of them make a cycle. Without `hindsight` a row's
    part comes from earlier rows alone.
    """
    n_cycles = len(np.unique(steps // period))
    if n_cycles < 2 or n_cycles * period > SPARSEST * len(values):
        return pd.Series(0.0, values.index)
    profile = _from_earlier_cycles(values, steps, period)
    if hindsight:
        later = _from_earlier_cycles(values, -steps, period)
        profile = _from_both_sides(values, profile, later, period)

    # Regress the series' moves on the profile's, to see how far the profile can be trusted.
    moves = pd.DataFrame({"value": values, "profile": profile}).dropna().diff().dropna()
    moves["value"] = moves.profile + scales.tamed(moves.value - moves.profile, hindsight)
    n_rows = max(100, 4 * period) * (2 if hindsight else 1)
    near = moves.value.rolling(n_rows, min_periods=4, center=hindsight)
    correlation = near.corr(moves.profile).clip(-1, 1)
    ratio = near.std() / moves.profile.rolling(n_rows, min_periods=4, center=hindsight).std()
    evidence = (near.count() - 2) * correlation**2 / (1 - correlation**2)
    trust = (correlation * ratio).clip(0, MOST_GROWTH) * (1 - DOUBT / evidence).clip(0, 1)
    trust = trust.fillna(0).reindex(values.index).ffill()
    return (profile * (trust.bfill() if hindsight else trust.shift())).fillna(0)


def _from_both_sides(values: pd.Series, earlier: pd.Series, later: pd.Series, period: int) -> pd.Series:
    """The mean of two profiles, or one alone where it fits far better, as beside a switch of the season's size."""

    def misfit(profile: pd.Series) -> pd.Series:
        moves = (values - profile).diff().abs()
        return moves.rolling(max(period, FEWEST_ROWS), center=True).mean()

    both = pd.concat([earlier, later], axis=1).mean(axis=1)
    one = earlier.where(misfit(earlier) < misfit(later), later)
    return one.where(np.fmin(misfit(earlier), misfit(later)) < FAR_BETTER * misfit(both), both).fillna(both)


def _from_earlier_cycles(values: pd.Series, steps: np.ndarray, period: int) -> pd.Series:
    """The median, over the last cycles, of how far this place in the cycle lay from a moving average."""
    cycles, places = np.divmod(steps, period)
    cycles = np.unique(cycles, return_inverse=True)[1]  # a cycle without rows takes no room
    cells = cycles * period + places
    grid = values.groupby(cells).mean().reindex(range((cycles.max() + 1) * period))
    average = grid.rolling(period, min_periods=period // 2 + 1, center=True).mean()
    if period % 2 == 0:
        average = (average + average.shift(-1)) / 2
    average.iloc[: cells.min() + period // 2] = np.nan  # the first averages lack a part of the cycle
    table = pd.DataFrame((grid - average).to_numpy().reshape(-1, period))
    profile = table.rolling(N_CYCLES, min_periods=1).median().shift()
    return pd.Series(profile.to_numpy().ravel()[cells], values.index)
