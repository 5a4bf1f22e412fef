"""Firth bias reduction for few-shot classifiers on frozen features (Ghaffari, Saleh, Forsyth and Wang, 2022)."""

from fslkit.firth.calibration import base_statistics, calibrated_accuracies
from fslkit.firth.controls import control_accuracies, control_names
from fslkit.firth.converged import converged_accuracies, fit_converged, fit_small, nearest_mean_accuracies
from fslkit.firth.geometric import geometric_estimates
from fslkit.firth.gradients import LogitGradient
from fslkit.firth.heads import COSINE, LINEAR, MLP, Fit, Head, accuracies
from fslkit.firth.loss import firth_loss, log_det_information
from fslkit.firth.s2m2 import S2M2

__all__ = [
    "COSINE",
    "LINEAR",
    "MLP",
    "S2M2",
    "Fit",
    "Head",
    "LogitGradient",
    "accuracies",
    "base_statistics",
    "calibrated_accuracies",
    "control_accuracies",
    "control_names",
    "converged_accuracies",
    "firth_loss",
    "fit_converged",
    "fit_small",
    "geometric_estimates",
    "log_det_information",
    "nearest_mean_accuracies",
]
