"""The filter on a live stream, at a constant cost for each step."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.moca.filter import Filter, Learner, Step, check_bound, check_inputs, filter_step, has_missing_label


class Mixture(NamedTuple):
    """A prediction, as the learner's own predictions (hypothesis, ...) and their weights (hypothesis,)."""

    weights: Tensor
    predictions: Tensor

    def mean_and_deviation(self) -> tuple[Tensor, Tensor]:
        """Of each target (target,), for a learner that predicts means and variances (hypothesis, target, 2)."""
        if self.predictions.shape[2:] != (2,):
            raise ValueError("This learner does not predict a mean and a variance.")
        means, variances = self.predictions.unbind(-1)
        mean = self.weights @ means
        return mean, (self.weights @ (variances + (means - mean).square())).sqrt()


class Online(Filter):
    """Filters one stream, a point at a time, and keeps only the `n_hypotheses` most probable run lengths.

    Inputs and labels are single points, as tensors or arrays, with no axis for the stream. `learner` and `hazard` may
    be changed between steps. `generator` serves a learner whose prior is random. After an update, `run_length` is that
    point's likeliest one: it also reveals a switch that took several points to recognise.

    If the learner has `columns`, with names under "x" and "y", then a dict or a table's row is read by those names.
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
        check_bound(n_hypotheses)
        with torch.no_grad():
            super().__init__(learner, 1, hazard, generator or torch.Generator().manual_seed(0), step)
        self.n_hypotheses = n_hypotheses
        self.run_length = 0
        self._run_lengths = torch.zeros_like(self.log_belief[0], dtype=torch.long)

    @torch.no_grad()
    def predict(self, x: Any) -> Mixture:
        """Predict the label of the next point. It changes nothing."""
        x = self._as_stream(x, "x")
        check_inputs(x)
        predictive = self.learner.predict(self.states, x)
        return Mixture(self.log_prior(predictive)[0].exp(), predictive.predictions[0])

    @torch.no_grad()
    def update(self, x: Any, y: Any) -> float:
        """Take in the next point, and return the probability that it started a task, as the first does for certain.

        A point whose label is None or NaN moves the belief on, but teaches the learner nothing.
        """
        x, y = self._as_stream(x, "x"), None if y is None else self._as_stream(y, "y")
        point = self.advance(self.learner.predict(self.states, x), x, None if has_missing_label(x, y) else y)
        log_posterior = point.log_posterior[0]
        switch_probability = log_posterior.exp().where(self._run_lengths == 0, 0).sum()

        self.run_length = int(self._run_lengths[log_posterior.argmax(0, keepdim=True)])

        n_new = self.log_belief.shape[1] - len(log_posterior)  # 1, or 0 at a hazard of 0
        self._run_lengths = F.pad(self._run_lengths + 1, (n_new, 0))
        if len(self._run_lengths) > self.n_hypotheses:
            self._run_lengths = self._run_lengths[self.prune(self.n_hypotheses)[0]]
        return switch_probability.item()

    def _as_stream(self, point: Any, side: str) -> Tensor:
        """With an axis for the one stream. Anything but a tensor also takes the precision and device of the states."""
        if hasattr(point, "keys") and (names := getattr(self.learner, "columns", {}).get(side)):
            if missing := [name for name in names if name not in point]:
                raise ValueError(f"This row's {side} lacks {missing}. The model was trained on the columns {names}.")
            point = [point[name] for name in names]
        return point[None] if isinstance(point, Tensor) else self.states.new_tensor(np.array(point, float)[None])
