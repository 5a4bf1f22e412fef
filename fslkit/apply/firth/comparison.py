"""Firth's penalty beside plain and L2 logistic regression, on the same folds of one table."""

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from fslkit.firth import folds
from fslkit.firth.classifier import FirthClassifier
from fslkit.firth.classifier_cv import FirthClassifierCV

FIRTH, TUNED, PLAIN, L2 = "Firth", "FirthClassifierCV", "plain logistic", "L2 logistic"
MODELS = {
    FIRTH: FirthClassifier(lam="exact", tol=1e-6),
    TUNED: FirthClassifierCV(),
    PLAIN: LogisticRegression(C=np.inf, max_iter=1000),
    L2: LogisticRegression(max_iter=1000),
}
RIVALS = {"plain": PLAIN, "l2": L2}
METRICS = {"accuracy": (0, 100), "log_loss": (0, math.inf)}  # with the values that are possible

N_FOLDS, MAX_REPEATS = 5, 5
_ENOUGH_HELD_OUT = 2000  # rows, over the repeats
_SMALLEST_PROBABILITY = 1e-15  # so that one row cannot make a log loss infinite


class Split(NamedTuple):
    train: NDArray  # row numbers
    test: NDArray


def splits(codes: NDArray, random: np.random.RandomState) -> list[Split]:
    """Stratified folds for labels (row,) from 0, drawn several times if the table is short."""
    n_repeats = min(MAX_REPEATS, math.ceil(_ENOUGH_HELD_OUT / len(codes)))
    deals = [folds.deal(codes, N_FOLDS, random) for _ in range(n_repeats)]
    held_out = [deal == fold for deal in deals for fold in range(deal.max() + 1)]
    return [Split(np.flatnonzero(~rows), np.flatnonzero(rows)) for rows in held_out]


def fold_scores(x: NDArray, codes: NDArray, splits: Iterable[Split]) -> pd.DataFrame:
    """A row for each split and model. The columns are standardised by the split's training rows."""
    records = []
    for place, (train, test) in enumerate(splits):
        scaled = StandardScaler().fit(x[train]).transform(x)
        for name, model in MODELS.items():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                probabilities = clone(model).fit(scaled[train], codes[train]).predict_proba(scaled[test])
            of_the_truth = probabilities[range(len(test)), codes[test]].clip(_SMALLEST_PROBABILITY)
            record = {
                "accuracy": 100 * np.mean(probabilities.argmax(1) == codes[test]),
                "log_loss": -np.log(of_the_truth).mean(),
                "unconverged": any(issubclass(each.category, ConvergenceWarning) for each in caught),
            }
            records.append({"split": place, "model": name, "n_train": len(train), "n_test": len(test)} | record)
    return pd.DataFrame(records)


def compare(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each model: each metric, and its paired difference from each rival, all with 95% intervals.

    The columns are such as `log_loss` and `log_loss_minus_plain`, each followed by its `_low` and `_high`.
    """
    sizes = scores.groupby("split")[["n_train", "n_test"]].first()
    parts = []
    for metric, possible in METRICS.items():
        values = scores.pivot(index="split", columns="model", values=metric)[list(MODELS)]
        parts.append(_intervals(values, sizes, metric).clip(*possible))
        for short_name, rival in RIVALS.items():
            parts.append(_intervals(values.sub(values[rival], axis=0), sizes, f"{metric}_minus_{short_name}"))
    return pd.concat(parts, axis=1)


def _intervals(values: pd.DataFrame, sizes: pd.DataFrame, name: str) -> pd.DataFrame:
    """The mean over the held-out rows of values (split, model), with Nadeau and Bengio's (2003) corrected t interval.

    Splits share most of their training rows, so repeating them cannot shrink the interval to nothing.
    """
    mean = sizes.n_test @ values / sizes.n_test.sum()
    variance = values.var() * (1 / len(values) + sizes.n_test.sum() / sizes.n_train.sum())
    half_width = stats.t.ppf(0.975, len(values) - 1) * np.sqrt(variance)
    return pd.DataFrame({name: mean, f"{name}_low": mean - half_width, f"{name}_high": mean + half_width})
