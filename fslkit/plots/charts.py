"""Charts of tables, which any notebook can use. An estimate is three columns: mean, low and high."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from fslkit.plots.style import COLOURS, panels, styled, with_data


def curves(tables: Mapping[str, pd.DataFrame], x: str, labels: Mapping[str, str], log: bool = False) -> Figure:
    """A line for each table, in a panel for each column that `labels` names."""
    figure, row = panels(len(labels), width=5.0 if len(labels) > 1 else 6.5)
    for axes, (column, label) in zip(row, labels.items(), strict=True):
        for index, (name, table) in enumerate(tables.items()):
            marker = "o" if len(table) < 25 else None
            linestyle = "-" if index < len(COLOURS) else "--"  # once the colours repeat
            axes.plot(table[x], table[column], label=name, marker=marker, markersize=4, linestyle=linestyle)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=7))
        axes.set(xlabel=x.replace("_", " "), ylabel=label)
        if log:
            axes.set(xscale="log", yscale="log")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return with_data(figure, pd.concat(table[[x, *labels]].assign(line=name) for name, table in tables.items()))


def estimates_against(
    table: pd.DataFrame,
    x: str,
    line: str,
    ylabel: str,
    panel: str | None = None,
    levels: Mapping[str, float] | None = None,
    log_x: bool = False,
    same_scale: bool = False,
) -> Figure:
    """Estimates against `x`: a line for each value of the column `line`, and a dashed one for each of `levels`."""
    groups = list(table.groupby(panel, sort=False)) if panel else [("", table)]
    figure, row = panels(len(groups), width=4.8 if len(groups) > 1 else 7.5, share_y=same_scale)
    colours = dict(zip([*table[line].unique(), *(levels or {})], COLOURS * 4, strict=False))
    for axes, (title, rows) in zip(row, groups, strict=True):
        for name, points in rows.groupby(line, sort=False):
            errors = _errors(points)
            axes.errorbar(points[x], points["mean"], errors, marker="o", capsize=3, label=name, color=colours[name])
        for name, level in (levels or {}).items():
            axes.axhline(level, linestyle="--", linewidth=1.3, label=name, color=colours[name])
        axes.set(title=title, xlabel=x.replace("_", " "), xscale="log" if log_x else "linear")
        axes.set_xticks(rows[x].unique(), [f"{value:g}" for value in rows[x].unique()])
        axes.minorticks_off()
    row[0].set_ylabel(ylabel)
    _legend(figure, row)
    return with_data(figure, _estimates(table, panel, line, x))


def estimates_by_name(
    table: pd.DataFrame, name: str, xlabel: str, panel: str | None = None, digits: int = 1, same_scale: bool = False
) -> Figure:
    """A row with a dot, its interval and its value for each entry of the column `name`."""
    groups = list(table.groupby(panel, sort=False)) if panel else [("", table)]
    names = list(table[name].unique())
    figure, row = panels(len(groups), 2.9 if len(groups) > 1 else 7.0, 1.1 + 0.42 * len(names), share_y=True)
    for axes, (title, rows) in zip(row, groups, strict=True):
        heights = [names.index(entry) for entry in rows[name]]
        axes.errorbar(rows["mean"], heights, xerr=_errors(rows), fmt="o", capsize=3)
        for value, height in zip(rows["mean"], heights, strict=True):
            axes.annotate(
                f"{value:.{digits}f}", (value, height), (0, 6), textcoords="offset points", ha="center", size=9
            )
        axes.set(title=title, ylim=(len(names) - 0.5, -0.8))
        axes.set_yticks(range(len(names)), names)
        axes.margins(x=0.15)
        if same_scale and axes is not row[0]:
            axes.sharex(row[0])
            axes.autoscale(axis="x")
    figure.supxlabel(xlabel, size="medium")
    return with_data(figure, _estimates(table, panel, name))


def sweep(table: pd.DataFrame) -> Figure:
    """A panel for each of the first 24 values of `claim`, with an estimate for each of the first 100 of `setting`."""
    groups, names = list(table.groupby("claim", sort=False))[:24], list(table.setting.unique())[:100]
    n_columns, n_rows = min(len(groups), 3), math.ceil(len(groups) / 3)
    figure = Figure(figsize=(2.5 + 3.4 * n_columns, 0.4 + n_rows * (0.9 + 0.25 * len(names))), layout="constrained")
    grid = figure.subplots(n_rows, n_columns, squeeze=False, sharey=True).ravel()
    for axes, (claim, rows) in zip(grid, groups, strict=False):
        rows = rows[rows.setting.isin(names)]
        styled(axes).errorbar(rows["mean"], rows.setting.map(names.index), xerr=_errors(rows), fmt="o", capsize=3)
        axes.set_title(str(claim), size="medium")
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set_ylim(len(names) - 0.5, -0.5)
    for axes in grid[len(groups) :]:
        axes.set_visible(False)
    figure.supxlabel("means with 95% intervals over seeds, or a lone seed's own interval", size="medium")
    return figure


def probabilities(x: Tensor, labels: Tensor, grid: Tensor, curves: Mapping[str, Tensor]) -> Figure:
    """Points (row,) with labels 0 and 1, under each fit's probability of label 1 along a grid (grid,)."""
    figure, (axes,) = panels(width=7.5, height=3.0)
    for name, curve in curves.items():
        axes.plot(grid, curve, label=name)
    axes.plot(x, labels, "o", color="black", label="examples")
    axes.set(xlabel="x", ylabel="probability of label 1")
    _legend(figure, [axes])
    return figure


def clusters(points: Tensor, names: Sequence[str]) -> Figure:
    """Points (class, example, 2), with a colour for each class."""
    figure, (axes,) = panels(width=6.5, height=4.0)
    for name, members in zip(names, points, strict=True):
        axes.scatter(members[:, 0], members[:, 1], s=14, label=name.replace("$", r"\$"))
    axes.set(xlabel="first principal component", ylabel="second")
    _legend(figure, [axes])
    tables = (pd.DataFrame(members.numpy(), columns=["first", "second"]) for members in points)
    return with_data(figure, pd.concat(table.assign(name=name) for name, table in zip(names, tables, strict=True)))


def _estimates(table: pd.DataFrame, *keys: str | None) -> pd.DataFrame:
    return table[[*dict.fromkeys(filter(None, keys)), "mean", "low", "high"]]


def _errors(table: pd.DataFrame) -> list[pd.Series]:
    return [(table["mean"] - table["low"]).clip(lower=0), (table["high"] - table["mean"]).clip(lower=0)]


def _legend(figure: Figure, row: list[Axes]) -> None:
    entries = {label: handle for axes in row for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(list(entries.values()), list(entries), loc="outside right upper", frameon=False)
