"""PCOC (Harrison, Sharma, Finn and Pavone, 2020): Bayesian Gaussian discriminant analysis on learned features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.moca.filter import Predictive
from fslkit.moca.layers import ModuleWithSettings, with_width


class PCOC(ModuleWithSettings):
    """A `Learner` in which features z = φ(x) scatter around their class's unknown mean, with variance `noise`.

    It models its inputs, so the filter can notice a switch before the label arrives. `encoder` maps inputs
    (stream, ...) to features (stream, n_features), and labels are class numbers (stream,).

    A state holds q, Λ and α for each class. The posterior over the class's mean is a Gaussian with mean q/Λ and
    precision Λ, and that over the classes' frequencies is a Dirichlet with counts α. The encoder, q₀ and Λ₀ are
    learned. α₀ is `count`, whose default is large enough to keep the classes equally likely.
    """

    settings = ("noise", "count")

    def __init__(self, encoder: nn.Module, n_features: int, n_way: int, noise: float = 0.05, count: float = 2e4):
        super().__init__()
        self.encoder = encoder
        self.noise = noise
        self.count = count
        self.q = nn.Parameter(torch.zeros(n_way, n_features))
        self.log_precision = nn.Parameter(torch.zeros(n_way, 1))

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """[q₀ | Λ₀ | α₀] for each class, as (stream, 1, state)."""
        gaussians = torch.cat([self.q, self.log_precision.exp()], 1)
        state = F.pad(gaussians, (0, 1), value=self.count)
        return state.flatten().expand(n_streams, 1, -1)

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are log-probabilities (stream, run_length, n_way)."""
        n_way, n_features = self.q.shape
        q, precision, count = states.unflatten(2, (n_way, -1)).split([n_features, 1, 1], -1)
        z = with_width(self.encoder(x), n_features, "encoded input", "n_features")[:, None, None]

        # Each class's posterior predictive is p(z | y) = N(q/Λ, 1/Λ + noise).
        variance = 1 / precision + self.noise
        squared_distance = (z - q / precision).square().sum(-1, keepdim=True)
        log_density = -0.5 * (squared_distance / variance + n_features * (2 * math.pi * variance).log())[..., 0]

        # Bayes' rule, with p(y) ∝ α.
        log_class_prior = count[..., 0].log().log_softmax(-1)
        log_joint = log_class_prior + log_density
        return Predictive(log_joint.log_softmax(-1), states, log_x=log_joint.logsumexp(-1))

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The log-probability of the true class y (stream,), as (stream, run_length)."""
        if y.ndim != 1:
            raise ValueError(f"Each point's label must be one class number, but has the shape {tuple(y.shape[1:])}.")
        return predictions.take_along_dim(y.long()[:, None, None], -1)[..., 0]

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """For the class y alone: q ← q + z/noise, Λ ← Λ + 1/noise and α ← α + 1."""
        z_and_one = F.pad(self.encoder(x), (0, 1), value=1.0)
        increment = F.pad(z_and_one / self.noise, (0, 1), value=1.0)
        by_class = F.one_hot(y.long(), len(self.q))[..., None] * increment[:, None]  # (stream, n_way, n_features + 2)
        return states + by_class.flatten(1)[:, None]
