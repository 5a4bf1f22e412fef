"""Many fits of one table as a batch, each with its own λ, L2 term and weights for the rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.firth import lbfgs
from fslkit.firth.loss import soft_counts

CHUNK = 50_000  # logits of the fits that run at once


def fit(x: Tensor, labels: Tensor, row_weights: Tensor, lam: Tensor, l2: Tensor, tol: float, max_iter: int) -> Tensor:
    """Minimise Σ_i w_i (cross-entropy_i + λ R_i) + l2 |W|²/2, and return the weights (fit, class, input).

    x            (row, input), with orthogonal columns. The last is all ones, and its weight has no L2 term.
    row_weights  (fit, row); 0 leaves a row out
    lam, l2      (fit,). `l2` is scikit-learn's 1/C, so for two classes W is the difference of their weights.
    """
    n_classes = int(labels.max()) + 1
    if n_classes == 2:
        l2 = 2 * l2  # each class takes half of the difference
    n_at_once = max(1, CHUNK // (len(x) * n_classes))
    order = l2.argsort(stable=True)  # a chunk runs until its slowest fit ends, and a weak L2 term is slow
    fits = [_fit(x, labels, row_weights[i], lam[i], l2[i], tol, max_iter) for i in order.split(n_at_once)]
    return torch.cat(fits)[order.argsort()]


def _fit(x: Tensor, labels: Tensor, row_weights: Tensor, lam: Tensor, l2: Tensor, tol: float, max_iter: int) -> Tensor:
    lam, row_weights = lam[:, None, None], row_weights[:, None]
    total = row_weights.sum(2, keepdim=True)
    shares = row_weights / total
    ridge = l2[:, None, None] / total * F.pad(x.new_ones(x.shape[1] - 1), (0, 1))
    counts = shares * soft_counts(F.one_hot(labels).to(x), lam).mT  # (fit, class, row)
    row_totals = shares * (1 + lam)
    n_fits, n_classes, _ = counts.shape

    def gradient(weights: Tensor) -> Tensor:
        probabilities = (weights @ x.T).softmax(1)
        logit_gradient = probabilities.mul_(row_totals).sub_(counts)
        return (logit_gradient @ x).addcmul_(weights, ridge)

    start = x.new_zeros(n_fits, n_classes, x.shape[1])
    hessian_diagonal = row_totals @ x.square() / (2 * n_classes) + ridge  # roughly, once the classes have drawn apart
    return lbfgs.minimise(gradient, start, hessian_diagonal, tol, max_iter)
