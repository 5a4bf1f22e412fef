"""A classifier of deep features in which a class gains nothing by having more examples than the others.

1. Features are raised to a power, and scaled to unit length.
2. The directions in which the examples of a class differ are shrunk, as in linear discriminant analysis.
3. Ridge regression maps each class's mean to its one-hot label.

Noise adds spread / n to the squared length of a mean of n unit vectors. The ridge regression reads a longer mean as
a narrower class, and would give most queries to the class with the most examples. So the diagonal of the Gram matrix
is raised, until every mean has the noise that it would have in the smallest class.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SHRINKAGE = 1.5  # the identity's weight beside the within-class scatter, in squared distances of an example
_COMMON_WEIGHT = 0.5
_ROUNDING = 1e-9  # a scatter below this is rounding error


class Settings(NamedTuple):
    """The constants that depend on the network that made the features."""

    power: float
    ridge: float  # when it is large, a score is the mean cosine with a class's examples
    temperature: float  # the factor from scores to logits, until held-out examples correct it


class Discriminant(NamedTuple):
    """A fitted classifier."""

    power: float
    directions: Tensor  # (feature, direction), orthonormal
    shrink: Tensor  # (direction,): the share of each that is taken away
    means: Tensor  # (class, feature)
    coefficients: Tensor  # (class, class): from similarities with the means to scores

    def embed(self, features: Tensor) -> Tensor:
        """Unit vectors (row, feature), after steps 1 and 2."""
        return _whiten(_on_sphere(features, self.power), self.directions, self.shrink)

    def scores(self, embedded: Tensor) -> Tensor:
        """(row, class), from what `embed` returns."""
        return (embedded @ self.means.T + 1) @ self.coefficients  # the 1 is an intercept

    def likeness(self, embedded: Tensor) -> Tensor:
        """How much each row is like the nearest class, and not merely like every image: (row,)."""
        similarities = embedded @ self.means.T
        return similarities.amax(1) - _COMMON_WEIGHT * similarities.mean(1)


def fit(features: Tensor, labels: Tensor, settings: Settings) -> Discriminant:
    """Fit to features (row, feature) and labels (row,), among which is every class from 0 up."""
    one_hot = F.one_hot(labels).double()
    counts = one_hot.sum(0)
    averaging = (one_hot / counts).T  # (class, row)

    x = _on_sphere(features, settings.power)
    directions, shrink = _within_class_directions(x - (averaging @ x)[labels], len(labels) - len(counts))
    means = averaging @ _whiten(x, directions, shrink)

    spread = (1 - means.square().sum(1)) * counts / (counts - 1).clamp_min(1)
    missing_noise = spread * (1 / counts.min() - 1 / counts)
    gram = means @ means.T + 1 + torch.diag(settings.ridge + missing_noise)
    targets = torch.eye(len(counts), dtype=gram.dtype) - 1 / len(counts)
    targets *= 1 + settings.ridge  # or the scores would fade as the ridge grows
    return Discriminant(settings.power, directions, shrink, means, torch.linalg.solve(gram, targets))


def _on_sphere(features: Tensor, power: float) -> Tensor:
    return F.normalize(features.sign() * features.double().abs() ** power)


def _whiten(x: Tensor, directions: Tensor, shrink: Tensor) -> Tensor:
    return F.normalize(x - (x @ directions * shrink) @ directions.T)


def _within_class_directions(residuals: Tensor, n_free: int) -> tuple[Tensor, Tensor]:
    """(I + scatter / λ)^-½ as directions, and the share that it takes from each. `residuals` are (row, feature)."""
    few_rows = len(residuals) < residuals.shape[1]  # the smaller of the two products has the same eigenvalues
    values, vectors = torch.linalg.eigh(residuals @ residuals.T if few_rows else residuals.T @ residuals)
    values, vectors = values[values > _ROUNDING], vectors[:, values > _ROUNDING]
    directions = residuals.T @ vectors / values.sqrt() if few_rows else vectors
    lam = _SHRINKAGE * values.sum() / max(n_free, 1)
    return directions, 1 - (1 + values / lam).rsqrt()
