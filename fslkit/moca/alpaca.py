"""ALPaCA (Harrison, Sharma and Pavone, 2018): Bayesian linear regression on learned features."""

import math

import torch
from torch import Tensor, nn

from fslkit.moca.filter import Guess


class ALPaCA(nn.Module):
    """A `Learner` for y = Kᵀφ(x) + noise, whose prior over K has mean C₀Q₀ and row covariance C₀.

    `encoder` maps inputs (stream, ...) to features φ (stream, n_features). Labels are (stream, n_outputs), and `noise`
    is their variance. A state is the matrix [C | Q], flattened. The encoder, Q₀ and C₀ are learned, and C₀ starts at
    spread² · I. Start it broad: a learner that is too sure of itself learns to stop adapting instead.
    """

    def __init__(
        self, encoder: nn.Module, n_features: int, n_outputs: int = 1, noise: float = 0.05, spread: float = 1.0
    ):
        super().__init__()
        self.encoder, self.noise = encoder, noise
        self.root = nn.Parameter(spread * torch.eye(n_features))  # C₀ = root · rootᵀ, so it stays positive
        self.q = nn.Parameter(torch.zeros(n_features, n_outputs))

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        return torch.cat([self.root @ self.root.T, self.q], 1).flatten().expand(n_streams, 1, -1)

    def predict(self, states: Tensor, x: Tensor) -> Guess:
        """Predictions are (stream, run_length, n_outputs, 2): the mean (CQ)ᵀφ and the variance (1 + φᵀCφ) · noise."""
        c, q = self._unpack(states)
        phi = self.encoder(x)[:, None, :, None]
        c_phi = c @ phi
        mean, variance = (q * c_phi).sum(2), (1 + (phi * c_phi).sum(2)) * self.noise
        return Guess(torch.stack([mean, variance.expand_as(mean)], -1), states)

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        mean, variance = predictions.unbind(-1)
        return -0.5 * ((y[:, None] - mean).square() / variance + (2 * math.pi * variance).log()).sum(-1)

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        c, q = self._unpack(states)
        phi = self.encoder(x)[:, None, :, None]
        c_phi = c @ phi
        c = c - c_phi * c_phi.mT / (1 + (phi * c_phi).sum(2, keepdim=True))
        return torch.cat([c, q + phi * y[:, None, None]], -1).flatten(2)

    def _unpack(self, states: Tensor) -> list[Tensor]:
        return states.unflatten(2, (len(self.q), -1)).split(list(self.q.shape), -1)
