"""The study's conditional neural process for two-class streams, and the rules that weigh its run lengths."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.datasets.streams import Stream
from fslkit.moca._layers import mlp
from fslkit.moca.filter import Guess, beliefs

SUMMARY = 64


class CNP(nn.Module):
    """Decodes an input beside a summary of its context: for each class, half the sum of its points' encodings.

    As in the study, the summary of an empty context is fresh Gaussian noise. The last four methods make it a
    `Learner` for the step-by-step filter; `forward` gives the same predictions for a whole stream at once.
    """

    def __init__(self, n_features: int = 20):
        super().__init__()
        self.encoder = mlp(n_features, 32, 64, SUMMARY // 2)
        self.decoder = mlp(n_features + SUMMARY, 32, 64, 32, 2)

    def forward(self, stream: Stream, t: Tensor, run_length: Tensor, generator: torch.Generator) -> Tensor:
        """log p(y_t | x_t, the `run_length` points before t) for a list of such pairs. Returns (pair, 2).

        A summary is a sum, so that of any window is a difference of two prefix sums. The decoder's first layer is
        linear, so it can be applied to the prefix sums before they are paired.
        """
        first, rest = self.decoder[0], self.decoder[1:]
        from_x, from_summary = first.get_parameter("weight").split([stream.x.shape[1], SUMMARY], 1)
        prefix = F.pad(self._summaries(stream.x, stream.y).cumsum(0), (0, 0, 1, -1)) @ from_summary.T
        noise = torch.randn(len(prefix), SUMMARY, generator=generator).to(prefix) @ from_summary.T
        own = F.linear(stream.x, from_x, first.get_parameter("bias")) + prefix
        starts = torch.cat([prefix, prefix - noise])  # an empty window reads the second half, which leaves the noise
        hidden = own.index_select(0, t) - starts.index_select(0, t - run_length + len(prefix) * (run_length == 0))
        return rest(hidden).log_softmax(-1)

    def _summaries(self, x: Tensor, y: Tensor) -> Tensor:
        """Each point's own term of the summary: (point, 64)."""
        return (F.one_hot(y, 2)[..., None] * self.encoder(x)[:, None] / 2).flatten(1)

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """A state is a summary, then the noise that stands in for it while it is empty."""
        noise = torch.randn(n_streams, 1, SUMMARY, generator=generator).to(next(self.parameters()))
        return F.pad(noise, (SUMMARY, 0))

    def predict(self, states: Tensor, x: Tensor) -> Guess:
        summary, noise = states.chunk(2, -1)
        inputs = torch.cat([x[:, None].expand(-1, states.shape[1], -1), summary + noise], -1)
        return Guess(self.decoder(inputs).log_softmax(-1), states)

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        return predictions.take_along_dim(y[:, None, None], -1)[..., 0]

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return F.pad(states[..., :SUMMARY] + self._summaries(x, y)[:, None], (0, SUMMARY))


class Classified(NamedTuple):
    """A stream's predictions, each made before its own label was seen."""

    log_probabilities: Tensor  # (t, 2)
    log_belief: Tensor | None  # (t, run_length), after seeing y_t; None for a rule that holds no belief of its own


def classify(cnp: CNP, stream: Stream, rule: float | str, generator: torch.Generator) -> Classified:
    """Predict every point of a stream from the points before it.

    `rule` is a hazard for MOCA; "uniform" for equal weight on every run length; "everything" for all earlier
    points; "window_5" for the last five, and so on; or "oracle" for the earlier points of the true task.
    """
    n, device = len(stream.y), stream.y.device
    steps = torch.arange(n, device=device)
    if isinstance(rule, str) and rule != "uniform":
        if rule.startswith("window_"):
            run_length = steps.clamp(max=int(rule.removeprefix("window_")))
        else:
            run_length = {"everything": steps, "oracle": stream.run_length}[rule]
        return Classified(cnp(stream, steps, run_length, generator), None)

    t, run_length = torch.tril_indices(n, n, device=device)
    pairs = cnp(stream, t, run_length, generator)
    table = pairs.new_zeros(n, n, 2).index_put((t, run_length), pairs)
    if rule == "uniform":
        before, after = (pairs.new_ones(n, n).tril() / (steps[:, None] + 1)).log(), None
    else:
        before, after = beliefs(table[steps, :, stream.y], float(rule))
    return Classified((before[..., None] + table).logsumexp(1), after)
