"""The study's conditional neural process for two-class streams, and the rules that weigh its run lengths."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.datasets.streams import Stream, stack
from fslkit.moca.filter import Predictive, Step, beliefs, filter_step
from fslkit.moca.layers import mlp

SUMMARY = 64  # the width of a context's summary: 32 numbers for each of the two classes


class CNP(nn.Module):
    """Decodes an input beside a summary of its context: for each class, half the sum of its points' encodings.

    As in the study, the summary of an empty context is fresh Gaussian noise. The last four methods make it a
    `Learner` for the step-by-step filter; `forward` gives the same predictions for whole streams at once.
    """

    def __init__(self, n_features: int = 20):
        super().__init__()
        self.encoder = mlp(n_features, 32, 64, SUMMARY // 2)
        self.decoder = mlp(n_features + SUMMARY, 32, 64, 32, 2)

    def forward(self, stream: Stream, t: Tensor, run_length: Tensor, generator: torch.Generator) -> Tensor:
        """log p(y_t | x_t, the `run_length` points before t) for a list of such pairs. Returns (stream, pair, 2).

        A summary is a sum, so that of any window is a difference of two prefix sums. The decoder's first layer is
        linear, so it can be applied to the prefix sums before they are paired.
        """
        n_steps, n_features = stream.x.shape[-2:]
        first_layer, later_layers = self.decoder[0], self.decoder[1:]
        x_weight, summary_weight = first_layer.get_parameter("weight").split([n_features, SUMMARY], 1)

        # Row t of `prefix` sums the points before t. It and the noise go through the first layer here.
        prefix = F.pad(self._summaries(stream.x, stream.y).cumsum(-2), (0, 0, 1, -1)) @ summary_weight.T
        noise = torch.randn(*stream.y.shape, SUMMARY, generator=generator).to(prefix) @ summary_weight.T

        # A window is its end minus its start. An empty one reads the second half of `starts`, which leaves the noise.
        ends = F.linear(stream.x, x_weight, first_layer.get_parameter("bias")) + prefix
        starts = torch.cat([prefix, prefix - noise], -2)
        start_index = t - run_length + n_steps * (run_length == 0)
        hidden = _rows(ends, t) - _rows(starts, start_index)
        return later_layers(hidden).log_softmax(-1)

    def _summaries(self, x: Tensor, y: Tensor) -> Tensor:
        """Each point's own term of the summary (..., 64): half its encoding in its class's place, and 0 elsewhere."""
        by_class = F.one_hot(y.long(), 2)[..., None] * self.encoder(x)[..., None, :]
        return (by_class / 2).flatten(-2)

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """A state is a summary, then the noise that stands in for it while it is empty: (stream, 1, 2 · 64)."""
        noise = torch.randn(n_streams, 1, SUMMARY, generator=generator).to(next(self.parameters()))
        return F.pad(noise, (SUMMARY, 0))

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are log-probabilities (stream, run_length, 2)."""
        summary, noise = states.chunk(2, -1)
        x = x[:, None].expand(-1, states.shape[1], -1)  # once for each run length
        logits = self.decoder(torch.cat([x, summary + noise], -1))
        return Predictive(logits.log_softmax(-1), states)

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The log-probability of the true class y (stream,), as (stream, run_length)."""
        return predictions.take_along_dim(y.long()[:, None, None], -1)[..., 0]

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Add the point to every summary. None is empty now, so the noise becomes 0."""
        summary = states[..., :SUMMARY] + self._summaries(x, y)[:, None]
        return F.pad(summary, (0, SUMMARY))


class Classified(NamedTuple):
    """A stream's predictions, each made before its own label was seen."""

    log_probabilities: Tensor  # (..., t, 2)
    log_belief: Tensor | None  # (..., t, run_length), after seeing y_t; None for a rule that holds no belief of its own


def classify(
    cnp: CNP, stream: Stream, rule: float | str, generator: torch.Generator, step: Step = filter_step
) -> Classified:
    """Predict every point of a stream (t, ...), or of a batch of them (stream, t, ...), from the points before it.

    `rule` is a hazard for MOCA, as 0.1 or "hazard_0.1"; "uniform" for equal weight on every run length; "everything"
    for all earlier points; "window_5" for the last five, and so on; or "oracle" for the true task's earlier points.
    """
    if stream.y.ndim == 1:
        log_probabilities, log_belief = classify(cnp, stack([stream]), rule, generator, step)
        return Classified(log_probabilities[0], None if log_belief is None else log_belief[0])
    n_steps = stream.y.shape[1]
    steps = torch.arange(n_steps, device=stream.y.device)
    name = str(rule)

    # These rules choose one run length for each step.
    if name.startswith("window_"):
        return Classified(cnp(stream, steps, steps.clamp(max=int(name.removeprefix("window_"))), generator), None)
    if name in ("everything", "oracle"):
        return Classified(cnp(stream, steps, stream.run_length if name == "oracle" else steps, generator), None)

    # The others mix the predictions of every run length up to t.
    t, run_length = torch.tril_indices(n_steps, n_steps, device=steps.device)
    log_predictive = cnp(stream, t, run_length, generator)

    def square(by_pair: Tensor) -> Tensor:
        """From (..., pair) to (..., t, run_length), with -inf where the run length exceeds t."""
        empty = by_pair.new_full((*by_pair.shape[:-1], n_steps**2), -math.inf)
        return empty.index_copy(-1, t * n_steps + run_length, by_pair).unflatten(-1, (n_steps, n_steps))

    if name == "uniform":
        log_prior, log_belief = -(t + 1).to(log_predictive).log(), None
    else:
        hazard = float(rule.removeprefix("hazard_") if isinstance(rule, str) else rule)
        log_y = log_predictive.take_along_dim(stream.y[:, t, None], 2)[..., 0]
        log_prior, log_posterior = beliefs(log_y, n_steps, hazard, step)
        log_belief = square(log_posterior)
    log_joint = square(log_prior[..., None, :] + log_predictive.mT)  # (stream, 2, t, run_length)
    return Classified(log_joint.logsumexp(3).mT, log_belief)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """The rows `index` (pair,) or (stream, pair) of each stream's table (stream, row, width)."""
    n_streams, n_rows, width = table.shape
    first_rows = n_rows * torch.arange(n_streams, device=table.device)[:, None]
    return table.flatten(0, 1).index_select(0, (first_rows + index).flatten()).view(n_streams, -1, width)
