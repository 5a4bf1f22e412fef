"""ALPaCA (Harrison, Sharma and Pavone, 2018): Bayesian linear regression on learned features."""

import math

import torch
from torch import Tensor, nn

from fslkit.moca.filter import Predictive
from fslkit.moca.layers import ModuleWithSettings, with_width


class ALPaCA(ModuleWithSettings):
    """A `Learner` for y = Kᵀφ(x) + noise, whose prior over K has mean C₀Q₀ and row covariance C₀.

    `encoder` maps inputs (stream, ...) to features φ (stream, n_features). Labels are (stream, n_outputs), and `noise`
    is their variance. The posterior has mean CQ and row covariance C, which is the paper's Λ⁻¹. A state is the matrix
    [C | Q], flattened.

    The encoder, Q₀ and C₀ are learned, and C₀ starts at spread² · I. Start it broad: a learner that is too sure of
    itself learns to stop adapting instead.
    """

    settings = ("noise",)

    def __init__(
        self, encoder: nn.Module, n_features: int, n_outputs: int = 1, noise: float = 0.05, spread: float = 1.0
    ):
        super().__init__()
        self.encoder = encoder
        self.noise = noise
        self.root = nn.Parameter(spread * torch.eye(n_features))  # C₀ = root · rootᵀ, so it stays positive
        self.q = nn.Parameter(torch.zeros(n_features, n_outputs))

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """[C₀ | Q₀] as (stream, 1, state)."""
        covariance = self.root @ self.root.T
        return torch.cat([covariance, self.q], 1).flatten().expand(n_streams, 1, -1)

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are (stream, run_length, n_outputs, 2): the mean (CQ)ᵀφ and the variance (1 + φᵀCφ) · noise."""
        covariance, q = self._unpack(states)
        phi = self._features(x)
        c_phi = covariance @ phi
        mean = (q * c_phi).sum(2)
        variance = (1 + (phi * c_phi).sum(2)) * self.noise
        return Predictive(torch.stack([mean, variance.expand_as(mean)], -1), states)

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The Gaussian log density of y (stream, n_outputs), as (stream, run_length)."""
        mean, variance = predictions.unbind(-1)
        squared_error = (self._labels(y)[:, None] - mean).square()
        return -0.5 * (squared_error / variance + (2 * math.pi * variance).log()).sum(-1)

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """C ← C - Cφ(Cφ)ᵀ / (1 + φᵀCφ), by the Sherman-Morrison formula, and Q ← Q + φyᵀ."""
        covariance, q = self._unpack(states)
        phi = self._features(x)
        c_phi = covariance @ phi
        covariance = covariance - c_phi * c_phi.mT / (1 + (phi * c_phi).sum(2, keepdim=True))
        q = q + phi * self._labels(y)[:, None, None]
        return torch.cat([covariance, q], -1).flatten(2)

    def _features(self, x: Tensor) -> Tensor:
        """φ as a column, (stream, 1, n_features, 1)."""
        return with_width(self.encoder(x), len(self.q), "encoded input", "n_features")[:, None, :, None]

    def _labels(self, y: Tensor) -> Tensor:
        return with_width(y, self.q.shape[1], "label", "n_outputs")

    def _unpack(self, states: Tensor) -> list[Tensor]:
        """C (stream, run_length, n_features, n_features) and Q (stream, run_length, n_features, n_outputs)."""
        n_features, n_outputs = self.q.shape
        return states.unflatten(2, (n_features, -1)).split([n_features, n_outputs], -1)
