"""Logistic regression with Firth's short form and an L2 term, both chosen from the training rows."""

import math
import warnings
from numbers import Integral
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data
from torch import Tensor

from fslkit.firth import penalised
from fslkit.firth.folds import NEVER_HELD_OUT, deal
from fslkit.firth.linear_softmax import LinearSoftmax

# The candidates are every λ with every L2 term. Their prior is centred on scikit-learn's default, an L2 term of 1.
_LAM_PRIOR = {0.0: 0.6, 0.03: 0.35, 0.3: 0.05}
_LOG10_L2 = (-2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0)  # each has a prior in proportion to exp(-its square)

_ENOUGH_HELD_OUT = 2000  # rows; a long table leaves its later folds out
_WORST_BRIER = 2  # of one row
_FOLD_TOL, _FINAL_TOL, _MAX_ITERATIONS = 1e-4, 1e-7, 5000


class FirthClassifierCV(LinearSoftmax):
    """A linear softmax classifier for few examples, which chooses its two penalties by cross-validation.

    It minimises Σ_i (cross-entropy_i + λ R_i) + l2 |W|²/2, where R is Firth's short form. With few rows, the pair of λ
    and l2 that scores best on held-out rows mostly wins by luck. So each pair gets a weight, its prior times
    exp(-its summed Brier score), and `lam_` and `l2_` are the weighted means, the second on a log scale.

    cv            the number of stratified folds; fewer if no class has so many rows
    standardise   scale each column to variance 1, so that units change nothing. False scales them all by one factor,
                  for columns that share a unit, such as pixels or a network's features
    class_weight  None, "balanced", or a weight for each label, as in scikit-learn
    random_state  shuffles the rows into folds
    """

    def __init__(
        self,
        cv: int = 5,
        *,
        standardise: bool = True,
        class_weight: dict | str | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ):
        self.cv, self.standardise, self.class_weight, self.random_state = cv, standardise, class_weight, random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to features (row, feature) and labels (row,)."""
        if not (isinstance(self.cv, Integral) and self.cv >= 2):
            raise ValueError(f"cv={self.cv!r} is not allowed: it must be a whole number from 2 up.")
        features, labels = validate_data(self, X, y, dtype=np.float64)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # one row a class is no mistake here
            check_classification_targets(labels)
        codes = self._learn_classes(labels)
        weights = compute_sample_weight(self.class_weight, labels).astype(np.float64)
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise ValueError(f"class_weight={self.class_weight!r} is not allowed: every weight must be above 0.")

        centre, axes = _principal_axes(features, self.standardise)
        x = torch.from_numpy(np.c_[(features - centre) @ axes, np.ones(len(features))])
        folds = torch.from_numpy(_enough_folds(codes, int(self.cv), check_random_state(self.random_state)))
        y, row_weights = torch.from_numpy(codes), torch.from_numpy(weights)
        self.lam_, self.l2_ = _choose(x, y, row_weights, folds)

        lam, l2 = x.new_tensor([self.lam_]), x.new_tensor([self.l2_])
        (solution,) = penalised.fit(x, y, row_weights[None], lam, l2, _FINAL_TOL, _MAX_ITERATIONS)
        self._keep(solution.T.numpy(), centre, axes)
        return self


def _principal_axes(features: NDArray, standardise: bool) -> tuple[NDArray, NDArray]:
    """A centre (feature,), and a map (feature, axis) that scales the columns and then turns them to be orthogonal."""
    scaler = StandardScaler().fit(features)
    varying = scaler.scale_ == np.sqrt(scaler.var_)  # the scaler leaves a constant column at scale 1
    scale = scaler.scale_ if standardise or not varying.any() else np.sqrt(scaler.var_[varying].mean())
    gain = varying / scale
    _, _, directions = np.linalg.svd((features - scaler.mean_) * gain, full_matrices=False)
    return scaler.mean_, gain[:, None] * directions.T


def _enough_folds(codes: NDArray, n_folds: int, random: np.random.RandomState) -> NDArray:
    """Each row's fold (row,). A long table needs only its first few."""
    folds = deal(codes, n_folds, random)
    n_needed = math.ceil(n_folds * _ENOUGH_HELD_OUT / len(codes))
    return np.where(folds < n_needed, folds, NEVER_HELD_OUT)


def _choose(x: Tensor, labels: Tensor, weights: Tensor, folds: Tensor) -> tuple[float, float]:
    """λ and the L2 term, as means over the candidates."""
    lam, log10_l2 = torch.cartesian_prod(x.new_tensor(list(_LAM_PRIOR)), x.new_tensor(_LOG10_L2)).T
    lam_prior = x.new_tensor(list(_LAM_PRIOR.values())).repeat_interleave(len(_LOG10_L2))
    log_prior = lam_prior.log() - log10_l2.square()
    brier, wrong = _held_out_losses(x, labels, weights, folds, lam, 10**log10_l2)
    default = (lam == 0) & (log10_l2 == 0)
    belief = (log_prior + _credit(brier[default] - brier, wrong - wrong[default], labels, weights)).softmax(0)
    return float(belief @ lam), float(10 ** (belief @ log10_l2))


def _credit(gains: Tensor, new_errors: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Each candidate's summed gain in Brier score over the default. Gains and errors are (candidate, row).

    A strong L2 term can score well by never predicting a rare class. So the gain must also hold when all classes have
    equal weight, and errors that move to rare classes count against it. With classes of equal size,
    neither rule changes anything.
    """
    alike = torch.from_numpy(compute_sample_weight("balanced", labels.numpy()))
    moved_errors = (new_errors @ (alike - weights)).clamp(min=0)
    return torch.minimum(gains @ weights, gains @ alike) - _WORST_BRIER * moved_errors


def _held_out_losses(
    x: Tensor, labels: Tensor, weights: Tensor, folds: Tensor, lam: Tensor, l2: Tensor
) -> tuple[Tensor, Tensor]:
    """The Brier score Σ_j (p_j - one-hot_j)², and 1 for a wrong label, from the fit that left the row out.

    Both are (candidate, row), and 0 for a row that no fit left out.
    """
    n_folds = int(folds.max()) + 1
    brier, wrong = x.new_zeros(2, len(lam), len(x))
    if n_folds == 0:
        return brier, wrong
    held_out = folds == torch.arange(n_folds)[:, None]  # (fold, row)
    row_weights = (weights * ~held_out).repeat_interleave(len(lam), 0)
    fits = penalised.fit(x, labels, row_weights, lam.repeat(n_folds), l2.repeat(n_folds), _FOLD_TOL, _MAX_ITERATIONS)
    one_hot = F.one_hot(labels).T
    for rows, solutions in zip(held_out, fits.split(len(lam)), strict=True):
        probabilities = (solutions @ x[rows].T).softmax(1)
        brier[:, rows] = (probabilities - one_hot[:, rows]).square().sum(1)
        wrong[:, rows] = (probabilities.argmax(1) != labels[rows]).to(x)
    return brier, wrong
