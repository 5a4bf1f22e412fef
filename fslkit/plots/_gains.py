"""The figures of Firth's experiments on mini-ImageNet."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.plots.charts import _errors, _legend
from fslkit.plots.style import COLOURS, panels, with_data

# The values of `whose`.
OURS, PAPER, PAPER_ON_TIERED, RERUN = "", ", in the paper", ", in the paper,\non tiered-ImageNet", ", in this run"
_PUBLISHED = dict(marker="s", markersize=5, markerfacecolor="white", linestyle=":")
_STYLES: dict[str, dict] = {
    OURS: dict(marker="o", markersize=5),
    PAPER: _PUBLISHED,
    PAPER_ON_TIERED: _PUBLISHED,
    RERUN: dict(marker="*", markersize=11, markeredgecolor="black", linestyle="none"),
}
_DODGE = 0.012  # of the axis, between the lines, so that equal gains can all be seen


def against_shots(table: pd.DataFrame, fits: Sequence[str]) -> Figure:
    """A panel for each `title`, and a line for each `fit` and `whose`. A fit's place in `fits` fixes its colour."""
    by_title = table.groupby("title", sort=False)
    figure, row = panels(len(by_title), width=4.8 if len(by_title) > 1 else 7.5, share_y=True)
    for axes, (title, rows) in zip(row, by_title, strict=True):
        axes.axhline(0, color="0.4", linewidth=1)
        lines = rows.groupby(["fit", "whose"], sort=False)
        dodge = _DODGE * max(rows.shots.max() - rows.shots.min(), 1)
        for place, ((fit, whose), points) in enumerate(lines):
            shots = points.shots + dodge * (place - (len(lines) - 1) / 2)
            colour = COLOURS[fits.index(fit)]
            axes.errorbar(shots, points["mean"], _errors(points), label=fit + whose, color=colour, **_STYLES[whose])
        axes.set(title=title, xlabel="shots", xticks=rows.shots.unique())
        axes.set_xlim(rows.shots.min() - 1, rows.shots.max() + 1)
    row[0].set_ylabel("gain over the plain head, points")
    _legend(figure, row)
    return with_data(figure, table[["title", "fit", "whose", "shots", "mean", "low", "high"]])


def clusters_side_by_side(points: Mapping[str, Tensor], names: Sequence[str]) -> Figure:
    """A panel for each titled set of points (class, example, 2), with a colour for each class."""
    figure, row = panels(len(points), width=4.8, height=3.6)
    tables = []
    for axes, (title, classes) in zip(row, points.items(), strict=True):
        for name, members in zip(names, classes, strict=True):
            axes.scatter(members[:, 0], members[:, 1], s=12, label=name)
            tables.append(pd.DataFrame(members.numpy(), columns=["first", "second"]).assign(panel=title, name=name))
        axes.set(title=title, xlabel="first principal component", ylabel="second")
    _legend(figure, row)
    return with_data(figure, pd.concat(tables))
