"""Published figures beside measured ones, narrow enough for a phone."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from fslkit.plots.style import styled, with_data

_COLOURS = {
    "reproduced": "#007A55",
    "better": "#0072B2",
    "worse": "#C23B00",
    "inconclusive": "#8F6400",
    "not comparable": "#68727C",
}
_AXIS_LABELS = {
    "%": "accuracy, %",
    "points": "gain in points; the published one is on the authors' features",
    "squared error": "error; lower is better",
}
_WIDTH, _ROW_HEIGHT, _AXIS_HEIGHT = 4.2, 0.40, 0.62  # inches
_PUBLISHED = dict(marker="D", markersize=6, markerfacecolor="none", color="black", linestyle="none", zorder=4)
_SEED = dict(marker="|", markersize=11, markeredgewidth=1.2, linestyle="none")


def chart(tables: Mapping[str, pd.DataFrame], width: float = _WIDTH) -> Figure:
    """A column for each named table of claims, with a panel for each unit.

    A table has the columns label, unit, published, measured, low, high, verdict, and seeds, which holds lists.
    """
    height = max(_ROW_HEIGHT * len(table) + _AXIS_HEIGHT * table.unit.nunique() for table in tables.values())
    figure = Figure(figsize=(width * len(tables), height + 0.3 + 0.3 * any(tables)), layout="constrained")
    columns = figure.subfigures(1, len(tables), squeeze=False, wspace=0.05)[0]
    for column, (title, table) in zip(columns, tables.items(), strict=True):
        if title:
            column.suptitle(title, weight="bold")
        _draw_column(column, table)

    everything = pd.concat(tables.values(), ignore_index=True)
    keys = {"published": Line2D([], [], **_PUBLISHED), "measured": Line2D([], [], marker="o", color="0.3")}  # type: ignore[arg-type]
    if everything.seeds.map(len).any():
        keys["a training seed"] = Line2D([], [], color="0.3", **_SEED)  # type: ignore[arg-type]
    figure.legend(list(keys.values()), list(keys), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return with_data(figure, everything.explode("seeds").rename(columns={"seeds": "score_of_seed"}))


def _draw_column(column: FigureBase, table: pd.DataFrame) -> None:
    by_unit = list(table.groupby("unit", sort=False))
    panels = column.subplots(len(by_unit), squeeze=False, height_ratios=[len(rows) for _, rows in by_unit])[:, 0]
    for axes, (unit, rows) in zip(panels, by_unit, strict=True):
        styled(axes).spines["left"].set_visible(False)
        axes.grid(False)
        for position, row in enumerate(rows.to_dict("records")):
            _draw_row(axes, position, row)
        axes.set(ylim=(len(rows) - 0.7, -0.7), yticks=[])
        axes.set_xlabel(_AXIS_LABELS.get(str(unit), str(unit)), size=9, parse_math=False)
        axes.tick_params(labelsize=9)
        if unit == "points":
            axes.vlines(
                [0] * len(rows), [y - 0.18 for y in range(len(rows))], [y + 0.18 for y in range(len(rows))], "0.5"
            )
        if unit == "squared error" and rows.low.min() > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if rows.high.max() < 300 * rows.low.min() else (1,)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())


def _draw_row(axes: Axes, position: int, row: dict) -> None:
    """Its label and verdict, above a line that holds its figures."""
    colour = _COLOURS[row["verdict"]]
    axes.axhline(position, color="0.9", linewidth=1, zorder=0)
    axes.plot([row["low"], row["high"]], [position] * 2, color=colour, linewidth=2)
    axes.plot(row["seeds"], [position] * len(row["seeds"]), color=colour, **_SEED)  # type: ignore[arg-type]
    axes.plot(row["measured"], position, "o", color=colour, markersize=6)
    if pd.notna(row["published"]):
        axes.plot(row["published"], position, **_PUBLISHED)  # type: ignore[arg-type]

    for x, text, alignment, ink in [(0, row["label"], "left", "black"), (1, row["verdict"], "right", colour)]:
        above = axes.text(x, position - 0.27, text, ha=alignment, color=ink, size=9, parse_math=False)
        above.set(transform=axes.get_yaxis_transform(), in_layout=False)
