"""Which rows of `firth_features`' tables go into which figure, and under which names."""

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fslkit.datasets import _mini_features
from fslkit.datasets.images import Classes
from fslkit.plots import _gains, charts
from fslkit.protocols._firth_claims import HEAD_NAMES
from fslkit.protocols._firth_experiments import SGD_HEADS
from fslkit.protocols._firth_mini import published_for

_FIT_NAMES = {
    "lam": "Firth",
    "l2": "L2",
    "step": "a tuned step",
    "both": "Firth and a tuned step",
    "confidence": "confidence",
    "frequency": "frequency",
}
_GAIN, _LEVEL = "gain, points", {"no penalty": 0}
_N_CLASSES, _N_EXAMPLES = 5, 50  # in a picture of features
_SHOWN_CLASSES = {
    "n01930112": "nematode",
    "n02110341": "Dalmatian",
    "n02129165": "lion",
    "n04146614": "school bus",
    "n04418357": "theatre curtain",
}
_EXTRACTION_TITLES = {"proper": "evaluation mode", "authors": "training mode, on batches of one class"}
_LARGEST_LAM = 10  # beyond it the losses dwarf the gains


def clusters(classes: Classes) -> Figure:
    """A few classes, on their first two principal components."""
    return charts.clusters(_components(classes.examples[:_N_CLASSES]), classes.names[:_N_CLASSES])


def extractions() -> Figure:
    """The same test images of mini-ImageNet, under each way to extract their features."""
    points = {}
    for kind, title in _EXTRACTION_TITLES.items():
        test = _mini_features.load(kind).test
        points[title] = _components(test.examples[[test.names.index(name) for name in _SHOWN_CLASSES]])
    return _gains.clusters_side_by_side(points, list(_SHOWN_CLASSES.values()))


def _components(examples: Tensor) -> Tensor:
    """The first of the examples (class, example, feature), as (class, example, 2)."""
    rows = examples[:, :_N_EXAMPLES] - examples[:, :_N_EXAMPLES].mean((0, 1))
    directions = torch.linalg.svd(rows.flatten(0, 1), full_matrices=False).Vh[[0, min(1, rows.shape[2] - 1)]]
    return rows @ directions.T


def gains(table: pd.DataFrame) -> dict[str, tuple[Figure, str]]:
    """By its name, each figure that has any rows, and the heads in it. The column `whose` ends each line's name."""
    table = _named(table)
    table["by_penalty"] = table.penalty + table.whose
    table["by_shots"] = table.shots.astype(str) + "-shot" + table.whose
    plots = {
        "gain_against_shots": (table["head"].isin(["linear", "mlp"]) & table.balanced, "shots", "by_penalty", "title"),
        "gain_when_imbalanced": (~table.balanced, "shots", "by_penalty", "title"),
        "gain_against_ways": (table["head"] == "cosine", "ways", "by_shots", "penalty"),
        "gain_with_calibration": (table["head"].str.startswith("dc"), "ways", "by_shots", "head"),
    }
    figures = {}
    for name, (is_shown, x, line, panel) in plots.items():
        if len(rows := table[is_shown]):
            figure = charts.estimates_against(rows, x, line, _GAIN, panel, _LEVEL)
            figures[name] = figure, ", ".join(rows["head"].unique())
    return figures


def mini_gains(kind: str, table: pd.DataFrame, yours: pd.DataFrame) -> Figure:
    """Gains against shots on mini-ImageNet, beside the paper's. If `table` is stored, `yours` adds this run's."""
    lines = [_named(table).assign(whose=_gains.OURS), _papers(kind, table, "lam")]
    if kind != "unit":
        lines.append(_papers(kind, table, "l2"))
    lines.append(_named(yours[yours.penalty == "lam"]).assign(whose=_gains.RERUN))
    rows = pd.concat([each for each in lines if len(each)], ignore_index=True)
    return _gains.against_shots(rows.assign(fit=rows.penalty), list(_FIT_NAMES.values()))


def search(table: pd.DataFrame) -> Figure | None:
    """Firth's gain against λ, at each head's largest number of ways."""
    widest = table.n_way == table.groupby("head").n_way.transform("max")
    table = table[widest & table.balanced & table["head"].isin(SGD_HEADS) & (table.penalty == "lam")]
    table = table[table.coefficient <= _LARGEST_LAM]
    table = table.assign(λ=table.coefficient, line=table.n_shot.astype(str) + "-shot")
    return charts.estimates_against(table, "λ", "line", _GAIN, "head", _LEVEL, log_x=True) if len(table) else None


def _named(table: pd.DataFrame) -> pd.DataFrame:
    """The gains over the plain head, in a reader's words."""
    table = table[table.against == "none"]
    title = table["head"].replace(HEAD_NAMES) + ", " + table.n_way.astype(str) + " ways"
    return table.assign(penalty=table.penalty.replace(_FIT_NAMES), shots=table.n_shot, ways=table.n_way, title=title)


def _papers(kind: str, table: pd.DataFrame, penalty: str) -> pd.DataFrame:
    """The published gains for those rows of the table that have one."""
    rows, whose = [], _gains.PAPER_ON_TIERED if kind == "unit" else _gains.PAPER
    for row in _named(table[table.penalty == penalty]).to_dict("records"):
        if result := published_for(kind, row["head"], row["n_way"], row["n_shot"], is_l2=penalty == "l2"):
            interval = dict(mean=result.gain, low=result.gain - result.half_width, high=result.gain + result.half_width)
            rows.append({**row, **interval, "whose": whose})
    return pd.DataFrame(rows)
