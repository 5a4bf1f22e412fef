"""The results of Firth's experiments, as sentences and as tables to draw."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from torch import Tensor

from fslkit.firth.experiments import Experiment

Row = Mapping[str, Any]

HEAD_NAMES = {
    "linear": "linear head",
    "mlp": "3-layer head",
    "cosine": "cosine head",
    "dc": "calibrated head",
    "dc_plain": "square-root head",
}
FEATURE_NAMES = {
    "authors": "training-mode features",
    "proper": "evaluation-mode features",
    "unit": "unit-length features",
}
FIT_NAMES = {
    "lam": "Firth's penalty",
    "l2": "L2",
    "step": "a tuned learning rate",
    "both": "Firth's penalty with a tuned learning rate",
    "confidence": "the confidence penalty",
    "frequency": "frequency smoothing",
    "forced": "the best λ above 0",
}
_NEAR_CHANCE = 2  # an accuracy below this many times that of a guess


def described(experiment: Experiment) -> str:
    """Such as "evaluation-mode features, linear head, 16-way 5-shot"."""
    parts = [HEAD_NAMES[experiment.head], f"{experiment.n_way}-way {experiment.n_shot}-shot"]
    parts = [FEATURE_NAMES.get(experiment.kind, ""), *parts, "" if experiment.balanced else "imbalanced"]
    return ", ".join(filter(None, parts))


def title(experiment: Experiment, penalty: str, chose_zero: bool) -> str:
    """That of the claim about one kind of fit. `chose_zero` says whether λ = 0 beat every other λ."""
    if penalty == "lam" and chose_zero:
        return f"Firth's penalty did not help, so λ = 0: {described(experiment)}"
    return f"Gain from {FIT_NAMES[penalty]}: {described(experiment)}"


def finding(experiment: Experiment, rows: Mapping[str, Row]) -> tuple[str, dict[str, str]]:
    """One sentence on an experiment, and a chart label for each claim whose figure is in it.

    `rows` are those of claims.csv: the plain head's "accuracy", and each fit's gain, with "forced" if λ = 0 was chosen.
    """
    firth, rivals = rows["lam"], [name for name in rows if name not in ("accuracy", "lam", "both", "forced")]
    if "forced" in rows:
        text, named = f"Firth's penalty did not help, as even the best λ above 0 {_gains(rows['forced'])}", ["forced"]
    else:
        text, named = f"Firth's penalty {_gains(firth)}{_beside_published(firth)}", ["lam"]

    if helpful := [name for name in rivals if rows[name]["low"] > 0]:
        best = max(helpful, key=lambda name: rows[name]["measured"])
        text += f", while {FIT_NAMES[best]} {_gains(rows[best])}"
        named.append(best)
    elif rivals and "forced" in rows:
        text += f", and no clear gain came from {' or '.join(FIT_NAMES[name] for name in rivals)} either"

    accuracy = rows["accuracy"]
    if experiment.kind == "authors" and accuracy["measured"] < _NEAR_CHANCE * 100 / experiment.n_way:
        score = f"{accuracy['measured']:.1f}%{_beside_published(accuracy, '{:.1f}%')}"
        chance = f"chance (1 in {experiment.n_way})"
        text = f"The authors' protocol scores near {chance}, at {score}, and there {text} ({described(experiment)})."
        named.insert(0, "accuracy")
    else:
        text = f"{described(experiment).capitalize()}: {text}."

    where = FEATURE_NAMES.get(experiment.kind, HEAD_NAMES[experiment.head]).capitalize()
    labels = FIT_NAMES | {"accuracy": "accuracy with no penalty"}
    return text, {rows[name]["claim"]: f"{where}: {labels[name]}" for name in named}


def _gains(row: Row) -> str:
    """Such as "gains 0.40 ± 0.10 points"."""
    size = f"{abs(row['measured']):.2f} ± {row['high'] - row['measured']:.2f} points"
    return f"{'loses' if row['measured'] < 0 else 'gains'} {size}"


def _beside_published(row: Row, form: str = "{:.2f}") -> str:
    return "" if row["verdict"] == "not comparable" else f" against the paper's {form.format(row['published'])}"


def comparisons(
    chosen: pd.DataFrame, plain: Tensor, gains: Sequence[Tensor]
) -> Iterator[tuple[Row, str, Tensor, Tensor]]:
    """Each chosen fit against the plain head, and then Firth's against a tuned learning rate.

    It yields the fit's row, what it is set against, and that one's accuracies and the gains over it, both (episode,).
    """
    rows, by_penalty = chosen.to_dict("records"), dict(zip(chosen.penalty, gains, strict=True))
    for row in rows:
        yield row, "none", plain, by_penalty[row["penalty"]]
    for row in rows:
        if row["penalty"] in ("lam", "both") and "step" in by_penalty:
            yield row, "step", plain + by_penalty["step"], by_penalty[row["penalty"]] - by_penalty["step"]


def published_gains(gains: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """Those of Firth's gains that published.csv has a figure for, with that figure in place of ours."""
    value = ("firth." + gains.experiment).map(published.set_index("claim").value)
    return gains.assign(mean=value, low=value, high=value)[value.notna() & (gains.penalty == "lam")]


def for_figures(stored: pd.DataFrame, fresh: pd.DataFrame) -> pd.DataFrame:
    """The gains to draw, with the names of their `figure`, `panel` and `fit`.

    Where stored lines already show the rivals, only Firth's fresh gain joins them.
    """
    is_shown = (fresh.penalty == "lam") | ~(fresh.experiment + fresh.data).isin(stored.experiment + stored.data)
    gains = pd.concat([stored, fresh[is_shown]], ignore_index=True).query("against == 'none'")
    kinds = gains.features.fillna("")
    heads = gains["head"].str.removesuffix("_plain")
    on_mini = "mini_" + heads.where(heads.isin(["cosine", "dc"]), kinds)
    figure = on_mini.where(kinds != "", "gains_" + heads)
    panel = gains["head"].map(HEAD_NAMES) + ", " + gains.n_way.astype(str) + " ways"
    panel = panel.where(gains.balanced.astype(bool), panel + ", imbalanced")
    return gains.assign(figure=figure, panel=panel, fit=gains.penalty.map(FIT_NAMES))


def lambda_curves(searches: pd.DataFrame) -> pd.DataFrame:
    """Firth's gain at each λ above 0, for each head's last balanced experiment, by `panel` and `line`."""
    rows = searches[searches.balanced & (searches.penalty == "lam") & (searches.coefficient > 0)]
    rows = rows.assign(panel=rows.features.map(FEATURE_NAMES).fillna("other features"))
    rows = rows[rows.experiment == rows.groupby(["panel", "head"]).experiment.transform("last")]
    line = rows["head"].map(HEAD_NAMES) + ", " + rows.n_way.astype(str) + "-way " + rows.n_shot.astype(str) + "-shot"
    return rows.assign(λ=rows.coefficient, line=line)
