"""ALPaCA and PCOC for a table's own columns, with no training and no known scale.

The features are the columns themselves. A state holds only the count, mean and scatter of its rows, so the prior can be
set afresh at each row, from the rows so far. The noise is unknown too, which turns each Gaussian into a Student's t.
All tensors are float64.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import optimize, special
from torch import Tensor
from torch.distributions import StudentT

from fslkit.moca.filter import Guess
from fslkit.moca.online import Mixture, Online

N_WARM_UP = 5  # targets that must be seen before a switch is considered, since they set the first scale
PRIOR_ROWS = 4.0  # the rows of evidence that the prior on the noise is worth


class Scale(NamedTuple):
    """The running count, mean and scatter of some columns, each (column,), by Welford's rule."""

    n: Tensor
    mean: Tensor
    scatter: Tensor

    @staticmethod
    def empty(n_columns: int) -> "Scale":
        return Scale(*torch.zeros(3, n_columns, dtype=torch.float64))

    def add(self, row: Tensor) -> "Scale":
        """Take in a row, in which NaN marks a missing value."""
        n, gap = self.n + ~row.isnan(), (row - self.mean).nan_to_num()
        mean = self.mean + gap / n.clamp_min(1)
        return Scale(n, mean, self.scatter + gap * (row - mean).nan_to_num())

    def spread(self) -> Tensor:
        """The standard deviation. A column that has not varied yet gets a tiny one, just above its rounding error."""
        return (self.scatter / self.n.clamp_min(1)).sqrt().maximum(1e-13 * self.mean.abs() + 1e-100)


@dataclass(frozen=True)
class Regression:
    """Bayesian linear regression. A state is n, then the mean and the scatter matrix of the rows [x, y].

    In standard units, the intercept has a prior deviation of 2 and each slope of 1. `noise` is the prior's guess of the
    noise, in the units of y.
    """

    centre: Tensor  # (feature + 1,), the last being y's
    spread: Tensor
    noise: float

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        return self.centre.new_zeros(n_streams, 1, 1 + len(self.centre) + len(self.centre) ** 2)

    def predict(self, states: Tensor, x: Tensor) -> Guess:
        """Predictions are (stream, run_length, 3): the degrees of freedom, centre and scale of a Student's t."""
        n, mean, scatter = self._unpack(states)
        mean = F.pad((mean - self.centre) / self.spread, (1, 0), value=1.0)
        scatter = F.pad(scatter / self.spread / self.spread[:, None], (1, 0, 1, 0))
        sums = scatter + n[..., None] * mean[..., None] * mean[..., None, :]  # of the products of [1, x, y]
        phi = F.pad((x - self.centre[:-1]) / self.spread[:-1], (1, 0), value=1.0)[:, None].expand_as(mean[..., :-1])
        q, noise = sums[..., :-1, -1], (self.noise / self.spread[-1]) ** 2
        prior_precision = noise * F.pad(torch.ones_like(x[0]), (1, 0), value=1 / 4).diag()
        c_phi, c_q = torch.linalg.solve(prior_precision + sums[..., :-1, :-1], torch.stack([phi, q], -1)).unbind(-1)
        residual, freedom = (sums[..., -1, -1] - (q * c_q).sum(-1)).clamp_min(0), PRIOR_ROWS + n[..., 0]
        variance = (PRIOR_ROWS * noise + residual) / freedom * (1 + (phi * c_phi).sum(-1))
        centre = self.centre[-1] + self.spread[-1] * (phi * c_q).sum(-1)
        return Guess(torch.stack([freedom, centre, self.spread[-1] * variance.sqrt()], -1), states)

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        freedom, centre, scale = predictions.unbind(-1)
        return StudentT(freedom, centre, scale, validate_args=False).log_prob(y[:, None])

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        n, mean, scatter = self._unpack(states)
        gap = torch.cat([x, y[:, None]], 1)[:, None] - mean
        scatter = scatter + (n / (n + 1) * gap)[..., None] * gap[..., None, :]
        return torch.cat([n + 1, mean + gap / (n + 1), scatter.flatten(2)], -1)

    def _unpack(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = len(self.centre)
        n, mean, scatter = states.split([1, size, size**2], -1)
        return n, mean, scatter.unflatten(-1, (size, size))


@dataclass(frozen=True)
class Classification:
    """Gaussian classes with independent features. A state holds each class's n, mean and scatter of x.

    In standard units, the prior gives half of a feature's variance to the class means and half to the noise. Classes
    are numbered as they first appear, and only those met so far, and one more, are possible.
    """

    centre: Tensor  # (feature,)
    spread: Tensor
    n_classes: int
    n_met: int

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        return self.centre.new_zeros(n_streams, 1, (self.n_classes + 1) * (1 + 2 * len(self.centre)))

    def predict(self, states: Tensor, x: Tensor) -> Guess:
        """Predictions are log-probabilities (stream, run_length, n_met + 1)."""
        n, mean, scatter = (part[:, :, : self.n_met + 1] for part in self._unpack(states))
        mean, z = (mean - self.centre) / self.spread, (x - self.centre) / self.spread
        residual = (scatter / self.spread**2 + n / (n + 1) * mean**2).sum(2, keepdim=True)
        freedom = PRIOR_ROWS + n.sum(2, keepdim=True)
        variance = (PRIOR_ROWS / 2 + residual) / freedom * (1 + 1 / (n + 1))
        density = StudentT(freedom, n / (n + 1) * mean, variance.sqrt(), validate_args=False).log_prob(z[:, None, None])
        varies = self.spread > 1e-12 * self.centre.abs() + 1e-99  # a constant column would only reward long runs
        prior_counts = F.pad(x.new_ones(self.n_met), (0, 1), value=0.1)
        joint = (n[..., 0] + prior_counts).log().log_softmax(-1) + (density * varies).sum(-1)
        return Guess(joint.log_softmax(-1), states, joint.logsumexp(-1))

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        return predictions.take_along_dim(y[:, None, None], -1)[..., 0]

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        n, mean, scatter = self._unpack(states)
        member = F.one_hot(y, self.n_classes + 1)[:, None, :, None]
        gap = member * (x[:, None, None] - mean)
        return torch.cat([n + member, mean + gap / (n + 1), scatter + n / (n + 1) * gap**2], -1).flatten(2)

    def _unpack(self, states: Tensor) -> list[Tensor]:
        return states.unflatten(2, (self.n_classes + 1, -1)).split([1, *[len(self.centre)] * 2], -1)


def regress(x: Tensor, y: Tensor, hazard: float) -> Iterator[tuple[float, float, float, float, int]]:
    """For each row of x (row, feature) and y (row,): the median, its 95% interval, P(switch) and run length.

    NaN marks a missing value, in the input and in the output. A missing feature counts as its mean so far.
    """
    inputs, targets = Scale.empty(x.shape[1]), Scale.empty(1)
    errors: deque[float] = deque(maxlen=50)
    online = Online(Regression(x.new_zeros(x.shape[1] + 1), x.new_ones(x.shape[1] + 1), 1.0), hazard)
    for x_t, y_t in zip(_from_first_value(x), y, strict=True):
        inputs, n_seen, spread = inputs.add(x_t), int(targets.n), targets.spread()
        x_t = torch.where(x_t.isnan(), inputs.mean, x_t)
        typical = np.quantile(errors, 0.68) if errors else spread.item()  # unmoved by the few large errors at a switch
        noise = float(np.clip(typical, 1e-4 * spread.item(), spread.item()))
        online.learner = Regression(torch.cat([inputs.mean, targets.mean]), torch.cat([inputs.spread(), spread]), noise)
        low, median, high = _quantiles(online.predict(x_t), [0.025, 0.5, 0.975]) if n_seen else [np.nan] * 3

        known = not y_t.isnan()
        online.hazard = hazard if n_seen + known >= N_WARM_UP else 0.0
        switch = online.update(x_t, y_t if known else None)
        targets = targets.add(y_t[None])
        if known and n_seen:
            errors.append(abs(y_t.item() - median))
        if n_seen < N_WARM_UP:
            low, high, switch = np.nan, np.nan, 0.0
        yield median, low, high, switch, online.run_length


def classify(x: Tensor, y: Tensor, hazard: float) -> Iterator[tuple[int, float, float, int]]:
    """For each row of x (row, feature) and y (row,): the likeliest class, its probability, P(switch) and run length.

    Classes are numbered as they first appear, and -1 marks a missing one, in the input and in the output.
    """
    inputs, n_classes, n_met, n_seen = Scale.empty(x.shape[1]), int(y.max()) + 1, 0, 0
    online = Online(Classification(inputs.mean, inputs.spread(), n_classes, n_met), hazard)
    for x_t, y_t in zip(_from_first_value(x), y, strict=True):
        inputs = inputs.add(x_t)
        x_t = torch.where(x_t.isnan(), inputs.mean, x_t)
        online.learner = Classification(inputs.mean, inputs.spread(), n_classes, n_met)
        weights, predictions = online.predict(x_t)
        chances = (weights @ predictions.exp())[:n_met]

        known = bool(y_t >= 0)
        online.hazard = hazard if n_seen + known >= N_WARM_UP else 0.0
        switch = online.update(x_t, y_t if known else None) * (n_seen >= N_WARM_UP)
        guess, chance = (int(chances.argmax()), chances.max().item()) if n_met else (-1, np.nan)
        yield guess, chance, switch, online.run_length
        n_met, n_seen = max(n_met, int(y_t) + 1), n_seen + known


def _from_first_value(x: Tensor) -> Tensor:
    """Shift each column (row, feature) that opens with a gap so that its first value is 0, which the gap counts as."""
    first = x.gather(0, x.isnan().int().argmin(0, keepdim=True))
    return torch.where(x[:1].isnan(), x - first, x)


def _quantiles(mixture: Mixture, levels: list[float]) -> list[float]:
    """Of a mixture of Student's t. The search runs in the units of its heaviest part."""
    weights, (freedom, centre, scale) = mixture.weights.numpy(), mixture.predictions.numpy().T
    origin, unit = centre[weights.argmax()], scale[weights.argmax()]
    centre, scale = (centre - origin) / unit, scale / unit

    def excess(value: float, level: float) -> float:
        return weights @ special.stdtr(freedom, (value - centre) / scale) - level

    ends = (centre - 4 * scale).min(), (centre + 4 * scale).max()  # every part has over 98% of its mass inside
    return [origin + unit * optimize.brentq(excess, *ends, args=(level,), xtol=1e-9) for level in levels]
