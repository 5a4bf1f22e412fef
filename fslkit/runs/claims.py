"""Intervals, and the rule that turns a measurement into a verdict."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

COLUMNS = ["claim", "published", "measured", "low", "high", "verdict", "data", "protocol", "command"]


class Estimate(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


def estimate(samples: ArrayLike, weights: ArrayLike | None = None) -> Estimate:
    """The mean of independent samples (sample,), with Student's interval. `weights` are the samples' sizes."""
    values = np.asarray(samples, dtype=float)
    if values.ndim != 1 or len(values) < 2:
        raise ValueError(f"An interval needs a row of two or more samples, not an array of shape {values.shape}.")
    n = len(values)
    shares = np.ones(n) if weights is None else np.asarray(weights, dtype=float)
    shares = shares / shares.sum()
    mean = shares @ values
    error = np.sqrt(n / (n - 1) * np.sum((shares * (values - mean)) ** 2))
    half_width = stats.t.ppf(0.975, n - 1) * error
    return Estimate(float(mean), float(mean - half_width), float(mean + half_width))


def verdict(published: float, measured: Estimate, tolerance: float = 0.0, lower_is_better: bool = False) -> str:
    """`reproduced` if the published figure is within `tolerance` of the interval, or else `better` or `worse`."""
    if measured.low - tolerance <= published <= measured.high + tolerance:
        return "reproduced"
    return "better" if (measured.mean < published if lower_is_better else measured.mean > published) else "worse"


def sign_verdict(gain: Estimate) -> str:
    """For a published gain, measured on other real features: `reproduced` only if the whole interval is above 0."""
    return "reproduced" if gain.low > 0 else "worse"
