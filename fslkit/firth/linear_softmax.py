"""What the kit's scikit-learn classifiers share: they predict by a softmax of linear logits."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data


class LinearSoftmax(ClassifierMixin, BaseEstimator):
    """`coef_` is (class, feature) and `intercept_` (class,), with a single row for two classes, as in scikit-learn."""

    def decision_function(self, X: ArrayLike) -> NDArray:
        """Logits (row, class), or for two classes the second's log-odds (row,)."""
        check_is_fitted(self)
        logits = validate_data(self, X, reset=False, dtype=np.float64) @ self.coef_.T + self.intercept_
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: ArrayLike) -> NDArray:
        """Probabilities (row, class), in the order of `classes_`."""
        logits = self.decision_function(X)
        return special.softmax(np.c_[np.zeros_like(logits), logits] if logits.ndim == 1 else logits, 1)

    def predict(self, X: ArrayLike) -> NDArray:
        """The likeliest label of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _learn_classes(self, labels: NDArray) -> NDArray:
        """Set `classes_`, and return each label's place (row,) among them."""
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"The labels hold one class, {self.classes_.tolist()[0]!r}, and two or more are needed.")
        return codes

    def _keep(self, solution: NDArray, centre: NDArray, axes: NDArray) -> None:
        """Set the coefficients from the weights (axis + 1, class) of `(x - centre) @ axes` and a column of ones."""
        if len(self.classes_) == 2:
            solution = solution[:, 1:] - solution[:, :1]
        else:
            solution = solution - solution.mean(1, keepdims=True)
        self.coef_ = (axes @ solution[:-1]).T
        self.intercept_ = solution[-1] - self.coef_ @ centre
