"""Grids of images. Grey images are floats from 0 to 1, and colour images are bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from torch import Tensor

from fslkit.plots.style import COLOURS

_WHITE_EDGE = withStroke(linewidth=4, foreground="white")  # shows black on any colour


def episode(support: Tensor, query: Tensor, n_way: int) -> Figure:
    """One episode with a row for each class. Both sets are (n_way * count, channel, h, w), in class order."""
    sets = {"support": support, "query": query}
    grids = {name: images.unflatten(0, (n_way, -1))[:10, :15] for name, images in sets.items()}
    widths = [grid.shape[1] for grid in grids.values()]
    figure = Figure(figsize=(0.8 + 0.45 * sum(widths), 0.5 + 0.45 * min(n_way, 10)), layout="constrained")
    for axes, (name, grid) in zip(figure.subplots(1, 2, width_ratios=widths), grids.items(), strict=True):
        _draw(axes, grid)
        axes.set_title(name)
    return figure


def answers(support: Tensor, query: Tensor, n_way: int, right: Mapping[str, Tensor]) -> Figure:
    """One episode as `episode` takes it, with a copy of its queries for each model. Wrong answers are framed.

    `right` holds, under each model's name, whether it labelled each query rightly: (n_way * n_query,).
    """
    n_rows, n_columns = min(n_way, 8), 8
    examples = support.unflatten(0, (n_way, -1))[:n_rows, :2]
    queries = query.unflatten(0, (n_way, -1))[:n_rows, :n_columns]
    widths = [examples.shape[1], *[queries.shape[1]] * len(right)]
    figure = Figure(
        figsize=(max(1.0 + 0.48 * sum(widths), 2.2 * len(widths)), 0.7 + 0.48 * n_rows), layout="compressed"
    )
    first, *others = figure.subplots(1, len(widths), width_ratios=widths)
    _draw(first, examples)
    first.set_title("support", size="medium")
    for axes, (name, hits) in zip(others, right.items(), strict=True):
        _draw(axes, queries)
        axes.set_title(f"{name}:\n{hits.float().mean():.0%} of all queries right", size="medium")
        for row, column in (~hits.view(n_way, -1)[:n_rows, :n_columns]).nonzero().tolist():
            _frame(axes, row, column, color=COLOURS[1])
    return figure


def sheet(grid: Tensor, row_names: Sequence[str]) -> Figure:
    """Images (row, column, channel, h, w), with a name beside each row."""
    figure = Figure(figsize=(1.8 + 0.6 * grid.shape[1], 0.2 + 0.6 * len(grid)), layout="constrained")
    axes = figure.subplots()
    _draw(axes, grid)
    axes.set_yticks([row + 0.5 for row in range(len(grid))], row_names, parse_math=False)
    axes.tick_params(length=0)
    return figure


def stream(images: Tensor, labels: Tensor, run_length: Tensor, n_columns: int = 16) -> Figure:
    """Images (t, channel, h, w) in reading order, with their labels (t,), and a frame where a task opens."""
    figure = Figure(figsize=(0.6 * n_columns, 0.6 * len(images) / n_columns), layout="constrained")
    axes = figure.subplots()
    _draw(axes, images.unflatten(0, (-1, n_columns)))
    for t, label in enumerate(labels.tolist()):
        row, column = divmod(t, n_columns)
        axes.text(column + 0.1, row + 0.1, str(label), va="top", weight="bold", path_effects=[_WHITE_EDGE])
        if run_length[t] == 0:
            _frame(axes, row, column, color="black", path_effects=[_WHITE_EDGE])
    return figure


def _frame(axes: Axes, row: int, column: int, **style: Any) -> None:
    axes.add_patch(Rectangle((column + 0.05, row + 0.05), 0.9, 0.9, fill=False, linewidth=2.5, **style))


def _draw(axes: Axes, grid: Tensor) -> None:
    n_rows, n_columns = grid.shape[:2]
    values = grid.cpu() if grid.is_floating_point() else grid.cpu() / 255
    framed = F.pad(values.clamp(0, 1), (1, 1, 1, 1), value=0.75).expand(-1, -1, 3, -1, -1)
    pixels = framed.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy()
    axes.imshow(pixels, extent=(0, n_columns, n_rows, 0))
    axes.set(xticks=[], yticks=[], frame_on=False)
