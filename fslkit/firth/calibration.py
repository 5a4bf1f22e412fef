"""Distribution Calibration (Yang, Liu and Xu, 2021): enlarge a support set with the spread of similar base classes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fslkit.datasets.episodes import Episodes
from fslkit.firth.converged import CHUNK, converged_accuracies

N_NEAREST, ALPHA = 2, 0.21


class BaseStatistics(NamedTuple):
    """The base classes' means (class, feature), and roots R (class, rank, feature) of their covariances RᵀR."""

    means: Tensor
    roots: Tensor


def base_statistics(classes: Sequence[Tensor]) -> BaseStatistics:
    """From each base class's raw features (row, feature). A covariance may be singular."""
    values, vectors = torch.linalg.eigh(torch.stack([rows.T.cov() for rows in classes]))
    rank = min(max(map(len, classes)) - 1, values.shape[1])
    roots = (vectors * values.clamp_min(0).sqrt()[:, None]).mT[:, -rank:]
    return BaseStatistics(torch.stack([rows.mean(0) for rows in classes]), roots.contiguous())


def calibrated_samples(x: Tensor, base: BaseStatistics, n_samples: int, generator: torch.Generator) -> Tensor:
    """Draw (row, n_samples, feature) around rows x (row, feature) that have had their square root taken.

    A row's Gaussian has the mean of the row and its two nearest base means. Its covariance is the mean of those
    classes', plus α in every entry. Covariances add when draws do, so none of them has to be factorised.
    """
    nearest = torch.cdist(x, base.means).topk(N_NEAREST, largest=False).indices
    means = (base.means[nearest].sum(1) + x) / (N_NEAREST + 1)
    noise = torch.randn(len(x), n_samples, N_NEAREST * base.roots.shape[1] + 1, generator=generator).to(x)
    shifted = means[:, None] + math.sqrt(ALPHA) * noise[..., :1]
    return shifted.baddbmm_(noise[..., 1:], base.roots[nearest].flatten(1, 2), alpha=N_NEAREST**-0.5)


def calibrated_accuracies(
    episodes: Episodes, base: BaseStatistics, lams: Sequence[float], n_samples: int, generator: torch.Generator
) -> Tensor:
    """Query accuracy in percent as (episode, λ), with `n_samples` drawn for each class. 0 leaves only the root."""
    if min(episodes.support.min(), episodes.query.min()) < 0:
        raise ValueError("Distribution Calibration takes a square root, so it needs features that are not negative.")
    n_rows, n_features = episodes.support.shape[1:]
    per_row = n_samples * episodes.n_way // n_rows
    size, found = max(1, CHUNK[episodes.support.device.type] // (n_rows * (1 + per_row) * n_features)), []
    for support, labels, query, truth in zip(*(field.split(size) for field in episodes), strict=True):
        support = support.sqrt()
        if per_row:
            samples = calibrated_samples(support.flatten(0, 1), base, per_row, generator)
            support = torch.cat([support, samples.view(len(support), -1, n_features)], 1)
            labels = torch.cat([labels, labels.repeat_interleave(per_row, 1)], 1)
        found.append(converged_accuracies(Episodes(support, labels, query.sqrt(), truth), lams))
    return torch.cat(found)
