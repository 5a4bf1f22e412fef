"""Medians and intervals of predictions, each of which is a mixture of Student's t.

Mixtures come as their weights, degrees of freedom, centres and scales: (4, mixture, part).
"""

import numpy as np
from scipy import special

N_PARTS = 12  # only the heaviest parts count
REACH, N_HALVINGS = 32.0, 15  # the search covers sinh(±REACH) scales of the heaviest part
OUTSIDE, LEAST_OUTSIDE = 0.05, 0.005  # the share of values that should miss an interval, and the least that one aims at
ADAPTATION = 0.01


class Intervals:
    """95% intervals for one series, which widen while too many values miss: adaptive conformal inference."""

    def __init__(self) -> None:
        self.outside = OUTSIDE

    def next(self, mixtures: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The next rows' medians, lows and highs (row, 3). A row's value y, or NaN, acts on the later rows alone."""
        heaviest = np.argsort(-mixtures[:1], axis=-1)[..., :N_PARTS]
        mixtures = np.take_along_axis(mixtures, heaviest, -1)
        mixtures[0] /= mixtures[0].sum(-1, keepdims=True)
        levels = []
        for rank in mass_below(mixtures, y[:, None])[:, 0]:
            levels.append([0.5, self.outside / 2, 1 - self.outside / 2])
            if not np.isnan(rank):
                missed = min(rank, 1 - rank) < self.outside / 2
                self.outside = min(max(self.outside + ADAPTATION * (OUTSIDE - missed), LEAST_OUTSIDE), OUTSIDE)
        return quantiles(mixtures, np.array(levels))


def mass_below(mixtures: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each mixture's distribution function at its values (mixture, value)."""
    weights, freedom, centre, scale = mixtures[:, :, None]
    return (weights * special.stdtr(freedom, (values[..., None] - centre) / scale)).sum(-1)


def quantiles(mixtures: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """At each mixture's levels (mixture, level). It bisects an axis that is logarithmic far from the first part."""
    _, _, origin, unit = mixtures[..., :1]
    low, high = np.full_like(levels, -REACH), np.full_like(levels, REACH)
    below, above = np.zeros_like(levels), np.ones_like(levels)
    for _ in range(N_HALVINGS):
        middle = (low + high) / 2
        mass = mass_below(mixtures, origin + unit * np.sinh(middle))
        short = mass < levels
        low, below = np.where(short, middle, low), np.where(short, mass, below)
        high, above = np.where(short, high, middle), np.where(short, above, mass)
    return origin + unit * np.sinh(low + (high - low) * (levels - below) / (above - below))
