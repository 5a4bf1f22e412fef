"""A measurement, the published figure that it is set beside, and the one rule that judges it."""

import ast
import csv
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from fslkit import _files

PUBLISHED = _files.RESULTS / "published.csv"
COLUMNS = "claim published measured low high verdict data protocol command title unit reason margin".split()
REPRODUCED, BETTER, WORSE = "reproduced", "better", "worse"
INCONCLUSIVE, NOT_COMPARABLE = "inconclusive", "not comparable"
EDITED = "@edited"  # ends the name of a claim that the reader's code scored, unless they also trained its model
OWN_SUFFIXES = ("@smoke", "@quick", "@saved", "@full", EDITED)

# The units that the kit's own claims use.
PERCENT, POINTS, SQUARED_ERROR, NATS = "%", "points", "squared error", "nats a point"
_POSSIBLE = {PERCENT: (0.0, 100.0), SQUARED_ERROR: (0.0, math.inf)}


class Estimate(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


class Published(NamedTuple):
    """A row of published.csv."""

    title: str
    unit: str
    value: float
    margin: float
    higher_is_better: bool
    data: str
    settings: dict[str, Any]  # those under which the figure applies
    source: str
    link: str

    def is_reached_by(self, score: float) -> bool:
        return score >= self.value if self.higher_is_better else score <= self.value


def estimate(samples: ArrayLike, weights: ArrayLike | None = None, unit: str = "") -> Estimate:
    """The mean of independent samples (sample,), with Student's interval. `weights` are the samples' sizes.

    Given the `unit` "%" or "squared error", the interval is cut to the values that are possible.
    """
    values = np.asarray(samples, dtype=float)
    if values.ndim != 1 or len(values) < 2:
        raise ValueError(f"An interval needs a row of two or more samples, not an array of shape {values.shape}.")
    if not np.isfinite(values).all():
        return Estimate(math.nan, math.nan, math.nan)
    n = len(values)
    shares = np.ones(n) if weights is None else np.asarray(weights, dtype=float)
    shares = shares / shares.sum()
    mean = shares @ values
    standard_error = np.sqrt(n / (n - 1) * np.sum((shares * (values - mean)) ** 2))
    half_width = stdtrit(n - 1, 0.975) * standard_error
    lowest, highest = _POSSIBLE.get(unit, (-math.inf, math.inf))
    return Estimate(*np.clip([mean, mean - half_width, mean + half_width], lowest, highest).tolist())


def published(claim: str) -> Published | None:
    """The row for a claim's whole name, or else for that name without its suffix."""
    with PUBLISHED.open(encoding="utf-8", newline="") as file:
        rows = {row["claim"]: row for row in csv.DictReader(file)}
    row = rows.get(claim) or rows.get(claim.partition("@")[0])
    if row is None:
        return None
    pairs = (setting.partition("=") for setting in row["settings"].split(";") if setting.strip())
    settings = {name.strip(): _value(text.strip()) for name, _, text in pairs}
    numbers = float(row["value"]), float(row["margin"]), row["better"] == "higher"
    return Published(row["title"], row["unit"], *numbers, row["data"], settings, row["source"], row["link"])


def departure(figure: Published, data: str, settings: Mapping[str, Any]) -> str | None:
    """How a measurement's data or settings are not the source's, if they are not."""
    if data != figure.data:
        return f"it was measured on {data}, and the published figure on {figure.data}"
    changes = [
        f"{name} is {settings.get(name)} and not {value}"
        for name, value in figure.settings.items()
        if settings.get(name) != value
    ]
    return f"it departs from the source's protocol: {', '.join(changes)}" if changes else None


def judge(figure: Published | None, measured: Estimate, why_not: str | None = None) -> tuple[str, str]:
    """The verdict, and a sentence that says why. `why_not` is any reason that the two figures do not compare.

    The band is the published value ± its margin, and the verdict says where the interval lies.
    """
    if not why_not and not math.isfinite(measured.mean):
        why_not = "some scores are not finite numbers, so the model has diverged"
    if why_not or figure is None:
        why_not = why_not or "nothing is published for it, so it is a plain measurement"
        return NOT_COMPARABLE, f"{why_not[0].upper()}{why_not[1:]}."

    low, high = figure.value - figure.margin, figure.value + figure.margin
    if low <= measured.low and measured.high <= high:
        verdict, where = REPRODUCED, "lies inside"
    elif measured.low > high:
        verdict, where = BETTER if figure.higher_is_better else WORSE, "lies above"
    elif measured.high < low:
        verdict, where = WORSE if figure.higher_is_better else BETTER, "lies below"
    else:
        verdict, where = INCONCLUSIVE, "crosses the edge of"
    interval = f"{_rounded(measured.low)} to {_rounded(measured.high)}"
    return verdict, f"The interval, {interval}, {where} the band of {figure.value:g} ± {figure.margin:g}."


def is_own(claim: str) -> bool:
    """Whether a claim is about a model that its run trained, or about the reader's code."""
    return claim.endswith(OWN_SUFFIXES)


def _value(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _rounded(value: float) -> str:
    return f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"
