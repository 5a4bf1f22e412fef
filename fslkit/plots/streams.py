"""Pictures of streams, beliefs and bouncing balls."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.plots import charts
from fslkit.plots.style import COLOURS, panels, styled, with_data

_MOST_PATHS_IN_A_ROW = 5
_WILD_RANGES = 10  # a value is left off a plot if it lies this many times the range of the middle 90% outside it


def labelled_stream(values: Tensor, labels: Tensor, run_length: Tensor, ylabel: str) -> Figure:
    """One number for each point of a stream (t,), coloured by its label, with a line at each switch."""
    figure, (axes,) = panels(width=10, height=2.8)
    for label, marker in enumerate("os"):
        steps = (labels == label).nonzero()[:, 0]
        axes.scatter(steps, values[steps], s=18, marker=marker, label=f"label {label}")
    switches = (run_length == 0).nonzero()[1:, 0] - 0.5
    axes.vlines(switches, 0, 1, transform=axes.get_xaxis_transform(), color="0.6", linewidth=1, label="hidden switch")
    axes.set(xlabel="step", ylabel=ylabel)
    axes.grid(False)
    figure.legend(loc="outside right upper", frameon=False)
    return with_data(figure, pd.DataFrame({"value": values, "label": labels, "run_length": run_length}))


def tasks(x: Tensor, y: Tensor, run_length: Tensor) -> Figure:
    """A stream of numbers (t,) against the step and against its inputs, with a colour for each task."""
    figure, row = panels(2, share_y=True)
    colours = [COLOURS[task % len(COLOURS)] for task in (run_length == 0).cumsum(0) - 1]
    for axes, (name, across) in zip(row, {"step": list(range(len(y))), "x": x.tolist()}.items(), strict=True):
        axes.scatter(across, y, s=18, c=colours)
        axes.set_xlabel(name)
    row[0].set_ylabel("y")
    return with_data(figure, pd.DataFrame({"x": x, "y": y, "run_length": run_length}))


def belief(probabilities: Tensor, run_length: Tensor, longest: int = 25) -> Figure:
    """The belief (t, run_length) as shading, under the true run lengths (t,)."""
    return beliefs({"": probabilities}, run_length, longest)


def beliefs(probabilities: Mapping[str, Tensor], run_length: Tensor, longest: int = 25) -> Figure:
    """`belief`, with a panel for each named model."""
    figure = Figure(figsize=(10, 0.9 + 2.1 * len(probabilities)), layout="constrained")
    column = figure.subplots(len(probabilities), sharex=True, squeeze=False)[:, 0]
    for axes, (name, shares) in zip(column, probabilities.items(), strict=True):
        shading = axes.imshow(
            shares[:, : longest + 1].T.numpy(), origin="lower", aspect="auto", cmap="Blues", vmin=0, vmax=1
        )
        (dots,) = axes.plot(run_length, ".", color=COLOURS[1], markersize=4)
        axes.set(title=name, ylabel="run length", ylim=(-0.5, min(longest + 1, len(run_length)) - 0.5))
    column[-1].set_xlabel("step")
    figure.legend([dots], ["true run length (0 at a switch)"], loc="outside upper left", frameon=False)
    figure.colorbar(shading, ax=column, label="belief", pad=0.01)
    tables = (
        pd.DataFrame(shares[:, : longest + 1].numpy())
        .add_prefix("belief_")
        .assign(model=name, run_length=run_length.numpy())
        for name, shares in probabilities.items()
    )
    return with_data(figure, pd.concat(tables).reset_index(names="step"))


def answers(x: Tensor, labels: Tensor, run_length: Tensor, guesses: Tensor, probabilities: Tensor) -> Figure:
    """A stream, over each guess (t,) and the belief (t, run_length) behind it. Inputs are shown if they are images."""
    n_steps = len(labels)
    figure = Figure(figsize=(11.2, 4.8), layout="constrained")
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=[1, 1.3, 8])
    if x.ndim == 4:
        pixels = x.expand(-1, 3, -1, -1).permute(2, 0, 3, 1).flatten(1, 2).clamp(0, 1)
        top.imshow(pixels.numpy(), extent=(-0.5, n_steps - 0.5, 0, 1))
    for t, (label, guess) in enumerate(zip(labels.tolist(), guesses.tolist(), strict=True)):
        middle.text(t, 1, str(label), ha="center", va="center")
        if guess == label:
            middle.text(t, 0, f"{guess}✓", ha="center", va="center", color=COLOURS[2])
        else:
            middle.text(t, 0, f"{guess}✗", ha="center", va="center", color=COLOURS[1], weight="bold")
    top.set_axis_off()
    middle.set(yticks=[0, 1], yticklabels=["answer", "label"], ylim=(-0.5, 1.5), frame_on=False)
    middle.tick_params(length=0)

    shading = bottom.imshow(probabilities.T.numpy(), origin="lower", aspect="auto", cmap="Blues", vmin=0, vmax=1)
    bottom.plot(run_length, ".", color=COLOURS[1])
    bottom.set(xlabel="step", ylabel="run length (dots: the truth)", frame_on=False)
    bottom.locator_params(integer=True)
    figure.colorbar(shading, ax=bottom, label="belief", pad=0.01)
    return figure


def against_hazard(results: pd.DataFrame) -> Figure:
    """Accuracies by `name` and `owner`: a line through those named like "hazard_0.1", between flat rivals."""
    moca = results[results.name.str.startswith("hazard_")]
    moca = moca.assign(hazard=moca.name.str.removeprefix("hazard_").astype(float), name="MOCA")
    lines = [moca]
    for owner, rows in moca.groupby("owner"):
        rivals = results[(results.owner == owner) & results.name.isin(["oracle", "uniform", "everything"])]
        flat = rivals.assign(low=rivals["mean"], high=rivals["mean"])
        lines += [flat.assign(hazard=end) for end in (rows.hazard.min(), rows.hazard.max())]
    table = pd.concat(lines).sort_values(["owner", "hazard"], ascending=[False, True])
    return charts.estimates_against(table, "hazard", "name", "test accuracy, %", "owner", log_x=True, same_scale=True)


def bands(grid: Tensor, named: Mapping[str, Tensor], truth: Tensor, x: Tensor, y: Tensor, run_length: int) -> Figure:
    """Each model's mean and deviation (grid, 2) beside the true curve (grid,), before the last of the points (t,)."""
    figure, row = panels(len(named), width=5.0 if len(named) > 1 else 6.5, height=3.6, share_y=True)
    for axes, (name, band) in zip(row, named.items(), strict=True):
        draw_band(axes, grid, band, truth, x, y, run_length)
        axes.set_title(name)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def draw_band(axes: Axes, grid: Tensor, band: Tensor, truth: Tensor, x: Tensor, y: Tensor, run_length: int) -> None:
    """One panel of `bands`."""
    mean, deviation = band.T
    seen = slice(len(x) - 1 - run_length, len(x) - 1)
    axes.fill_between(grid, mean - 2 * deviation, mean + 2 * deviation, color=COLOURS[0], alpha=0.25, linewidth=0)
    axes.plot(grid, mean, color=COLOURS[0], label="prediction")
    axes.plot(grid, truth, "--", color="black", linewidth=1, label="true curve")
    axes.plot(x[seen], y[seen], "o", color="black", markersize=4, label="seen in this task")
    axes.plot(x[-1], y[-1], "*", color=COLOURS[1], markersize=12, label="next point")
    axes.set(xlim=(-5, 5), ylim=(-8, 8), xlabel="x", ylabel="y")


def predictions(
    result: pd.DataFrame, truth: pd.Series, name: str, switches: list[int], times: pd.Series | None = None
) -> Figure:
    """A table's target beside its predictions, above the chance of a switch, against the `times` or else the rows."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    top, bottom = map(styled, figure.subplots(2, sharex=True, height_ratios=[3, 1]))
    times = result.index.to_series(name="row") if times is None else times
    across = times.to_numpy()
    if "low" in result:
        top.plot(across, truth, ".", color="0.35", markersize=3, label="target")
        top.plot(across, result.prediction, linewidth=1, label="prediction")
        top.fill_between(across, result.low, result.high, alpha=0.25, linewidth=0, label="95% interval")
        _leave_out_wild_values(top, across, truth)
    else:
        codes, labels = truth.factorize(sort=True)
        for label, chosen in {"predicted": truth == result.prediction, "missed": truth != result.prediction}.items():
            rows = truth.index[chosen & truth.notna()]
            top.plot(across[rows], codes[rows], "|", markersize=10 if label == "predicted" else 20, label=label)
        top.set_yticks(range(len(labels)), [label[:30] for label in labels], parse_math=False)
        top.set_ylim(-0.5, len(labels) - 0.5)
    if switches:
        full_height = top.get_xaxis_transform()
        lines = top.vlines(across[switches], 0, 1, colors="black", linestyles="--", linewidth=1, transform=full_height)
        lines.set_label("switch, in hindsight")
    top.set_ylabel(name[:60], parse_math=False)
    bottom.plot(across, result.switch_probability, color=COLOURS[2], linewidth=1)
    bottom.set(ylabel="switch\nprobability", ylim=(-0.05, 1.05))
    bottom.set_xlabel(str(times.name)[:60], parse_math=False)
    if across.dtype.kind == "M":
        bottom.xaxis.set_major_formatter(ConciseDateFormatter(bottom.xaxis.get_major_locator()))
        if across[0] < across[-1]:
            bottom.set_xlim(across[0], across[-1])  # a margin could pass the calendar's end
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _leave_out_wild_values(axes: Axes, across: np.ndarray, values: pd.Series) -> None:
    """Fit the axis to the values, not to the intervals. One so far off that it would flatten the rest gets a mark."""
    low, high = values.quantile(0.05, "higher"), values.quantile(0.95, "lower")
    reach = _WILD_RANGES * (high - low) if high > low else np.inf
    shown = values[values.between(low - reach, high + reach)]
    margin = 0.08 * (np.ptp(shown) or abs(shown.max()) or 1)
    axes.set_ylim(shown.min() - margin, shown.max() + margin)
    for off, height, marker in [(values > shown.max(), 0.98, "^"), (values < shown.min(), 0.02, "v")]:
        if off.any():
            heights, edge = np.full(off.sum(), height), axes.get_xaxis_transform()
            axes.plot(across[off], heights, marker, color=COLOURS[1], label="target, off the scale", transform=edge)


def paths(positions: Mapping[str, Tensor], n_given: int) -> Figure:
    """A panel for each path of two balls (frame, 4), with the first `n_given` frames drawn heavily."""
    n_rows = math.ceil(len(positions) / _MOST_PATHS_IN_A_ROW)
    n_columns = math.ceil(len(positions) / n_rows)
    figure = Figure(figsize=(2.6 * n_columns, 2.7 * n_rows), layout="constrained")
    for index, (title, path) in enumerate(positions.items(), 1):
        axes = figure.add_subplot(n_rows, n_columns, index)
        for ball, colour in zip(path.unflatten(1, (2, 2)).unbind(1), COLOURS, strict=False):
            axes.plot(*ball.T, ".-", color=colour, linewidth=0.8, markersize=2.5)
            axes.plot(*ball[:n_given].T, color=colour, linewidth=4)
        axes.plot([0, 1, 1, 0, 0], [0, 0, 1, 1, 0], color="black", linewidth=1)
        axes.set(title=title, xlim=(-0.15, 1.15), ylim=(1.15, -0.15), aspect="equal")
        axes.set_axis_off()
    columns = ["x_0", "y_0", "x_1", "y_1"]
    tables = (pd.DataFrame(path.numpy(), columns=columns).assign(path=title) for title, path in positions.items())
    return with_data(figure, pd.concat(tables).reset_index(names="frame"))
