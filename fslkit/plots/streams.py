"""Pictures of streams, beliefs and bouncing balls."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.plots._style import COLOURS, panels, styled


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
    return figure


def tasks(x: Tensor, y: Tensor, run_length: Tensor) -> Figure:
    """A stream of numbers (t,) against the step and against its inputs, with a colour for each task."""
    figure, row = panels(2, share_y=True)
    colours = [COLOURS[task % len(COLOURS)] for task in (run_length == 0).cumsum(0) - 1]
    for axes, (name, across) in zip(row, {"step": list(range(len(y))), "x": x.tolist()}.items(), strict=True):
        axes.scatter(across, y, s=18, c=colours)
        axes.set_xlabel(name)
    row[0].set_ylabel("y")
    return figure


def belief(probabilities: Tensor, run_length: Tensor, longest: int = 25) -> Figure:
    """The belief (t, run_length) as shading, under the true run lengths (t,)."""
    figure, (axes,) = panels(width=10, height=3.2)
    shading = axes.imshow(
        probabilities[:, : longest + 1].T, origin="lower", aspect="auto", cmap="Blues", vmin=0, vmax=1
    )
    axes.plot(run_length, ".", color=COLOURS[1], markersize=4, label="true run length (0 at a switch)")
    axes.set(xlabel="step", ylabel="run length")
    axes.grid(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    figure.colorbar(shading, label="belief", pad=0.01)
    return figure


def predictions(result: pd.DataFrame, truth: pd.Series, name: str, switches: list[int]) -> Figure:
    """A table's target beside its predictions, above the chance of a switch at each row."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    top, bottom = map(styled, figure.subplots(2, sharex=True, height_ratios=[3, 1]))
    if "low" in result:
        top.plot(truth, ".", color="0.35", markersize=3, label="target")
        top.plot(result.prediction, linewidth=1, label="prediction")
        top.set_ylim(top.get_ylim())  # the first intervals can be far wider than the data
        top.fill_between(result.index, result.low, result.high, alpha=0.25, linewidth=0, label="95% interval")
    else:
        codes, labels = truth.factorize(sort=True)
        for label, chosen in {"predicted": truth == result.prediction, "missed": truth != result.prediction}.items():
            rows = truth.index[chosen & truth.notna()]
            top.plot(rows, codes[rows], "|", markersize=10 if label == "predicted" else 20, label=label)
        top.set_yticks(range(len(labels)), [label[:30] for label in labels], parse_math=False)
        top.set_ylim(-0.5, len(labels) - 0.5)
    full_height = top.get_xaxis_transform()
    top.vlines(switches, 0, 1, "black", "--", label="switch, in hindsight", linewidth=1, transform=full_height)
    top.set_ylabel(name[:60], parse_math=False)
    bottom.plot(result.switch_probability, color=COLOURS[2], linewidth=1)
    bottom.set(xlabel="row", ylabel="switch\nprobability", ylim=(-0.05, 1.05))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def paths(positions: Mapping[str, Tensor], n_given: int) -> Figure:
    """A panel for each path of two balls (frame, 4), with the first `n_given` frames drawn heavily."""
    figure, row = panels(len(positions), width=3.3, height=3.4, share_y=True)
    for axes, (title, path) in zip(row, positions.items(), strict=True):
        for ball, colour in zip(path.unflatten(1, (2, 2)).unbind(1), COLOURS, strict=False):
            axes.plot(*ball.T, ".-", color=colour, linewidth=0.8, markersize=2.5)
            axes.plot(*ball[:n_given].T, color=colour, linewidth=4)
        axes.plot([0, 1, 1, 0, 0], [0, 0, 1, 1, 0], color="black", linewidth=1)
        axes.set(title=title, xlim=(-0.15, 1.15), ylim=(1.15, -0.15), aspect="equal")
        axes.set_axis_off()
    return figure
