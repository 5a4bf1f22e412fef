"""Profile-likelihood intervals and likelihood-ratio tests for the exact form.

The profile of a coefficient is the penalised log-likelihood, maximised over the others. Twice its fall from the peak is
about χ² with one degree of freedom, even where the classes are separated (Heinze and Schemper 2002).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import NDArray
from scipy import stats

from fslkit.firth import exact

_TOL = 1e-6  # of the score, in standard deviations
_BOUND_TOL = 1e-6  # in the square root of the χ² statistic
_MAX_STEPS = 60  # of the search for one bound
_RESTARTS = (0.5, 1.0, 2.0)  # multiples of the peak's parameters
_WALK = (0.75, 0.5, 0.25, 0.0)  # multiples of the estimate, on the way to the test at zero
_HIGHER = 1e-5  # by which another maximum must beat the one in hand


class Inference(NamedTuple):
    """What was not found is NaN."""

    coef: float
    low: float
    high: float
    p: float


class Profile:
    """The profile of the coefficient `contrast @ parameters`. Its arguments are as in `exact`."""

    def __init__(self, peak: exact.Point, contrast: NDArray, inputs: NDArray, counts: NDArray, max_iter: int):
        self.peak, self.contrast, self.inputs, self.counts, self.max_iter = peak, contrast, inputs, counts, max_iter
        self.estimate = float(contrast @ peak.parameters)
        self.standard_error = math.sqrt(contrast @ peak.covariance @ contrast)  # Wald's, which only sets the steps
        self.passed_the_peak = False  # whether it met a higher maximum than the fit's own

    def inference(self, level: float) -> Inference:
        z = math.sqrt(stats.chi2.ppf(level, 1))
        return Inference(self.estimate, self._bound(-1, z), self._bound(+1, z), self._p_value())

    def _p_value(self) -> float:
        """The walk follows the peak's own ridge. Far from the peak it may fail, and a start at 0 then serves."""
        point: exact.Point | None = self.peak
        for share in _WALK:
            point = point and self._at(share * self.estimate, point)
        point = self._highest(0.0, point, (0.0, *_RESTARTS))
        return math.nan if point is None else float(stats.chi2.sf(self._statistic(point), 1))

    def _bound(self, side: int, z: float) -> float:
        """Where the statistic's root reaches z, by Newton's method. It is nearly linear in the distance."""
        inside, outside = 0.0, math.inf  # distances from the estimate, which bracket the bound
        distance, last_inside = z * self.standard_error, self.peak
        near = self.peak
        for _ in range(_MAX_STEPS):
            value = self.estimate + side * distance
            point = self._at(value, near)
            if point is None:  # too far to fit
                distance, near = (inside + distance) / 2, last_inside
                continue
            root, near = math.sqrt(self._statistic(point)), point
            if abs(root - z) < _BOUND_TOL or outside - inside < _BOUND_TOL * distance:
                point = self._highest(value, point) or point
                if point is near:
                    return value
                root, near, outside = math.sqrt(self._statistic(point)), point, math.inf  # go on along the higher ridge
            if root < z:
                inside, last_inside = distance, point
            else:
                outside = distance

            # At a held maximum the score is a multiple of the contrast, and that multiple is the profile's slope.
            fall = -side * (self.contrast @ point.score) / (self.contrast @ self.contrast)
            newton = distance + (z - root) * root / fall if fall > 0 else math.inf
            ceiling = min(outside, 3 * distance)
            distance = newton if inside < newton < ceiling else (inside + ceiling) / 2
        return math.nan

    def _highest(
        self, value: float, best: exact.Point | None, multiples: Sequence[float] = _RESTARTS
    ) -> exact.Point | None:
        """Near separation the penalty can make several local maxima, so try other starts too."""
        for multiple in multiples:
            other = self._at(value, self.peak, multiple)
            if other is not None and (best is None or other.value > best.value + _HIGHER):
                best = other
        return best

    def _at(self, value: float, near: exact.Point, multiple: float = 1.0) -> exact.Point | None:
        """A maximum with the coefficient held at `value`, or None.

        It starts from a multiple of `near`, moved to that value in the direction that costs least there.
        """
        start, along = multiple * near.parameters, near.covariance @ self.contrast
        start = start + along * (value - self.contrast @ start) / (self.contrast @ along)
        tol = _TOL / math.sqrt(self.counts.sum())
        found = exact.maximise(start, self.inputs, self.counts, tol, self.max_iter, held=self.contrast)
        return found.point if found.converged else None

    def _statistic(self, point: exact.Point) -> float:
        self.passed_the_peak |= point.value > self.peak.value + _HIGHER
        return max(0.0, 2 * (self.peak.value - point.value))
