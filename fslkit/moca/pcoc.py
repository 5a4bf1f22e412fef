"""PCOC (Harrison, Sharma, Finn and Pavone, 2020): Bayesian Gaussian discriminant analysis on learned features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.moca.filter import Guess


class PCOC(nn.Module):
    """A `Learner` in which features z = φ(x) scatter around their class's unknown mean, with variance `noise`.

    It models its inputs, so the filter can notice a switch before the label arrives. `encoder` maps inputs
    (stream, ...) to features (stream, n_features), and labels are class numbers (stream,). A state holds, for each
    class, a weighted sum q, its precision Λ and a count α. The encoder, q₀ and Λ₀ are learned. α₀ is `count`, whose
    default is large enough to keep the classes equally likely.
    """

    def __init__(self, encoder: nn.Module, n_features: int, n_way: int, noise: float = 0.05, count: float = 2e4):
        super().__init__()
        self.encoder, self.noise, self.count = encoder, noise, count
        self.q = nn.Parameter(torch.zeros(n_way, n_features))
        self.log_precision = nn.Parameter(torch.zeros(n_way, 1))

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        state = F.pad(torch.cat([self.q, self.log_precision.exp()], 1), (0, 1), value=self.count)
        return state.flatten().expand(n_streams, 1, -1)

    def predict(self, states: Tensor, x: Tensor) -> Guess:
        """Predictions are log-probabilities (stream, run_length, n_way)."""
        q, precision, count = states.unflatten(2, (len(self.q), -1)).split([self.q.shape[1], 1, 1], -1)
        z, variance = self.encoder(x)[:, None, None], 1 / precision + self.noise
        density = -0.5 * ((z - q / precision).square() / variance + (2 * math.pi * variance).log()).sum(-1)
        joint = count[..., 0].log().log_softmax(-1) + density
        return Guess(joint.log_softmax(-1), states, joint.logsumexp(-1))

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        return predictions.take_along_dim(y[:, None, None], -1)[..., 0]

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        step = F.pad(F.pad(self.encoder(x), (0, 1), value=1.0) / self.noise, (0, 1), value=1.0)  # for q, Λ and α
        return states + (F.one_hot(y, len(self.q))[..., None] * step[:, None]).flatten(1)[:, None]


def image_encoder(width: int = 32) -> nn.Sequential:
    """The paper's four blocks, from drawings (image, 1, 28, 28) to features (image, width)."""
    layers: list[nn.Module] = []
    for n_in in (1, width, width):  # pooling before the ReLU gives the same result for a quarter of the work
        layers += [nn.Conv2d(n_in, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.MaxPool2d(2), nn.ReLU()]
    encoder = nn.Sequential(*layers, nn.Conv2d(width, width, 3, padding=1), nn.MaxPool2d(2), nn.Flatten())
    return encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
