"""The table of Firth's coefficients for a user's design matrix, with intervals and odds ratios."""

import warnings

import numpy as np
import pandas as pd

from fslkit.apply.firth.design import Design
from fslkit.firth._summary import term_names, too_large
from fslkit.firth.classifier import FirthClassifier

_ESTIMATES = ["coef", "low", "high", "p"]


def coefficient_table(design: Design) -> tuple[pd.DataFrame, list[str]]:
    """A row for each class but the reference, and each term; and notes on what is missing from it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        estimates, notes = _estimates(design)

    # The plot shows the effect of one step, which makes it free of units. The intercept has none.
    steps = design.x.std().mask(design.x.nunique() == 2, design.x.max() - design.x.min())
    terms = pd.DataFrame({"term": term_names(list(design.x)), "step": [*steps, np.nan]})
    terms.insert(1, "baseline", [design.baselines.get(term) for term in terms.term])
    table = pd.DataFrame({"class": design.classes[1:], "against": design.classes[0]}).merge(terms, how="cross")
    table[_ESTIMATES] = estimates
    with np.errstate(over="ignore"):
        table[["odds_ratio", "odds_ratio_low", "odds_ratio_high"]] = np.exp(estimates[:, :3])
    table["step"] = table.pop("step")
    return table, notes + [str(each.message) for each in caught]


def _estimates(design: Design) -> tuple[np.ndarray, list[str]]:
    """The numbers of `summary` (coefficient, 4), with NaN where they cannot be computed, and a note that says why."""
    estimates = np.full(((len(design.classes) - 1) * (design.x.shape[1] + 1), len(_ESTIMATES)), np.nan)
    if design.is_wide:
        return estimates, [
            "There are too few rows to tell so many coefficients apart. Name fewer columns in --features."
        ]
    model = FirthClassifier(lam="exact").fit(design.x, design.codes)
    if not too_large(len(design.x), design.n_parameters):
        return model.summary().to_numpy(), []
    weights = np.c_[model.coef_, model.intercept_]
    estimates[:, 0] = (weights if len(weights) == 1 else weights[1:] - weights[0]).ravel()
    return estimates, [
        "Profile intervals would take too long for so many coefficients. Name fewer columns in --features."
    ]
