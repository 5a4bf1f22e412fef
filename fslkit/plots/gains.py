"""The figures of Firth's experiments: features, and gains in accuracy."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.plots.style import COLOURS, panels, with_data

FULL_RUN, PAPER = "full run", "paper"  # values of the column `whose`; any other is this run's
_STYLES: dict[str, dict] = {
    FULL_RUN: dict(marker="o", markersize=4),
    PAPER: dict(marker="s", markersize=5, markerfacecolor="white", linestyle=":"),
}
_THIS_RUN = [dict(marker=marker, markersize=9, markeredgecolor="black", linestyle="--") for marker in "*X"]
_DODGE = 0.012  # of the axis, between the lines, so that equal gains can all be seen
_SEED_DODGE = 1.07  # a factor on the epochs, for the same purpose
_N_EXAMPLES = 50  # of each class, in a picture of features


def against_shots(table: pd.DataFrame, fits: Sequence[str]) -> Figure:
    """A panel for each `panel`, and a line for each `fit` and `whose`. A fit's place in `fits` fixes its colour."""
    by_panel = table.groupby("panel", sort=False)
    styles = _STYLES | dict(zip(table.whose[~table.whose.isin(_STYLES)].unique(), _THIS_RUN * 2, strict=False))
    figure, row = panels(len(by_panel), width=max(9 / len(by_panel), 3), height=4.0, share_y=True)
    for axes, (title, rows) in zip(row, by_panel, strict=True):
        axes.axhline(0, color="0.4", linewidth=1)
        lines = rows.groupby(["fit", "whose"], sort=False)
        dodge = _DODGE * max(rows.n_shot.max() - rows.n_shot.min(), 1)
        for place, ((fit, whose), points) in enumerate(lines):
            shots = points.n_shot + dodge * (place - (len(lines) - 1) / 2)
            errors = (points.high - points["mean"]).clip(lower=0)
            colour = COLOURS[fits.index(fit)]
            axes.errorbar(shots, points["mean"], errors, label=f"{fit} ({whose})", color=colour, **styles[whose])
        axes.set(title=title, xlabel="shots", xticks=rows.n_shot.unique())
        axes.set_xlim(rows.n_shot.min() - 1, rows.n_shot.max() + 1)
    row[0].set_ylabel("gain over no penalty, points")
    entries = {label: handle for axes in row for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=2, frameon=False)
    return with_data(figure, table[["panel", "fit", "whose", "n_shot", "mean", "low", "high"]])


def against_training(table: pd.DataFrame, published_gain: float, published_accuracy: float) -> Figure:
    """Firth's gain and the plain head's accuracy (`before`), against the `epoch` that a backbone has reached.

    Each training has its `n_epochs` and `seed`. A line joins the points of one that was measured along the way.
    """
    figure, (gain, accuracy) = panels(2, width=4.5, height=3.8)
    for (n_epochs, seed), points in table.groupby(["n_epochs", "seed"]):
        is_long = n_epochs == table.n_epochs.max()
        label = f"a training of {n_epochs} epochs"
        style: dict = dict(marker="o", markersize=5, color=COLOURS[0 if is_long else 1], label=label)
        epochs = points.epoch * _SEED_DODGE ** (seed - 1)
        gain.errorbar(epochs, points["mean"], points.high - points["mean"], capsize=3, **style)
        accuracy.plot(epochs, points.before, **style)

    gain.axhline(0, color="0.4", linewidth=1)
    gain.set_ylabel("Firth's gain, points")
    accuracy.set_ylabel("accuracy with no penalty, %")
    for axes, level in [(gain, published_gain), (accuracy, published_accuracy)]:
        axes.axhline(level, linestyle=":", color="black", label="the paper")
        axes.set(xscale="log", xlabel="epochs that the backbone has trained")
        axes.set_xticks(table.epoch.unique(), table.epoch.unique())
        axes.minorticks_off()
    handles, labels = accuracy.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    figure.legend(list(entries.values()), list(entries), loc="outside lower center", ncols=3, frameon=False)
    return with_data(figure, table)


def clusters(features: Mapping[str, Tensor], names: Sequence[str]) -> Figure:
    """A panel for each titled set of features (class, example, feature), on its first two principal components."""
    figure, row = panels(len(features), width=max(9 / len(features), 4.5), height=3.0)
    tables = []
    for axes, (title, examples) in zip(row, features.items(), strict=True):
        for name, points in zip(names, _two_components(examples[:, :_N_EXAMPLES]), strict=True):
            axes.scatter(points[:, 0], points[:, 1], s=12, label=name.replace("$", r"\$"))
            tables.append(pd.DataFrame(points.numpy(), columns=["first", "second"]).assign(panel=title, name=name))
        axes.set(title=title, xlabel="first principal component", ylabel="second")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return with_data(figure, pd.concat(tables))


def _two_components(examples: Tensor) -> Tensor:
    """From (class, example, feature) to (class, example, 2)."""
    centred = examples - examples.mean((0, 1))
    directions = torch.linalg.svd(centred.flatten(0, 1), full_matrices=False).Vh
    return centred @ directions[[0, min(1, len(directions) - 1)]].T
