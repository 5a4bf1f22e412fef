"""For the switching sinusoid: the paper's encoder, and the best that any learner could do."""

import math

import torch
from torch import Tensor, nn

from fslkit.datasets import sinusoids
from fslkit.moca._layers import mlp


def curve_encoder(n_features: int) -> nn.Sequential:
    """From inputs (..., 1) to features (..., n_features) between -1 and 1. Its first ReLUs bend all along x."""
    encoder = nn.Sequential(*mlp(1, 128, 128, n_features), nn.Tanh())
    weight, bias, *_ = encoder.parameters()
    weight.data /= 3
    bias.data = -weight.data[:, 0] * torch.empty(128).uniform_(*sinusoids.INPUT)
    return encoder


def bayes_losses(x: Tensor, y: Tensor, hazard: Tensor | float) -> Tensor:
    """-log p(y_t | x_t and all earlier points) as (stream, t), under the true prior over tasks.

    The task is a Markov chain, so the exact filter is a posterior over a fine grid of tasks, which is mixed with the
    prior before each point. A `hazard` (stream, t) of 1 at the true switches, and 0 elsewhere, gives the oracle. A
    hazard of 1 everywhere never adapts.
    """
    sizes = {sinusoids.AMPLITUDE: 64, sinusoids.FREQUENCY: 1, sinusoids.PHASE: 128}
    grid = torch.cartesian_prod(*(low + (high - low) * (torch.arange(n) + 0.5) / n for (low, high), n in sizes.items()))
    grid, hazard = grid.to(x), torch.as_tensor(hazard).to(x).expand(x.shape[:2])
    posterior, losses = x.new_full((len(x), len(grid)), 1 / len(grid)), []
    for x_t, y_t, hazard_t in zip(x.unbind(1), y.unbind(1), hazard.split(1, 1), strict=True):
        errors = y_t - sinusoids.curve(grid, x_t[:, None])[..., 0]
        density = (errors.square() / (-2 * sinusoids.NOISE)).clamp_min(-30).exp()  # the floor keeps it all above 0
        joint = ((1 - hazard_t) * posterior.clamp_min(1e-20) + hazard_t / len(grid)) * density
        posterior = joint / joint.sum(1, keepdim=True)
        losses.append(0.5 * math.log(2 * math.pi * sinusoids.NOISE) - joint.sum(1).log())
    return torch.stack(losses, 1)
