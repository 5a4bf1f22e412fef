"""Measured figures beside published ones and their bands, narrow enough for a phone."""

import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from fslkit.plots.style import styled, with_data

EDITED = "your edit"

_COLUMNS = ["label", "unit", "published", "margin", "measured", "low", "high", "verdict", "edited", "seeds"]
_COLOURS = {
    "reproduced": "#007A55",
    "better": "#0072B2",
    "worse": "#C23B00",
    "inconclusive": "#8F6400",
    "not comparable": "#68727C",
    EDITED: "#7B3294",
    "": "#333333",
}
_AXIS_LABELS = {
    "%": "accuracy, %",
    "points": "difference, in percentage points",
    "squared error": "squared error; lower is better",
}
_WIDTH, _MARKS_HEIGHT, _LINE_HEIGHT, _AXIS_HEIGHT = 4.2, 0.25, 0.15, 0.62  # inches
_LETTERS_PER_INCH = 14
_PUBLISHED: dict[str, Any] = dict(
    marker="D", markersize=6, markerfacecolor="none", color="black", linestyle="none", zorder=4
)
_SEED: dict[str, Any] = dict(marker="|", markersize=11, markeredgewidth=1.2, linestyle="none")
_BAND, _BAND_HEIGHT = "#D3DAE2", 0.36  # of a row


def chart_table(claims: Mapping[str, Mapping[str, Any]], labels: Mapping[str, str]) -> pd.DataFrame:
    """The labelled claims that have a score, as `chart` takes them. Both mappings are by a claim's name."""
    rows = (
        {"seeds": [], "unit": "", "edited": False, **claims[name], "label": label} for name, label in labels.items()
    )
    return pd.DataFrame([row for row in rows if row["measured"] is not None], columns=_COLUMNS)


def outcome(row: Mapping[str, Any]) -> str:
    """What is shown beside a claim: its verdict, or that it is the reader's edit, or nothing if none is published."""
    if row["edited"]:
        return EDITED
    return "" if pd.isna(row["published"]) else row["verdict"]


def rounded(value: float | None) -> str:
    """A number to the precision that its size deserves: two decimals for a percentage, four for a small error."""
    if value is None or pd.isna(value):
        return "–"
    return f"{value:.2f}" if abs(value) >= 1 else f"{value:.4f}"


def chart(tables: Mapping[str, pd.DataFrame], width: float = _WIDTH) -> Figure:
    """A column for each named table from `chart_table`, with a panel for each unit."""
    texts = {title: _with_texts(table, int(width * _LETTERS_PER_INCH)) for title, table in tables.items()}
    n_lines = max(label.count("\n") + 1 for table in texts.values() for label in table.label)
    row_height = _MARKS_HEIGHT + _LINE_HEIGHT * n_lines
    height = max(row_height * len(table) + _AXIS_HEIGHT * table.unit.nunique() for table in tables.values())
    figure = Figure(figsize=(width * len(tables), height + 0.3 + 0.3 * any(tables)), layout="constrained")
    columns = figure.subfigures(1, len(tables), squeeze=False, wspace=0.05)[0]
    for column, (title, table) in zip(columns, texts.items(), strict=True):
        if title:
            column.suptitle(title, weight="bold")
        _draw_column(column, table)

    everything = pd.concat(tables.values(), ignore_index=True)
    keys = _keys(everything)
    spacing = dict(handlelength=1.3, handletextpad=0.4, columnspacing=1.0)
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=4, frameon=False, fontsize=9, **spacing)
    return with_data(figure, everything.explode("seeds").rename(columns={"seeds": "score_of_seed"}))


def _with_texts(table: pd.DataFrame, n_letters: int) -> pd.DataFrame:
    """Adds each row's value and verdict as its `result`, and wraps its label to fit beside that."""
    rows = table.to_dict("records")
    for row in rows:
        value = f"{row['measured']:.2f}" if row["unit"] == "points" else f"{row['measured']:#.3g}".rstrip(".")
        row["result"] = ", ".join(filter(None, [value, outcome(row)]))
        row["label"] = textwrap.fill(row["label"], n_letters - len(row["result"]), max_lines=2, placeholder="…")
    return pd.DataFrame(rows)


def _keys(table: pd.DataFrame) -> dict[str, Any]:
    """The legend's entries, for the marks that this table has."""
    keys: dict[str, Any] = {"measured": Line2D([], [], marker="o", color="0.3")}
    if table.seeds.map(len).any():
        keys["one seed"] = Line2D([], [], color="0.3", **_SEED)
    if table.published.notna().any():
        keys["published"] = Line2D([], [], **_PUBLISHED)
    if table.margin.notna().any():
        keys["its band"] = Patch(color=_BAND)
    return keys


def _draw_column(column: FigureBase, table: pd.DataFrame) -> None:
    by_unit = list(table.groupby("unit", sort=False))
    panels = column.subplots(len(by_unit), squeeze=False, height_ratios=[len(rows) for _, rows in by_unit])[:, 0]
    for axes, (unit, rows) in zip(panels, by_unit, strict=True):
        styled(axes).spines["left"].set_visible(False)
        axes.grid(False)
        for position, row in enumerate(rows.to_dict("records")):
            _draw_row(axes, position, row)
        axes.set(ylim=(len(rows) - 0.7, -0.75), yticks=[])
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
    """Its label, value and verdict, above a line that holds its marks."""
    colour = _COLOURS[outcome(row)]
    axes.axhline(position, color="0.9", linewidth=1, zorder=0)
    axes.plot([row["low"], row["high"]], [position] * 2, color=colour, linewidth=2)
    axes.plot(row["seeds"], [position] * len(row["seeds"]), color=colour, **_SEED)
    axes.plot(row["measured"], position, "o", color=colour, markersize=6)
    if pd.notna(row["published"]):
        axes.plot(row["published"], position, **_PUBLISHED)
    if pd.notna(row["published"]) and pd.notna(row["margin"]):
        band = [row["published"] - row["margin"], row["published"] + row["margin"]]
        axes.fill_between(band, position - _BAND_HEIGHT / 2, position + _BAND_HEIGHT / 2, color=_BAND, zorder=1)

    for x, text, alignment, ink in [(0, row["label"], "left", "black"), (1, row["result"], "right", colour)]:
        above = axes.text(x, position - 0.2, text, ha=alignment, va="bottom", color=ink, size=9, parse_math=False)
        above.set(transform=axes.get_yaxis_transform(), in_layout=False)
