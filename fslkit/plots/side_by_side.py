"""The plot of a comparison: each setting's mean and seeds, beside its paired difference from the first."""

import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fslkit.plots.style import COLOURS, styled

PANEL_INCHES, LABEL_INCHES = 3.6, 2.6  # widths
HEADING_INCHES, ROW_INCHES, FOOT_INCHES = 0.7, 0.38, 0.4  # heights
LABEL_LETTERS, HEADING_LETTERS = 36, 52
SEEDS_BELOW = 0.25  # of a row, so that the seeds hide no interval


def means_and_differences(table: pd.DataFrame) -> Figure:
    """A row of panels for each `claim` of a comparison's table, with a `heading` and the seeds' `scores`."""
    claims = [rows for _, rows in table.groupby("claim", sort=False)]
    heights = [HEADING_INCHES + ROW_INCHES * len(rows) for rows in claims]
    n_columns = 2 if table.difference.notna().any() else 1
    figure = Figure(figsize=(LABEL_INCHES + PANEL_INCHES * n_columns, FOOT_INCHES + sum(heights)), layout="constrained")
    grid = figure.subplots(len(claims), n_columns, squeeze=False, sharey="row", height_ratios=list(map(len, claims)))
    for panels, rows in zip(grid, claims, strict=True):
        _means(styled(panels[0]), rows)
        if n_columns == 2:
            _differences(styled(panels[1]), rows)
    key = "Bars: 95% intervals over seeds, or a lone seed's own."
    figure.supxlabel(f"{key} Grey marks: seeds." if (table.seeds > 1).any() else key, size="small")
    return figure


def _means(axes: Axes, rows: pd.DataFrame) -> None:
    _intervals(axes, rows["mean"], rows.low, rows.high, COLOURS[0])
    for height, scores in enumerate(rows.scores):
        if len(scores) > 1:
            axes.plot(scores, [height + SEEDS_BELOW] * len(scores), "|", color="grey")
    labels = [textwrap.fill(setting, LABEL_LETTERS) for setting in rows.setting]
    axes.set_yticks(range(len(rows)), labels, parse_math=False, size="small")
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_title(textwrap.fill(rows.heading.iloc[0], HEADING_LETTERS), size="medium", parse_math=False)


def _differences(axes: Axes, rows: pd.DataFrame) -> None:
    if rows.difference.isna().all():
        axes.set_axis_off()
        return
    axes.axvline(0, color="black", linewidth=0.8)
    _intervals(axes, rows.difference, rows.difference_low, rows.difference_high, COLOURS[1])
    axes.set_title("Paired difference from the first", size="medium")


def _intervals(axes: Axes, mean: pd.Series, low: pd.Series, high: pd.Series, colour: str) -> None:
    errors = [(mean - low).clip(lower=0), (high - mean).clip(lower=0)]
    axes.errorbar(mean, range(len(mean)), xerr=errors, fmt="o", capsize=3, color=colour)
    axes.locator_params(axis="x", nbins=5)
