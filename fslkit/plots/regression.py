"""Pictures of regression episodes: a true curve, the few points that are given, and the curves fitted to them."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.plots import charts
from fslkit.plots.style import COLOURS, panels, with_data

Episode = Sequence[Tensor]  # the support's x and y (point, 1), then the whole curve's x and y (grid, 1)

_LEAST_HEIGHT = 6.0  # of the axes, above zero and below
_MOST_IN_A_ROW = 2


def tasks(episodes: Sequence[Episode]) -> Figure:
    """A panel for each episode."""
    figure, row = panels(len(episodes), width=2.9, height=2.9, share_y=True)
    for axes, episode in zip(row, episodes, strict=True):
        _draw_task(axes, episode)
    _label(figure, row)
    return figure


def fits(episode: Episode, curves: Mapping[str, tuple[Tensor, Tensor]], n_steps: int) -> Figure:
    """A panel for each named model, with its curves (grid, 1) before any inner step and after this many."""
    n_columns = min(len(curves), _MOST_IN_A_ROW)
    n_rows = -(-len(curves) // n_columns)
    figure = Figure(figsize=(4.0 * n_columns, 0.64 + 2.56 * n_rows), layout="constrained")
    grid = figure.subplots(n_rows, n_columns, squeeze=False, sharex=True, sharey=True).ravel()
    x, truth = (values[:, 0].cpu() for values in episode[2:])
    table = {"x": x, "truth": truth}
    for axes, (name, (before, after)) in zip(grid, curves.items(), strict=False):
        before, after = before[:, 0].cpu(), after[:, 0].cpu()
        _draw_task(axes, episode)
        axes.plot(x, before, ":", color=COLOURS[0], label="before any step")
        axes.plot(x, after, color=COLOURS[0], linewidth=2.2, label=f"after step {n_steps}")
        axes.set_title(f"{name}: error {(after - truth).square().mean():.3g}", size="medium")
        table[name] = after
    for axes in grid[len(curves) :]:
        axes.set_visible(False)
    _label(figure, list(grid))
    return with_data(figure, pd.DataFrame(table))


def errors(results: pd.DataFrame, quoted: Mapping[str, Mapping[int, float]], highest: float) -> Figure:
    """Each `model`'s estimates against `inner_steps`, and `quoted` errors by name and step. None is above `highest`."""
    points = [(name, step, *[error] * 3) for name, by_step in quoted.items() for step, error in by_step.items()]
    shown = results[results.high < highest]
    columns = ["model", "inner_steps", "mean", "low", "high"]
    table = pd.DataFrame([*shown[columns].itertuples(index=False), *points], columns=columns)
    return charts.estimates_against(table, "inner_steps", "model", "squared error")


def _draw_task(axes: Axes, episode: Episode) -> None:
    support_x, support_y, x, truth = (values[:, 0].cpu() for values in episode)
    axes.plot(x, truth, color="0.7", linewidth=3, label="true curve")
    axes.plot(support_x, support_y, "o", color=COLOURS[1], label="support points", zorder=3)
    height = max(_LEAST_HEIGHT, 1.2 * truth.abs().max().item())
    axes.set(xlabel="x", ylabel="y", ylim=(-height, height))
    axes.spines[["top", "right"]].set_visible(False)


def _label(figure: Figure, every_axes: Sequence[Axes]) -> None:
    for axes in every_axes:
        axes.label_outer()
    figure.legend(*every_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
