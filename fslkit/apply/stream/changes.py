"""What changed at a switch, from a straight line through the rows on each side of it."""

from typing import NamedTuple

import numpy as np

from fslkit.apply.stream.rows import Series, prepare

MOST_ROWS = 200  # on each side
CLEAR = 3.0  # the standard errors by which a change must stand out
LEAST_SPREAD_RATIO = 1.5
LATE_BY = 2.0  # the rows by which a turn may be misplaced, which would pass for a change of level
FAR = 7.0  # a row is left out of a fit if its residual is this many times the usual one
RARE = 0.05  # unless more than this share of the rows are half as far


class Change(NamedTuple):
    what: str | int  # "level", "slope", "spread", or the number of the feature whose coefficient changed
    before: float
    after: float


class _Fit(NamedTuple):
    """Each array holds the level, the slope, then the features' coefficients."""

    estimates: np.ndarray
    errors: np.ndarray  # infinite for what the rows cannot tell
    spread: float
    log_spread_error: float


def changes(series: Series, switches: list[int]) -> list[list[Change]]:
    """For each switch, the changes that are clear, or else the clearest one. The season is taken out first."""
    if not switches:
        return []
    rows = prepare(series, hindsight=True)
    known = np.flatnonzero(~np.isnan(series.y))
    y, x, n_features = rows.y[0].numpy() + rows.origin.item(), rows.x[0].numpy(), series.x.shape[1]
    segments = np.split(known, np.searchsorted(known, switches))
    found = []
    for row, earlier, later in zip(switches, segments, segments[1:], strict=False):
        sides = earlier[-MOST_ROWS:], later[:MOST_ROWS]
        usual_x = x[np.concatenate(sides)].mean(0)
        before, after = (_fit(y[side], series.times[side] - series.times[row], x[side] - usual_x) for side in sides)
        found.append(_compare(before, after, rows.units.usual_gap[0, row].item(), n_features))
    return found


def _compare(before: _Fit, after: _Fit, gap: float, n_features: int) -> list[Change]:
    moves, errors = np.abs(after.estimates - before.estimates), np.hypot(before.errors, after.errors)
    errors[0] = np.hypot(errors[0], LATE_BY * gap * moves[1])
    names: list[str | int] = ["level", "slope", *range(n_features)]
    clarity = {
        Change(name, before.estimates[index], after.estimates[index]): moves[index] / errors[index]
        for index, name in enumerate(names)
    }
    log_ratio = abs(np.log(after.spread / before.spread))
    if log_ratio > np.log(LEAST_SPREAD_RATIO):
        error = np.hypot(before.log_spread_error, after.log_spread_error)
        clarity[Change("spread", before.spread, after.spread)] = log_ratio / error
    return [change for change in clarity if clarity[change] > CLEAR] or [max(clarity, key=clarity.__getitem__)]


def _fit(y: np.ndarray, times: np.ndarray, x: np.ndarray) -> _Fit:
    """Least squares, without the far rows. The errors widen with the residuals' autocorrelation."""
    design = np.column_stack([np.ones(len(y)), times, x])
    estimates, errors = np.zeros(design.shape[1]), np.full(design.shape[1], np.inf)
    used = (np.ptp(design, axis=0) > 0) & (len(y) > design.shape[1] + 2)  # too few rows tell only a level
    used[0] = True
    units = np.abs(design[:, used]).max(0)
    design = design[:, used] / units

    residuals = y - np.median(y)
    for _ in range(3):
        sizes = np.abs(residuals)
        usual = np.quantile(sizes, 0.7, method="higher")
        common = np.quantile(sizes, 1 - RARE, method="lower")  # among mostly zeros, a sale is not far
        near = sizes <= max(FAR * usual, 2 * common)
        inverse = np.linalg.pinv(design[near])
        residuals = y - design @ (inverse @ y[near])
    residuals = residuals[near]
    least = 1e-9 * np.abs(y[near]).max() + 1e-30  # rounding
    spread = max(np.sqrt(residuals @ residuals / max(len(residuals) - used.sum(), 1)), least)
    memory = np.clip(residuals[1:] @ residuals[:-1] / (len(residuals) * spread**2), 0, 0.9)
    widening = np.sqrt((1 + memory) / (1 - memory))
    estimates[used] = inverse @ y[near] / units
    errors[used] = widening * spread * np.linalg.norm(inverse, axis=1) / units
    return _Fit(estimates, errors, spread, widening / np.sqrt(len(residuals) - 1) if len(residuals) > 4 else np.inf)
