"""A series as the filter reads it: its season taken out, and beside each row the sizes that give a prior its units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fslkit.apply.stream import scales
from fslkit.apply.stream.season import seasonal_part
from fslkit.apply.stream.trend import Units

N_WARM_UP = 5  # targets that must be seen before a switch is considered, since they set the first scale
LEAST_ERROR = 1e-4  # as a share of the step
ROUNDING = 0.1  # the least step and error, as a share of the smallest move
LONGEST_GAP = 1e3  # in usual gaps; a longer one counts as this, so that variances do not overflow
BLOCK_ROWS = 20  # few enough that most blocks lie within one task
FAR_FENCE = 1e3  # for values that are replaced before the filter can judge them
NO_SCALE = 1e-30  # the step of a series that has not varied


class Series(NamedTuple):
    """Rows in time order. NaN marks a missing value."""

    y: np.ndarray  # (row,)
    x: np.ndarray  # (row, feature)
    times: np.ndarray  # (row,)
    period: int = 0  # the length of a season in the units of `times`, or 0 for none


class Rows(NamedTuple):
    """Some series of one length. Each tensor is (stream, row, ...)."""

    y: Tensor  # minus the origin and the season
    x: Tensor
    origin: Tensor  # (stream,), the first level
    season: Tensor
    may_switch: Tensor
    units: Units  # its `error` is only a lower limit: the filter measures its own errors as it goes

    @staticmethod
    def join(batch: Sequence["Rows"]) -> "Rows":
        *tensors, units = zip(*batch, strict=True)
        y, x, origin, season, may_switch = map(torch.cat, tensors)
        return Rows(y, x, origin, season, may_switch, Units(*map(torch.cat, zip(*units, strict=True))))


def prepare(series: Series, hindsight: bool) -> Rows:
    """Without `hindsight`, a row after the warm-up is measured from the targets before it alone."""
    y, x = pd.Series(series.y, dtype=float), _filled(pd.DataFrame(series.x, dtype=float, copy=True))
    warm = int(y.dropna().index[:N_WARM_UP][-1])  # the row by which there is a first scale
    origin = y[: warm + 1].median()
    y = y - origin
    tame = scales.tamed(y, hindsight)
    if not hindsight:
        tame[: warm + 1] = scales.tamed(y[: warm + 1], centred=True)
    y[: warm + 1] = scales.tamed(y[: warm + 1], True, FAR_FENCE)  # a wild value must not set the first level
    resolution = scales.resolution(y)

    season = pd.Series(0.0, y.index)
    if series.period:
        steps = np.floor(series.times - series.times[0] + 0.5).astype(int)
        # A shop's Sundays look wild until the season is out, so before that only the farthest values are tamed.
        season = seasonal_part(scales.tamed(y, hindsight, FAR_FENCE), steps, series.period, hindsight)
        y = y - season
        tame = (tame - season).where(season == 0, scales.tamed(y, hindsight))
        if x.shape[1]:  # a feature may have the season in it already, and then this column gives it back
            x[x.shape[1]] = season

    # The rows whose measures each row takes. Features and times are known before the target is.
    rows = y.index.to_numpy()
    so_far, last = rows.clip(warm), np.full_like(rows, rows[-1])
    for_target = so_far if hindsight else (rows - 1).clip(warm)
    resolution = resolution.to_numpy()[last if hindsight else for_target]
    least = np.nan_to_num(ROUNDING * resolution, nan=NO_SCALE)

    # In hindsight, a shutdown's far zeros must not make every other change look small.
    is_shut = np.isin(series.y, scales.far_repeats(pd.Series(series.y)) if hindsight else [])

    def sizes(values: pd.Series) -> np.ndarray:
        """The step, the jitter and the spread: (3, row)."""
        measured = [measure(values.mask(is_shut), hindsight) for measure in (scales.step, scales.jitter, scales.spread)]
        return np.array(measured)[:, for_target]

    step, jitter, spread = np.maximum(sizes(tame), least)
    feature_spread = x.expanding().std().to_numpy()[last if hindsight else so_far]
    feature_scale = np.where(feature_spread > 0, feature_spread, 1) / spread[:, None]
    least = np.maximum(least, LEAST_ERROR * step)
    if hindsight and x.shape[1]:  # a switch must stand out only from what the features leave over
        left_over, share = _unexplained(tame, x)
        step, jitter, spread = np.maximum(share * sizes(left_over), least)

    gaps = np.diff(series.times, prepend=series.times[0])
    usual_gap = scales.usual_gap(gaps).to_numpy()[so_far]
    measures = Units(
        gap=_tensor(np.minimum(gaps, LONGEST_GAP * usual_gap)),
        usual_gap=_tensor(usual_gap),
        last=_tensor(tame.ffill().shift().fillna(0)),
        step=_tensor(step),
        error=_tensor(least),
        jitter=_tensor(jitter),
        spread=_tensor(spread),
        can_be_wild=_tensor(~np.isnan(resolution)),
        feature_scale=_tensor(feature_scale),
    )
    may_switch = (rows > warm) & (y.notna() | (not hindsight))  # a segment opens with a value
    units = Units(*(measure[:, :, None, None] for measure in measures))
    return Rows(_tensor(y), _tensor(x), _tensor(origin), _tensor(season), _tensor(may_switch), units)


def _filled(x: pd.DataFrame) -> pd.DataFrame:
    """Each column minus its first value. A missing one counts as the mean so far, and so does a wild one."""
    for name in x:
        had_varied = scales.resolution(x[name]).shift().notna()
        x[name] = x[name].mask(had_varied & (x[name] != scales.tamed(x[name], fence=FAR_FENCE)))
    x = x - x.bfill().iloc[0]
    return x.fillna(x.expanding().mean()).fillna(0)


def _unexplained(y: pd.Series, x: pd.DataFrame) -> tuple[pd.Series, float]:
    """What one regression on the features leaves over, and the share of that which regressions on short blocks leave.

    Both regress the moves of y on those of the features, so neither a trend nor a shift misleads them.
    """
    features = (x / x.std().where(x.std() > 0, 1)).to_numpy()
    moves = np.diff(np.column_stack([features, y])[y.notna()], axis=0)
    if len(moves) <= 2 * x.shape[1]:
        return y, 1.0
    coefficients, whole = _regress(moves)
    blocks = np.array_split(moves, max(1, len(moves) // (BLOCK_ROWS + 2 * x.shape[1])))
    local = np.median([_regress(block)[1] for block in blocks])
    return y - features @ coefficients, float(local / whole) if local < whole else 1.0


def _regress(rows: np.ndarray) -> tuple[np.ndarray, float]:
    """The last column on the others: the coefficients, and the residuals' standard deviation."""
    coefficients, _, rank, _ = np.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=None)
    return coefficients, float(np.std(rows[:, -1] - rows[:, :-1] @ coefficients, ddof=rank))


def _tensor(values: pd.Series | pd.DataFrame | np.ndarray) -> Tensor:
    return torch.tensor(np.array(values, dtype=float))[None]
