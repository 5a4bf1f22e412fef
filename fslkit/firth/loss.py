"""Firth's penalty in its short and exact forms, and the confidence penalty that rivals it."""

import torch
from torch import Tensor

from fslkit import devices


def firth_loss(logits: Tensor, labels: Tensor, lam: Tensor | float) -> Tensor:
    """Cross-entropy plus λR for logits (row, class), where R is -log p averaged over rows and classes alike."""
    log_p = logits.log_softmax(1)
    cross_entropy = -log_p[torch.arange(len(labels)), labels].mean()
    penalty = -log_p.mean()
    return cross_entropy + lam * penalty


def soft_counts(one_hot: Tensor, lam: Tensor | float) -> Tensor:
    """Firth's penalty adds λ/C to every class of each row's label (..., row, class).

    The loss of a row is then -Σ_j count_j log p_j, and its gradient in the logits is p Σ_j count_j - count.
    """
    return one_hot + lam / one_hot.shape[-1]


def confidence_gradient(logits: Tensor) -> Tensor:
    """The gradient of each row's Σ_j p_j log p_j in its logits. Both are (..., class)."""
    log_probabilities = logits.log_softmax(-1)
    probabilities = log_probabilities.exp()
    p_log_p = probabilities * log_probabilities
    return p_log_p - probabilities * p_log_p.sum(-1, keepdim=True)


def log_det_information(logits: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """log det F of a linear softmax head, for logits (row, class), inputs (row, input) and row weights (row,).

    The Fisher information is F = Σ_i w_i (diag p_i - p_i p_iᵀ) ⊗ x_i x_iᵀ. The first class is left out, which pins its
    logit, and the inputs' columns must be independent. The result then differs from the log pseudo-determinant by a
    constant.
    """
    x = weights.sqrt()[:, None] * x
    p_x = logits.softmax(1)[:, 1:, None] * x[:, None]  # p_ij x_i as (row, class, input)

    # Σ_i diag p_i ⊗ x_i x_iᵀ is block diagonal, with a weighted Gram matrix for each class.
    grams = x.T @ p_x.transpose(0, 1)  # (class, input, input)
    blocks = grams.permute(1, 2, 0).diag_embed().permute(2, 0, 3, 1)  # (class, input, class, input)
    block_diagonal = blocks.flatten(2).flatten(0, 1)

    # Σ_i p_i p_iᵀ ⊗ x_i x_iᵀ is the Gram matrix of the rows p_i ⊗ x_i.
    outer_products = p_x.flatten(1).T @ p_x.flatten(1)

    information = (block_diagonal - outer_products).to(devices.for_linear_algebra(x.device))
    return torch.linalg.slogdet(information).logabsdet.to(x.device)
