"""A forest plot of a logistic regression's coefficients."""

import math
import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fslkit.plots.style import COLOURS, styled, with_data

MAX_TERMS, MAX_IN_A_ROW = 40, 3
_MAX_LETTERS = 40


def forest(coefficients: pd.DataFrame, target: str) -> Figure:
    """A panel for each `class`, in which each `term` has its `coef`, `low` and `high` times its `step`.

    A category's label names its `baseline`. A term without a step, such as the intercept, is left out. Of too many
    terms, the largest effects are drawn.
    """
    effects = coefficients.dropna(subset=["step", "coef"])
    effects = effects.assign(**{name: effects[name] * effects.step for name in ("coef", "low", "high")})
    sizes = effects.coef.abs().groupby(effects.term, sort=False).max()
    effects = effects[effects.term.isin(sizes.nlargest(MAX_TERMS).index)]
    if effects.empty:
        figure = Figure(figsize=(6, 1))
        figure.text(0.5, 0.5, "The rows do not determine the coefficients.", ha="center", va="center")
        return figure

    by_class = effects.groupby("class", sort=False)
    n_across = min(len(by_class), MAX_IN_A_ROW)
    n_down = math.ceil(len(by_class) / n_across)
    size = (3.5 + 3.5 * n_across, 0.8 + n_down * (0.8 + 0.26 * effects.term.nunique()))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(n_down, n_across, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (_, rows) in zip(grid, by_class, strict=False):
        _panel(styled(axes), rows)
    for axes in grid[len(by_class) :]:
        axes.remove()

    title = f"{_cut(target)}: Firth's estimates, with 95% profile intervals"
    if effects.low.isna().all():
        title = f"{_cut(target)}: Firth's estimates"
    if len(sizes) > MAX_TERMS:
        title += f"\nThe {MAX_TERMS} largest of {len(sizes):,} terms"
    figure.suptitle(title, size="medium", parse_math=False)
    figure.supxlabel("log odds ratio, for one standard deviation or between a column's two values", size="medium")
    return with_data(figure, effects)


def _panel(axes: Axes, rows: pd.DataFrame) -> None:
    places = range(len(rows))
    axes.axvline(0, color="0.4", linewidth=1)
    axes.hlines(places, rows.low, rows.high, color=COLOURS[0])
    axes.plot(rows.coef, places, "s", color=COLOURS[0], markersize=5)
    axes.set_yticks(places, list(map(_label, rows.term, rows.baseline)), parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(labelbottom=True)
    title = f"{_cut(rows['class'].iloc[0])} against {_cut(rows.against.iloc[0])}"
    axes.set_title(textwrap.fill(title, _MAX_LETTERS), size="medium", parse_math=False)


def _label(term: str, baseline: object) -> str:
    return _cut(term) if pd.isna(baseline) else f"{_cut(term)} (against {_cut(str(baseline))})"


def _cut(name: str) -> str:
    """On one line, and without its middle if it is long, since a category's name is at the end."""
    name, half = " ".join(name.split()), _MAX_LETTERS // 2
    return name if len(name) <= _MAX_LETTERS else f"{name[: half - 1]}…{name[-half:]}"
