"""Firth bias reduction for few-shot classifiers on frozen features (Ghaffari, Saleh, Forsyth and Wang, 2022)."""

from fslkit.firth.geometric import geometric_estimates
from fslkit.firth.heads import COSINE, LINEAR, Head, Penalty, accuracies
from fslkit.firth.loss import firth_loss

__all__ = ["COSINE", "LINEAR", "Head", "Penalty", "accuracies", "firth_loss", "geometric_estimates"]
