"""For the switching sinusoid: the paper's encoder, and the best that any learner could do."""

import math

import torch
from torch import Tensor, nn

from fslkit.datasets import sinusoids
from fslkit.moca.alpaca import ALPaCA
from fslkit.moca.layers import mlp

_WIDTH = 128  # of the encoder's hidden layers

# Floors that keep every task's probability above 0, and clear of the slow subnormal numbers.
_SMALLEST_EXPONENT = -30
_SMALLEST_PROBABILITY = 1e-20


def curve_encoder(n_features: int) -> nn.Sequential:
    """From inputs (..., 1) to features (..., n_features) between -1 and 1.

    The first layer's ReLUs start with their kinks spread over the whole range of x.
    """
    encoder = nn.Sequential(*mlp(1, _WIDTH, _WIDTH, n_features), nn.Tanh())
    weight, bias, *_ = encoder.parameters()
    kinks = torch.empty(_WIDTH).uniform_(*sinusoids.INPUT)
    weight.data /= 3
    bias.data = -weight.data[:, 0] * kinks
    return encoder


def curve_learner(n_features: int) -> ALPaCA:
    """An untrained learner of the shipped one's shape. Its `hazard` is a logit, for a filter that learns its hazard."""
    learner = ALPaCA(curve_encoder(n_features), n_features, noise=sinusoids.NOISE)
    learner.hazard = nn.Parameter(torch.zeros(()))
    return learner


def bayes_losses(x: Tensor, y: Tensor, hazard: Tensor | float) -> Tensor:
    """-log p(y_t | x_t and all earlier points) as (stream, t), under the true prior over tasks.

    x and y are (stream, t, 1). The task is a Markov chain, so the exact filter is a posterior over a fine grid of
    tasks, which is mixed with the prior before each point. A `hazard` (stream, t) of 1 at the true switches, and 0
    elsewhere, gives the oracle. A hazard of 1 everywhere never adapts.
    """
    amplitudes = _midpoints(*sinusoids.AMPLITUDE, n_cells=64).to(x)
    frequencies = _midpoints(*sinusoids.FREQUENCY, n_cells=1)
    unit_tasks = torch.cartesian_prod(torch.ones(1), frequencies, _midpoints(*sinusoids.PHASE, n_cells=128)).to(x)
    n_tasks = len(amplitudes) * len(unit_tasks)
    hazard = torch.as_tensor(hazard).to(x).expand(x.shape[:2])
    log_normaliser = 0.5 * math.log(2 * math.pi * sinusoids.NOISE)  # the Gaussian's, which `likelihood` leaves out

    posterior = x.new_full((len(x), n_tasks), 1 / n_tasks)
    losses = []
    for x_t, y_t, hazard_t in zip(x.unbind(1), y.unbind(1), hazard.split(1, 1), strict=True):
        # The task goes on, or a new one is drawn uniformly.
        prior = (1 - hazard_t) * posterior.clamp_min(_SMALLEST_PROBABILITY) + hazard_t / n_tasks

        unit_curves = sinusoids.curve(unit_tasks, x_t[:, None]).mT  # (stream, 1, phase), of amplitude 1
        residuals = y_t - (amplitudes[:, None] * unit_curves).flatten(1)  # (stream, task)
        exponent = residuals.square() / (-2 * sinusoids.NOISE)
        likelihood = exponent.clamp_min(_SMALLEST_EXPONENT).exp()

        # Bayes' rule.
        joint = prior * likelihood
        evidence = joint.sum(1)
        posterior = joint / evidence[:, None]
        losses.append(log_normaliser - evidence.log())
    return torch.stack(losses, 1)


def _midpoints(low: float, high: float, n_cells: int) -> Tensor:
    """The centres (n_cells,) of equal cells that cover an interval."""
    return low + (high - low) * (torch.arange(n_cells) + 0.5) / n_cells
