"""What `fslkit firth` says of its results."""

import numpy as np
import pandas as pd
from scipy import stats

from fslkit.apply.firth.comparison import FIRTH, L2, PLAIN, RIVALS, TUNED
from fslkit.apply.firth.design import Design
from fslkit.apply.firth.separation import Separation
from fslkit.datasets.tables.messages import listed, shown

MAX_PRINTED = 40  # coefficients
FEW_HELD_OUT = 20  # rows; with fewer, the folds can agree by chance, and the intervals mean little
COLLAPSE = 2  # times Firth's log loss. A few rows that get no chance do this, and widen the interval as much
_NO_FINITE_FIT = "so plain logistic regression has no finite coefficients. Firth's are finite"
_SEPARATIONS = {
    "complete": f"The classes are completely separated, {_NO_FINITE_FIT}.",
    "quasi-complete": f"The classes are separated in part (quasi-complete separation), {_NO_FINITE_FIT}.",
    "some": f"The classes are separated, at least in part, {_NO_FINITE_FIT}.",
    "none": "The classes are not separated, so plain logistic regression has finite coefficients too.",
    "unknown": "Whether the classes are separated could not be settled in the time allowed.",
}
_METRICS = {"accuracy": ("Accuracy, %", 1), "log_loss": ("Log loss (lower is better)", 3)}  # with their decimals


def classes(design: Design, target: str) -> str:
    sizes = dict(zip(design.classes, np.bincount(design.codes), strict=True))
    text = f"Classes of {target!r}: {listed([f'{label} ({size:,})' for label, size in sizes.items()])}."
    if single := [label for label, size in sizes.items() if size == 1]:
        text += f" A class of one row is always trained on, and never scored: {listed(single)}."
    return text


def separation(kind: Separation, alone: list[str]) -> str:
    """`alone` are the terms that separate the classes with no help from others."""
    if alone and kind == "unknown":
        kind = "some"
    return _SEPARATIONS[kind] + f" Each of these separates them by itself: {listed(alone)}." * bool(alone)


def comparison(table: pd.DataFrame, scores: pd.DataFrame, design: Design) -> str:
    """A block for each metric."""
    sizes = np.bincount(design.codes)
    lines = [f"Cross-validation on {scores.split.nunique()} stratified folds, with 95% intervals:"]
    for metric, (title, decimals) in _METRICS.items():
        block = {"mean": _intervals(table, metric, f"z.{decimals}f")}
        for short_name, rival in RIVALS.items():
            differences = _intervals(table, f"{metric}_minus_{short_name}", f"+z.{decimals}f")
            block[f"minus {rival}"] = differences.mask(table.index == rival, "")
        lines += ["", pd.DataFrame(block).rename_axis(index=None, columns=title).to_string()]
    n_scored = sizes[sizes > 1].sum()
    lines += [
        "",
        f"Always naming the commonest class is right in {sizes.max() / n_scored:.1%} of the scored rows, and the "
        f"log loss of predicting the class frequencies is {stats.entropy(sizes):.3f}.",
    ]
    if n_scored < FEW_HELD_OUT:
        lines.append(f"With only {n_scored} rows to score, these intervals may well be too narrow.")
    unconverged = scores.groupby("model", sort=False).unconverged.sum()
    lines += [f"{model} had not converged in {count} of the folds." for model, count in unconverged.items() if count]
    return "\n".join(lines)


def coefficients(table: pd.DataFrame) -> str:
    title = f"Firth's log-odds against {shown(table.against.iloc[0])}, per unit, with 95% profile intervals:"
    if table.coef.isna().all():
        return "No coefficients."
    labels = table[["class", "term"]].map(lambda name: listed([name[:60]]))
    numbers = table[["coef", "low", "high", "p", "odds_ratio"]].set_index(pd.MultiIndex.from_frame(labels))
    text = numbers.head(MAX_PRINTED).to_string(float_format="{:.4g}".format, na_rep="")
    return f"{title}\n{text}" + f"\nand {len(table) - MAX_PRINTED:,} more in the file." * (len(table) > MAX_PRINTED)


def answer(table: pd.DataFrame) -> str:
    """One sentence. Log loss decides, since it sees more than accuracy does, and an interval must leave out zero."""
    plain, l2 = (_sign(table, FIRTH, f"log_loss_minus_{rival}") for rival in RIVALS)
    loss = table.log_loss
    than = {-1: "better than", 0: "not clearly different from", 1: "worse than"}
    verdict, than_plain, doubt = {-1: "Yes", 0: "Not clearly", 1: "No"}[plain], than[plain], ""
    if plain == 0 and loss[PLAIN] > COLLAPSE * loss[FIRTH]:
        verdict, than_plain, doubt = "Probably", "far below", " (a gap that rests on few rows)"
    accuracy = than[-_sign(table, FIRTH, "accuracy_minus_plain")]
    sentence = (
        f"Does Firth's penalty help to predict? {verdict}: its log loss of {loss[FIRTH]:.3f} is {than_plain} plain "
        f"logistic regression's {loss[PLAIN]:.3f}{doubt} and {than[l2]} L2's {loss[L2]:.3f}, and its accuracy is "
        f"{accuracy} plain's"
    )
    if _sign(table, TUNED, "log_loss_minus_l2") < 0 and table.log_loss.idxmin() == TUNED:
        sentence += f"; {TUNED} has the lowest log loss of the four"
    return f"{sentence}."


def cautions(table: pd.DataFrame, design: Design, is_separated: bool) -> list[str]:
    """What a reader must know beside the answer."""
    lines = []
    is_useless = table.log_loss >= stats.entropy(np.bincount(design.codes))
    if is_useless[FIRTH]:
        who = "None of the four models has" if is_useless.all() else "Firth's fit does not have"
        lines.append(f"{who} a lower log loss than predicting the class frequencies.")
    if is_separated and not design.is_wide:
        lines.append("For coefficients and intervals use Firth's, whatever that answer: the classes are separated.")
    return lines


def _sign(table: pd.DataFrame, model: str, column: str) -> int:
    """1 or -1 if the interval lies above or below zero, and else 0."""
    return int(table.loc[model, f"{column}_low"] > 0) - int(table.loc[model, f"{column}_high"] < 0)


def _intervals(table: pd.DataFrame, column: str, form: str) -> pd.Series:
    parts = table[[column, f"{column}_low", f"{column}_high"]].map(lambda value: format(value, form))
    return parts.apply(lambda row: "{} ({} to {})".format(*row), axis=1)
