"""Firth's penalty in its short form, and its gradient."""

import torch.nn.functional as F
from torch import Tensor


def firth_loss(logits: Tensor, labels: Tensor, lam: float) -> Tensor:
    """Cross-entropy plus λR for logits (row, class), where R is -log p averaged over rows and classes alike."""
    log_probabilities = logits.log_softmax(-1)
    return F.nll_loss(log_probabilities, labels) - lam * log_probabilities.mean()


def logit_gradient(logits: Tensor, one_hot: Tensor, lam: Tensor | float) -> Tensor:
    """The gradient of each row's loss in its logits, (1 + λ)p - one_hot - λ/C. All are (..., class, row)."""
    return (1 + lam) * logits.softmax(-2) - one_hot - lam / logits.shape[-2]
