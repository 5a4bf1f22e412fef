"""The coefficient table of an exact fit: from its whitened coordinates back to the user's columns and classes.

Saved classifiers refer to `ExactFit` by this module's name, so the name must not change.
"""

import itertools
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from fslkit.firth import exact
from fslkit.firth.profile_likelihood import Inference, Profile

MAX_WORK = 3 * 10**9  # about a minute on one core
_WORK_OF_A_ROW = 2500  # what a row costs in each fit, beside its parameters² for the information
INTERCEPT = "intercept"
_ROUNDING = 1e-6


class ExactFit(NamedTuple):
    """What an exact fit keeps for its summary."""

    names: list[Hashable]  # of the features
    rows: NDArray  # (row, feature), each different
    counts: NDArray  # (row, class)
    centre: NDArray  # (feature,)
    whitening: NDArray  # (feature, rank)
    solution: NDArray  # (rank + 1, class)


def too_large(n_rows: int, n_parameters: int) -> bool:
    work_of_a_fit = (n_rows + n_parameters) * (n_parameters**2 + _WORK_OF_A_ROW)
    return n_parameters * work_of_a_fit > MAX_WORK


def term_names(features: list) -> list:
    """The features and then the intercept, which takes brackets if a feature has its name."""
    intercept = INTERCEPT
    while intercept in features:
        intercept = f"({intercept})"
    return [*features, intercept]


def summarise(fit: ExactFit, classes: list, reference: int, level: float, max_iter: int) -> pd.DataFrame:
    """A row for each class but the one at place `reference`, and each feature, with the intercept last."""
    inputs = np.c_[(fit.rows - fit.centre) @ fit.whitening, np.ones(len(fit.rows))]
    others = [place for place in range(len(classes)) if place != reference]
    parameters = (fit.solution[:, others] - fit.solution[:, [reference]]).T.ravel()
    counts = fit.counts[:, [reference, *others]]
    if too_large(len(inputs), len(parameters)):
        raise ValueError(
            f"Profile intervals are too slow for {len(inputs):,} rows and {len(parameters):,} parameters. "
            "Use fewer columns or classes."
        )
    peak = exact.evaluate(parameters, inputs, counts)

    names = term_names(fit.names)
    terms = np.block([[fit.whitening, np.zeros((len(fit.names), 1))], [-fit.centre @ fit.whitening, 1]])
    determined = _determined(fit, inputs)
    profiles = [
        Profile(peak, np.kron(of_class, term), inputs, counts, max_iter) if known else None
        for of_class in np.eye(len(others))
        for term, known in zip(terms, determined, strict=True)
    ]
    found = [profile.inference(level) if profile else Inference(*[np.nan] * 4) for profile in profiles]

    index = pd.Index(names, name="term", tupleize_cols=False)
    if len(others) > 1:
        index = pd.MultiIndex.from_tuples(
            itertools.product([classes[place] for place in others], names), names=["class", "term"]
        )
    table = pd.DataFrame(found, index=index)
    outcome = repr(classes[others[0]]) if len(others) == 1 else "each class"
    table.columns.name = f"{outcome} against {classes[reference]!r}"
    table.attrs["reference"] = classes[reference]

    if not determined.all():
        listed = ", ".join(map(repr, itertools.islice(itertools.compress(names, ~determined), 20)))
        message = f"The data do not determine the coefficients of {listed}: remove constant and collinear columns."
        warnings.warn(message, stacklevel=3)
    if table.dropna(subset="coef").isna().any(axis=None):
        message = "Some profiles did not converge, and their entries are left empty. Raise max_iter."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if any(profile.passed_the_peak for profile in profiles if profile):
        message = (
            "The penalised likelihood is higher elsewhere than at these estimates. It can have several maxima where "
            "the rows are few and separated, so trust the intervals more than the estimates."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return table


def _determined(fit: ExactFit, inputs: NDArray) -> NDArray:
    """Whether every equally good fit has the same coefficient (feature + 1,). Constant columns count as removed."""
    varying = fit.whitening.any(1)
    loadings = inputs[:, :-1].T @ (fit.rows - fit.centre) / len(inputs)  # (rank, feature)
    features = np.einsum("fr,rf->f", fit.whitening, loadings) > 1 - _ROUNDING

    # The intercept is the logit at the origin, which must lie in the plane of the rows.
    off_the_plane = np.abs(fit.centre @ fit.whitening @ loadings - fit.centre)
    scale = np.ptp(fit.rows, axis=0) + np.abs(fit.centre)
    return np.append(features, (off_the_plane <= _ROUNDING * scale)[varying & ~features].all())
