"""Whether the classes are separated, in which case maximum likelihood has no finite answer.

A margin is a row's own logit less that of one other class. The separation is complete if some weights make every margin
positive, and quasi-complete if they can make some positive and none negative. Both are linear programs (Konis 2007).
"""

import warnings
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

MAX_SECONDS = 60  # for each program
_POSITIVE = 1e-6  # a margin, with weights of at most 1 on standardised columns

Separation = Literal["complete", "quasi-complete", "some", "none", "unknown"]  # "some" is one of the first two


def separation(x: NDArray, codes: NDArray) -> Separation:
    """For features (row, feature) and labels (row,) from 0."""
    x = StandardScaler().fit_transform(x)
    if _fits_every_row(x, codes):
        return "complete"
    margins = _margins(np.c_[x, np.ones(len(x))], codes)
    n_margins, n_weights = margins.shape

    # The largest sum of margins, with none below 0.
    weights = _maximise(margins.sum(0), margins)
    if weights is None:
        return "unknown"
    if (margins @ weights).max() < _POSITIVE:
        return "none"

    # The largest δ, with no margin below δ.
    less_delta = sparse.hstack([margins, -np.ones((n_margins, 1))])
    weights = _maximise(np.append(np.zeros(n_weights), 1), less_delta)
    if weights is None:
        return "some"
    return "complete" if weights[-1] > _POSITIVE else "quasi-complete"


def separates_alone(column: NDArray, codes: NDArray) -> bool:
    """Whether some threshold has whole classes on each side of it. Rows may lie on the threshold itself."""
    ranges = sorted((column[codes == code].min(), column[codes == code].max()) for code in np.unique(codes))
    lowest, highest = np.array(ranges).T
    return bool(np.ptp(column) > 0 and (np.maximum.accumulate(highest)[:-1] <= lowest[1:]).any())


def _fits_every_row(x: NDArray, codes: NDArray) -> bool:
    """Whether a plain fit makes every margin positive, which settles it far sooner than the programs would."""
    with warnings.catch_warnings(action="ignore"):  # it need not converge
        probabilities = LogisticRegression(C=np.inf).fit(x, codes).predict_proba(x)
    return bool((probabilities[range(len(x)), codes] > 0.5 + _POSITIVE).all())


def _margins(inputs: NDArray, codes: NDArray) -> sparse.csr_array:
    """The map (margin, weight) from the weights of all classes but the first, whose logit is 0."""
    n_classes = codes.max() + 1
    rows, rivals = np.nonzero(codes[:, None] != np.arange(n_classes))
    x = sparse.csr_array(inputs)[rows]
    signs = ((codes[rows] == code).astype(float) - (rivals == code) for code in range(1, n_classes))
    return sparse.csr_array(sparse.hstack([sparse.diags_array(sign) @ x for sign in signs]))


def _maximise(gains: NDArray, not_negative: sparse.sparray) -> NDArray | None:
    """The w within [-1, 1] with the largest `gains @ w`, where `not_negative @ w` ≥ 0. None if it is not found."""
    zeros = np.zeros(not_negative.shape[0])
    found = optimize.linprog(-gains, -not_negative, zeros, bounds=(-1, 1), options={"time_limit": MAX_SECONDS})
    return found.x if found.success else None
