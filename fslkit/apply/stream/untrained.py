"""PCOC for a table's own columns, with no training and no known scale.

The features are the columns themselves. A state holds only the count, mean and scatter of its rows, so the prior can be
set afresh at each row, from the rows so far. The noise is unknown too, which turns each Gaussian into a Student's t.
All tensors are float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import StudentT

from fslkit.apply.stream import pruned as _pruned
from fslkit.apply.stream.rows import N_WARM_UP
from fslkit.moca.filter import Guess

N_HYPOTHESES = 50
PRIOR_ROWS = 4.0  # the rows of evidence that the prior on the noise is worth


class Outcome(NamedTuple):
    """What is known of one row."""

    prediction: int  # the likeliest class
    probability: float
    switch_probability: float
    run_length: int
    best_run: int  # what `_pruned.switches` needs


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
class Classification:
    """Gaussian classes with independent features. A state holds each class's n, mean and scatter of x.

    In standard units, the prior gives half of a feature's variance to the class means and half to the noise. Classes
    are numbered as they first appear, and only those met so far, and one more, are possible.
    """

    centre: Tensor  # (feature,)
    spread: Tensor
    n_classes: int
    n_met: int

    def prior(self, n_streams: int, generator: torch.Generator | None = None) -> Tensor:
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


def classify(x: Tensor, y: Tensor, hazard: float) -> Iterator[Outcome]:
    """The outcome for each row of x (row, feature) and y (row,).

    Classes are numbered as they first appear, and -1 marks a missing one, in the input and in the output.
    """
    inputs, n_classes, n_met, n_seen = Scale.empty(x.shape[1]), int(y.max()) + 1, 0, 0
    prior = Classification(inputs.mean, inputs.spread(), n_classes, n_met).prior(1)
    hypotheses = _pruned.start(prior)
    for x_t, y_t in zip(_from_first_value(x), y[:, None], strict=True):
        inputs = inputs.add(x_t)
        x_t = torch.where(x_t.isnan(), inputs.mean, x_t)[None]
        learner = Classification(inputs.mean, inputs.spread(), n_classes, n_met)
        predictions, states, log_x = learner.predict(hypotheses.states, x_t)
        hypotheses = _pruned.condition(hypotheses, log_x, states)
        chances = (hypotheses.log_belief[0].exp() @ predictions[0].exp())[:n_met]
        guess, chance = (int(chances.argmax()), chances.max().item()) if n_met else (-1, np.nan)

        known = bool(y_t >= 0)
        if known:
            log_y = learner.log_likelihood(predictions, y_t)
            hypotheses = _pruned.condition(hypotheses, log_y, learner.update(states, x_t, y_t))
        switch = hypotheses.switch_probability().item() * (n_seen >= N_WARM_UP)
        yield Outcome(guess, chance, switch, int(hypotheses.likeliest_run()), int(hypotheses.best_run()))

        n_met, n_seen = max(n_met, int(y_t) + 1), n_seen + known
        hazards = prior.new_tensor([hazard if n_seen >= N_WARM_UP else 0.0])
        hypotheses = _pruned.advance(hypotheses, prior, hazards, N_HYPOTHESES)


def _from_first_value(x: Tensor) -> Tensor:
    """Shift each column (row, feature) that opens with a gap so that its first value is 0, which the gap counts as."""
    first = x.gather(0, x.isnan().int().argmin(0, keepdim=True))
    return torch.where(x[:1].isnan(), x - first, x)
