"""Distribution Calibration (Yang, Liu and Xu, 2021): enlarge a support set with the spread of similar base classes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fslkit import devices
from fslkit.datasets.episodes import Episodes
from fslkit.firth.converged import CHUNK, converged_accuracies, in_chunks
from fslkit.firth.gradients import FIRTH, LogitGradient, Loss

N_NEAREST = 2  # the paper's k: how many base classes lend their statistics to a support row
ALPHA = 0.21  # the paper's α, which is added to every entry of a calibrated covariance


class BaseStatistics(NamedTuple):
    """The base classes' means (class, feature), and roots R (class, rank, feature) of their covariances RᵀR."""

    means: Tensor
    roots: Tensor


def base_statistics(classes: Sequence[Tensor]) -> BaseStatistics:
    """From each base class's raw features (row, feature). A covariance may be singular.

    It holds one covariance at a time, and keeps no more of its eigenvectors than the largest class has rows.
    """
    means = torch.stack([rows.mean(0) for rows in classes])
    n_classes, n_features = means.shape
    rank = min(max(map(len, classes)) - 1, n_features)
    roots = means.new_empty(n_classes, rank, n_features)
    for index, rows in enumerate(classes):
        covariance = rows.to(devices.for_linear_algebra(rows.device)).T.cov()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)  # in ascending order
        root = (eigenvectors * eigenvalues.clamp_min(0).sqrt()).T
        roots[index] = root[-rank:]
    return BaseStatistics(means, roots)


def calibrated_samples(x: Tensor, base: BaseStatistics, n_samples: int, generator: torch.Generator) -> Tensor:
    """Draw (row, n_samples, feature) around rows x (row, feature) that have had their square root taken.

    A row's Gaussian has the mean of the row and its two nearest base means. Its covariance is the mean of those
    classes', plus α in every entry. Covariances add when draws do, so none of them has to be factorised.
    """
    _, rank, n_features = base.roots.shape
    nearest = torch.cdist(x, base.means).topk(N_NEAREST, largest=False).indices  # (row, N_NEAREST)
    means = (base.means[nearest].sum(1) + x) / (N_NEAREST + 1)
    noise = torch.randn(len(x), n_samples, 1 + N_NEAREST * rank, generator=generator).to(x)

    # One draw that all the features share has the covariance α in every entry.
    samples = means[:, None] + math.sqrt(ALPHA) * noise[..., :1]

    # Noise times a root R has the covariance RᵀR. Each row needs its own copy of its roots, so take few rows at once.
    block_size = max(1, devices.chunk_limit(CHUNK, x.device) // (N_NEAREST * rank * n_features))
    for start in range(0, len(x), block_size):
        block = slice(start, start + block_size)
        roots = base.roots[nearest[block]].flatten(1, 2)  # (row, N_NEAREST · rank, feature)
        samples[block].baddbmm_(noise[block, :, 1:], roots, alpha=N_NEAREST**-0.5)
    return samples


def calibrated_accuracies(
    episodes: Episodes,
    base: BaseStatistics,
    lams: Sequence[float],
    n_samples: int,
    generator: torch.Generator,
    loss: Loss | LogitGradient = FIRTH,
) -> Tensor:
    """Query accuracy in percent as (episode, λ), with `n_samples` drawn for each class. At 0, it only takes roots."""
    if min(episodes.support.min(), episodes.query.min()) < 0:
        raise ValueError("Distribution Calibration takes a square root, so it needs features that are not negative.")
    n_rows, n_features = episodes.support.shape[1:]
    samples_per_row = n_samples * episodes.n_way // n_rows
    episode_size = n_rows * (1 + samples_per_row) * n_features

    # The noise is drawn on the CPU, in the CPU's chunks, so a seed gives the same samples on every device.
    n_drawn_at_once = max(1, CHUNK["cpu"] // episode_size)
    n_draws_per_fit = max(1, devices.chunk_limit(CHUNK, episodes.support.device) // (n_drawn_at_once * episode_size))

    gradient, accuracies = LogitGradient.of(loss), []
    for chunk in in_chunks(episodes, n_drawn_at_once * n_draws_per_fit):
        support = torch.cat(
            [_enlarge(rows.sqrt(), base, samples_per_row, generator) for rows in chunk.support.split(n_drawn_at_once)]
        )
        sample_labels = chunk.support_labels.repeat_interleave(samples_per_row, 1)
        labels = torch.cat([chunk.support_labels, sample_labels], 1)
        enlarged = Episodes(support, labels, chunk.query.sqrt(), chunk.query_labels)
        accuracies.append(converged_accuracies(enlarged, lams, gradient))
    return torch.cat(accuracies)


def _enlarge(support: Tensor, base: BaseStatistics, samples_per_row: int, generator: torch.Generator) -> Tensor:
    """Support sets (episode, row, feature), each followed by the samples that are drawn around its rows."""
    if samples_per_row == 0:
        return support
    n_episodes, _, n_features = support.shape
    samples = calibrated_samples(support.flatten(0, 1), base, samples_per_row, generator)
    return torch.cat([support, samples.view(n_episodes, -1, n_features)], 1)
