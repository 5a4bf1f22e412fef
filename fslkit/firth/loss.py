"""Firth's penalty: its short form with its gradient, and its general form."""

import torch
import torch.nn.functional as F
from torch import Tensor


def firth_loss(logits: Tensor, labels: Tensor, lam: float) -> Tensor:
    """Cross-entropy plus λR for logits (row, class), where R is -log p averaged over rows and classes alike."""
    log_probabilities = logits.log_softmax(-1)
    return F.nll_loss(log_probabilities, labels) - lam * log_probabilities.mean()


def logit_gradient(logits: Tensor, one_hot: Tensor, lam: Tensor | float) -> Tensor:
    """The gradient of each row's loss in its logits, (1 + λ)p - one_hot - λ/C. All are (..., class, row)."""
    return (1 + lam) * logits.softmax(-2) - one_hot - lam / logits.shape[-2]


def log_det_information(logits: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """log det F of a linear softmax head, for logits (row, class), inputs (row, input) and row weights (row,).

    F = Σ_i w_i (diag p_i - p_i p_iᵀ) ⊗ x_i x_iᵀ. The first class is left out, which pins its logit, and the inputs'
    columns must be independent. The result then differs from the log pseudo-determinant by a constant.
    """
    x = weights.sqrt()[:, None] * x
    scaled = logits.softmax(1)[:, 1:, None] * x[:, None]  # p_ij x_i as (row, class, input)
    information = torch.block_diag(*(x.T @ scaled.transpose(0, 1))) - scaled.flatten(1).T @ scaled.flatten(1)
    return torch.linalg.slogdet(information).logabsdet
