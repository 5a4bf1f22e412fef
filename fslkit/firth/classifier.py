"""Logistic regression with Firth's penalty, as a scikit-learn classifier."""

import warnings
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from fslkit.firth import _summary, exact
from fslkit.firth.linear_softmax import LinearSoftmax

MAX_WORK, MAX_NUMBERS = 10**10, 5 * 10**7  # of the exact form: rows × parameters², and rows × parameters
_MAX_PARAMETERS = 2000  # of the exact form, which inverts a matrix of this size in every iteration
_L2 = 1.0  # of lam="auto": scikit-learn's 1/C
_UNCONVERGED = "The fit had not converged after {} iterations. Raise max_iter, tol or lam."


class FirthClassifier(LinearSoftmax):
    """A linear softmax classifier that stays finite with few examples, even separable ones.

    lam       "auto", for prediction: half an extra example of each class, and scikit-learn's default L2 term on
              rescaled columns. The other two have no L2 term:
              "exact", for `summary`: the textbook penalty, -½ log det of the Fisher information
              a number: the paper's short form, which adds λ times the mean of -log p over rows and classes
    max_iter  the most iterations of L-BFGS; a fit that stops there warns
    tol       the fit has converged once no entry of the gradient exceeds this, in whitened coordinates

    Where the data do not determine the coefficients, it takes the smallest that fit. A sample weight counts as
    repetitions. Only an exact fit keeps its training rows, which `summary` needs.
    """

    def __init__(self, lam: float | str = "auto", max_iter: int = 1000, tol: float = 1e-7):
        self.lam, self.max_iter, self.tol = lam, max_iter, tol

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to features (row, feature) and labels (row,)."""
        self._check_parameters()
        x, labels = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(labels)
        weights = _check_sample_weight(sample_weight, x, dtype=np.float64, ensure_non_negative=True)
        used = weights > 0
        if not used.any():
            raise ValueError("Every sample weight is zero.")
        codes = self._learn_classes(labels[used])

        rows, places = np.unique(x[used], axis=0, return_inverse=True)
        counts = np.zeros((len(rows), len(self.classes_)))
        np.add.at(counts, (places.ravel(), codes), weights[used])
        self._exact_fit = None
        if self.lam == "auto":
            self._fit_with_l2(rows, counts)
            return self

        centre, whitening = _whiten(rows)
        inputs = np.c_[(rows - centre) @ whitening, np.ones(len(rows))]
        solution = self._solve(inputs, counts)
        self._keep(solution, centre, whitening)
        if self.lam == "exact":
            names = list(getattr(X, "columns", [f"x{place}" for place in range(x.shape[1])]))
            self._exact_fit = _summary.ExactFit(names, rows, counts, centre, whitening, solution)
        return self

    def summary(self, level: float = 0.95, reference: Any = None) -> pd.DataFrame:
        """The coefficients of an exact fit, with profile-likelihood intervals and likelihood-ratio p-values.

        level      the intervals' coverage
        reference  the class that the log-odds are against; by default the first of `classes_`

        The columns are `coef`, `low`, `high` and `p`. The rows are the features, under a data frame's own names, and
        then "intercept". With more than two classes they are (class, feature). A coefficient that the rows do not
        determine, as of a constant or collinear column, is NaN.
        """
        check_is_fitted(self)
        fit, classes = getattr(self, "_exact_fit", None), self.classes_.tolist()
        if fit is None:
            raise ValueError("A summary needs the exact form: fit again, with lam='exact'.")
        if not (isinstance(level, Real) and 0 < level < 1):
            raise ValueError(f"level={level!r} is not allowed: it must lie between 0 and 1, such as 0.95.")
        if reference is not None and reference not in classes:
            raise ValueError(f"reference={reference!r} is not allowed: it must be one of {classes}.")
        place = 0 if reference is None else classes.index(reference)
        return _summary.summarise(fit, classes, place, level, self.max_iter)

    def _check_parameters(self) -> None:
        if self.lam not in ("auto", "exact") and not (isinstance(self.lam, Real) and 0 <= float(self.lam) < np.inf):
            raise ValueError(f"lam={self.lam!r} is not allowed: it must be 'auto', 'exact' or a number from 0 up.")
        if not (isinstance(self.max_iter, Integral) and self.max_iter >= 1):
            raise ValueError(f"max_iter={self.max_iter!r} is not allowed: it must be a whole number from 1 up.")
        if not (isinstance(self.tol, Real) and self.tol > 0):
            raise ValueError(f"tol={self.tol!r} is not allowed: it must be a number above 0.")

    def _fit_with_l2(self, rows: NDArray, counts: NDArray) -> None:
        """Fit `lam="auto"` to distinct rows (row, feature) and their counts (row, class)."""
        total, n_classes = counts.sum(), counts.shape[1]
        shares = counts.sum(1) / total
        centre = shares @ rows
        gain = _rescaling(rows, shares)
        _, deviations, directions = np.linalg.svd(
            np.sqrt(shares)[:, None] * (rows - centre) * gain, full_matrices=False
        )

        # With two classes, scikit-learn penalises the difference of their weights, which doubles the term.
        l2 = _L2 * (2 if n_classes == 2 else 1) / (total + n_classes / 2)  # the loss is a mean over the examples
        lengths = np.sqrt(deviations**2 + n_classes * l2)  # dividing by these evens out the curvature, for L-BFGS
        axes = gain[:, None] * directions.T / lengths
        inputs = np.c_[(rows - centre) @ axes, np.ones(len(rows))]
        soft_counts = counts + shares[:, None] / 2  # the short form at λ = classes / (2 rows)
        solution, converged = self._solve_short(inputs, soft_counts, ridge=np.append(l2 / lengths**2, 0)[:, None])
        if not converged:
            warnings.warn(_UNCONVERGED.format(self.n_iter_), ConvergenceWarning, stacklevel=3)
        self._keep(solution, centre, axes)

    def _solve(self, inputs: NDArray, counts: NDArray) -> NDArray:
        """Weights (input, class) for orthogonal inputs (row, input) of mean square 1, and counts (row, class)."""
        (n_rows, n_inputs), n_classes, is_exact = inputs.shape, counts.shape[1], self.lam == "exact"
        extra = 0.5 if is_exact else float(self.lam) / n_classes * counts.sum(1, keepdims=True)
        self.n_iter_ = 1
        if n_rows == n_inputs and self.lam != 0:  # any logits can be met, and either penalty only adds to the counts
            return inputs.T @ np.log(counts + extra) / n_rows

        if is_exact:
            solution, converged = self._solve_exact(inputs, counts)
        else:
            solution, converged = self._solve_short(inputs, counts + extra)
        if self.lam == 0 and np.allclose(counts[range(n_rows), (inputs @ solution).argmax(1)], counts.sum(1)):
            message = "The classes are separable, so lam=0 has no finite best fit. Use lam above 0, or 'exact'."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        elif not converged:
            warnings.warn(_UNCONVERGED.format(self.n_iter_), ConvergenceWarning, stacklevel=3)
        return solution

    def _solve_exact(self, inputs: NDArray, counts: NDArray) -> tuple[NDArray, bool]:
        """The weights, and whether they have converged."""
        (n_rows, n_inputs), n_classes = inputs.shape, counts.shape[1]
        size = n_inputs * (n_classes - 1)
        close_lam = n_classes * n_inputs / (2 * counts.sum())
        if size > _MAX_PARAMETERS or n_rows * size**2 > MAX_WORK or n_rows * size > MAX_NUMBERS:
            raise ValueError(
                f"lam='exact' is too slow for {n_rows:,} rows and {size:,} parameters. Use the short form, which is "
                f"close to it at lam={close_lam:.2g}, or fewer features."
            )
        found = exact.maximise(np.zeros(size), inputs, counts, self.tol, self.max_iter)
        self.n_iter_ = max(1, found.n_iter)
        return np.c_[np.zeros(n_inputs), found.point.parameters.reshape(-1, n_inputs).T], found.converged

    def _solve_short(self, inputs: NDArray, soft_counts: NDArray, ridge: NDArray | float = 0.0) -> tuple[NDArray, bool]:
        """The weights, and whether they have converged. `ridge` (input, 1) is each input's L2 term."""
        shape = (inputs.shape[1], soft_counts.shape[1])
        shares = soft_counts / soft_counts.sum()

        def objective(flat: NDArray) -> tuple[float, NDArray]:
            weights = flat.reshape(shape)
            log_p = special.log_softmax(inputs @ weights, 1)
            logit_gradient = np.exp(log_p) * shares.sum(1, keepdims=True) - shares
            loss = -(shares * log_p).sum() + (ridge * weights**2).sum() / 2
            return loss, (inputs.T @ logit_gradient + ridge * weights).ravel()

        options: dict[str, Any] = {"maxiter": self.max_iter, "gtol": self.tol, "ftol": 0, "maxcor": 30}
        fit = optimize.minimize(objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
        self.n_iter_ = max(1, fit.nit)
        return fit.x.reshape(shape), np.abs(fit.jac).max() <= self.tol


def _ranges(rows: NDArray) -> NDArray:
    """Each column's range (feature,). A column that varies only in its last digits is constant, and gets 0."""
    ranges = np.ptp(rows, axis=0).astype(np.float64)
    return ranges * (ranges > 10 * np.finfo(rows.dtype).eps * np.abs(rows.mean(0, dtype=np.float64)))


def _rescaling(rows: NDArray, shares: NDArray) -> NDArray:
    """Factors (feature,) that give the columns one range, and a mean variance of 1. `shares` (row,) sum to 1.

    Units then change nothing. Dividing by each column's own deviation would inflate those that are nearly always 0.
    """
    ranges = _ranges(rows)
    varying = ranges > 0
    gain = varying / np.where(varying, ranges, 1)
    variances = shares @ ((rows - shares @ rows) * gain) ** 2
    return gain / np.sqrt(variances[varying].mean()) if varying.any() else gain


def _whiten(rows: NDArray) -> tuple[NDArray, NDArray]:
    """A centre (feature,) and a map (feature, rank) that give the rows orthogonal columns of mean square 1."""
    centre, spread = rows.mean(0, dtype=np.float64), _ranges(rows)
    # Columns keep their own units, but one far smaller than the largest is raised, or it would pass for rounding error.
    gain = np.maximum(1, 1e-3 * spread.max() / np.where(spread > 0, spread, np.inf)) * (spread > 0)
    _, values, directions = np.linalg.svd((rows - centre) * gain, full_matrices=False)
    kept = values > values[0] * max(1e-10, 10 * np.finfo(rows.dtype).eps)
    kept[len(rows) - 1 :] = False  # centring takes one direction away
    return centre, gain[:, None] * directions[kept].T / values[kept] * np.sqrt(len(rows))
