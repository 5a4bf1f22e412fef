"""The filter on a live stream, at a constant cost for each step."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.moca.filter import Filter, Learner, Step, filter_step, has_missing_label


class Mixture(NamedTuple):
    """A prediction, as the learner's own predictions (hypothesis, ...) and their weights (hypothesis,)."""

    weights: Tensor
    predictions: Tensor


class Online(Filter):
    """Filters one stream, a point at a time, and keeps only the `n_hypotheses` most probable run lengths.

    Inputs and labels are single points, with no axis for the stream. `learner` and `hazard` may be changed between
    steps. `generator` serves a learner whose prior is random. After an update, `run_length` is that point's likeliest
    one: it also reveals a switch that took several points to recognise.
    """

    def __init__(
        self,
        learner: Learner,
        hazard: float,
        n_hypotheses: int = 50,
        generator: torch.Generator | None = None,
        step: Step = filter_step,
    ):
        if not 0 <= hazard < 1:
            raise ValueError(f"The hazard must be at least 0 and below 1, not {hazard}.")
        if n_hypotheses < 2:
            raise ValueError(f"n_hypotheses must be at least 2, an old task and a new one, not {n_hypotheses}.")
        with torch.no_grad():
            super().__init__(learner, 1, hazard, generator or torch.Generator().manual_seed(0), step)
        self.n_hypotheses = n_hypotheses
        self.run_length = 0
        self._run_lengths = torch.zeros_like(self.log_belief[0], dtype=torch.long)

    @torch.no_grad()
    def predict(self, x: Tensor) -> Mixture:
        """Predict the label of the next point. It changes nothing."""
        predictive = self.learner.predict(self.states, x[None])
        return Mixture(self.log_prior(predictive)[0].exp(), predictive.predictions[0])

    @torch.no_grad()
    def update(self, x: Tensor, y: Tensor | None) -> float:
        """Take in the next point, and return the probability that it started a task, as the first does for certain.

        A point whose label is None or NaN moves the belief on, but teaches the learner nothing.
        """
        label = None if has_missing_label(x, y) or y is None else y[None]
        point = self.advance(self.learner.predict(self.states, x[None]), x[None], label)
        log_posterior = point.log_posterior[0]
        switch_probability = log_posterior.exp().where(self._run_lengths == 0, 0).sum()

        kept = log_posterior.argsort(descending=True)[: self.n_hypotheses - 1]  # leaves room for the new task
        run_lengths = self._run_lengths.index_select(0, kept)
        n_new = self.log_belief.shape[1] - len(log_posterior)  # 1, or 0 at a hazard of 0
        self._prune(kept, n_new)
        self._run_lengths = F.pad(run_lengths + 1, (n_new, 0))
        self.run_length = int(run_lengths[0])
        return switch_probability.item()

    def _prune(self, kept: Tensor, n_new: int) -> None:
        """Keep the new task, and these of the runs that went on. They share out the belief of the other runs."""
        new, old = self.log_belief[:, :n_new], self.log_belief[:, n_new:]
        shared_out = old.index_select(1, kept).log_softmax(1) + math.log1p(-self.hazard)
        self.log_belief = torch.cat([new, shared_out], 1)
        self.states = self.states.index_select(1, F.pad(kept + n_new, (n_new, 0)))
