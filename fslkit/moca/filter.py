"""The run-length filter, in log space, around any learner.

The run length r at step t counts the earlier points of the current task. Hypothesis r has therefore seen points
t-r to t-1, and never point t itself. The belief is a distribution over r. The hazard is the probability that a point
starts a new task.

`filter_step` is the whole recursion. Everything else here loops over time and calls the learner, and takes any other
function of that form as its `step`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[Tensor, Tensor | float, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def condition(log_belief: Tensor, log_likelihood: Tensor | float) -> Tensor:
    """Bayes' rule over the last axis: from a log prior (..., run_length) to a log posterior."""
    return (log_belief + log_likelihood).log_softmax(-1)


def filter_step(
    log_belief: Tensor, log_x: Tensor | float, log_y: Tensor, hazard: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Take in one point of each stream. `hazard` is (stream, 1), and the others are (stream, run_length).

    `log_x` is log p(x | r), or 0 if the learner has no model of x. `log_y` is log p(y | x, r). Returns the belief
    before the label, the belief after it, and the next point's belief, which has one more run length.
    """
    log_prior = condition(log_belief, log_x)
    log_posterior = condition(log_prior, log_y)
    log_next = torch.cat([hazard.log(), log_posterior + (1 - hazard).log()], 1)
    return log_prior, log_posterior, log_next


class Predictive(NamedTuple):
    """Each hypothesis's posterior predictive for an input, before its label is known."""

    predictions: Tensor  # (stream, run_length, ...)
    states: Tensor  # (stream, run_length, state), which may have taken the input in
    log_x: Tensor | float = 0.0  # log p(x | state) as (stream, run_length), if the learner has a model of x


class Learner(Protocol):
    """What the filter asks of a learner. Inputs x and labels y are one point of each stream: (stream, ...).

    A state is a vector that describes the learner's posterior over tasks. The filter keeps one for each run length.
    """

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """The state that has seen nothing: (stream, 1, state)."""

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predict the label under each hypothesis."""

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """log p(y | x, state) as (stream, run_length)."""

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The posteriors (stream, run_length, state) once they have seen this point."""


class Trace(NamedTuple):
    """What the filter found. Beliefs are (stream, t, run_length), and -inf where the run length exceeds t.

    The trace of a single point has no axis for t. Where the hypotheses were bounded, the last axis holds those that
    were kept, shortest first.
    """

    predictions: Tensor  # (stream, t, run_length, ...), and 0 where the run length exceeds t
    log_y: Tensor  # log p(y_t | x_t, run_length), and 0 likewise
    log_prior: Tensor  # log p(r_t | x_t and all earlier points), which weighs the predictions
    log_posterior: Tensor  # the same, given y_t too

    def losses(self) -> Tensor:
        """-log p(y_t | x_t and all earlier points), as (stream, t). It is 0 where the label is missing."""
        return -(self.log_prior + self.log_y).logsumexp(-1)

    def log_probabilities(self) -> Tensor:
        """The mixture (stream, t, class), for a learner whose predictions are log-probabilities of classes."""
        return (self.log_prior[..., None] + self.predictions).logsumexp(-2)

    def given(self, run_length: Tensor | int) -> "Trace":
        """The same learner with its belief fixed on one run length, or on t where that is shorter.

        A number is a sliding window, and 0 never adapts. The true run lengths (stream, t) give the oracle.
        """
        if self.log_prior.shape[1] != self.log_prior.shape[2]:
            raise ValueError("A window or an oracle needs every run length. Run the filter without `n_hypotheses`.")
        steps = torch.arange(self.log_prior.shape[1], device=self.log_prior.device)
        chosen = steps.minimum(torch.as_tensor(run_length, device=steps.device))
        one_hot = (chosen[..., None] == steps).to(self.log_prior)
        log_belief = one_hot.log().expand_as(self.log_prior)
        return self._replace(log_prior=log_belief, log_posterior=log_belief)


class Filter:
    """A batch of streams, a point at a time. It holds a belief and a state for each run length, shortest first.

    With a hazard of 0 no new task starts, so there is one hypothesis, which has seen every point.
    """

    def __init__(
        self, learner: Learner, n_streams: int, hazard: float | Tensor, generator: torch.Generator, step: Step
    ):
        self.learner = learner
        self.hazard = hazard
        self.generator = generator
        self.step = step
        self.states = learner.prior(n_streams, generator)  # (stream, run_length, state)
        self.log_belief = self.states.new_zeros(n_streams, 1)  # point 0 starts a task for certain

    def log_prior(self, predictive: Predictive) -> Tensor:
        """The belief (stream, run_length) that weighs these predictions, while their label is unknown."""
        log_belief = self.log_belief.expand(predictive.predictions.shape[:2])
        no_label = torch.zeros_like(log_belief)
        log_prior, _, _ = self.step(log_belief, predictive.log_x, no_label, _column(self.hazard, log_belief))
        return log_prior

    def advance(self, predictive: Predictive, x: Tensor, y: Tensor | None, labelled: Tensor | None = None) -> Trace:
        """Take in a point (stream, ...), given the learner's prediction for it, and return its trace.

        A stream learns nothing from the point if y is None, or if its entry of `labelled` (stream,) is False.
        """
        if y is None:
            log_y, states = torch.zeros_like(self.log_belief), self.states
        else:
            log_y = self.learner.log_likelihood(predictive.predictions, y)
            states = self.learner.update(predictive.states, x, y)
        if labelled is not None:
            log_y = log_y.where(labelled[:, None], 0)
            states = states.where(labelled[:, None, None], self.states)

        may_switch = isinstance(self.hazard, Tensor) or self.hazard > 0  # reading a tensor would wait for its device
        if not may_switch and states.shape[1] == 1:  # a lone hypothesis has all the belief, whatever it predicts
            self.states = states
            return Trace(predictive.predictions, log_y, self.log_belief, self.log_belief)

        hazard = _column(self.hazard, self.log_belief)
        log_prior, log_posterior, log_next = self.step(self.log_belief, predictive.log_x, log_y, hazard)
        if may_switch:
            new_task = self.learner.prior(len(states), self.generator)
            self.log_belief, self.states = log_next, torch.cat([new_task, states], 1)
        else:
            self.log_belief, self.states = log_next[:, 1:], states
        return Trace(predictive.predictions, log_y, log_prior, log_posterior)

    def prune(self, n_hypotheses: int) -> Tensor:
        """Keep the new task and the likeliest other runs, in their order. Returns their places (stream, hypothesis).

        The runs that stay share out the belief of those that go, so the new task's is still the hazard.
        """
        new, old = self.log_belief[:, :1], self.log_belief[:, 1:]
        likeliest = old.topk(n_hypotheses - 1).indices.sort().values
        shared_out = old.gather(1, likeliest).log_softmax(1) + old.logsumexp(1, keepdim=True)
        kept = F.pad(likeliest + 1, (1, 0))
        self.log_belief = torch.cat([new, shared_out], 1)
        self.states = self.states.gather(1, kept[..., None].expand(-1, -1, self.states.shape[2]))
        return kept


def run_filter(
    learner: Learner,
    x: Tensor,
    y: Tensor,
    hazard: float | Tensor,
    generator: torch.Generator,
    step: Step = filter_step,
    n_hypotheses: int | None = None,
) -> Trace:
    """Filter streams of inputs and labels (stream, t, ...). A point whose label is NaN is predicted, and not learned.

    It is differentiable throughout. To learn the hazard, pass the sigmoid of a parameter. A hazard (stream, t) gives
    each point its own chance of starting a task, which is 1 at a known switch. Time and memory grow with the square of
    the length, or only with the length if `n_hypotheses` bounds the run lengths that are kept.
    """
    check_bound(n_hypotheses)
    if x.ndim < 2 or x.shape[:2] != y.shape[:2]:
        raise ValueError(
            f"x and y must begin with the same (stream, t), but are {tuple(x.shape)} and {tuple(y.shape)}."
        )
    n_streams, n_steps = x.shape[:2]
    next_hazards = _next_hazards(hazard, n_streams, n_steps)
    labelled = [None] * n_steps
    if has_missing_label(x, y):
        labelled = list(~y.isnan().reshape(n_streams, n_steps, -1).any(2).T)
        y = y.nan_to_num()  # a NaN would reach the gradients, even where it is masked

    running = Filter(learner, n_streams, hazard, generator, step)
    points = []
    for x_t, y_t, labelled_t, next_hazard in zip(x.unbind(1), y.unbind(1), labelled, next_hazards, strict=True):
        running.hazard = next_hazard
        points.append(running.advance(learner.predict(running.states, x_t), x_t, y_t, labelled_t))
        if n_hypotheses and running.log_belief.shape[1] > n_hypotheses:
            running.prune(n_hypotheses)

    predictions, log_y, log_prior, log_posterior = zip(*points, strict=True)
    return Trace(
        _stack(predictions, 0), _stack(log_y, 0), _stack(log_prior, -math.inf), _stack(log_posterior, -math.inf)
    )


def beliefs(log_y: Tensor, n_steps: int, hazard: float, step: Step) -> tuple[Tensor, Tensor]:
    """The loop over time alone, for a learner that scores every pair of t and run length at once.

    `log_y` is (stream, pair), with the pairs in the order (0, 0), (1, 0), (1, 1), (2, 0), ... Returns the log prior
    and the log posterior of each pair.
    """
    _check_hazard(hazard)
    log_belief = log_y.new_zeros(len(log_y), 1)
    hazards = _column(hazard, log_belief)
    log_priors, log_posteriors = [], []
    for log_y_t in log_y.split(list(range(1, n_steps + 1)), 1):
        log_prior, log_posterior, log_belief = step(log_belief, 0.0, log_y_t, hazards)
        log_priors.append(log_prior)
        log_posteriors.append(log_posterior)
    return torch.cat(log_priors, 1), torch.cat(log_posteriors, 1)


def has_missing_label(x: Tensor, y: Tensor | None) -> bool:
    """Whether any label is None or NaN. Any other number that is not finite would spoil the belief: an error."""
    total = x.sum() if y is None else x.sum() + y.sum()
    if total.isfinite():  # the usual case, which waits for the device only once
        return y is None
    check_inputs(x)
    if y is not None and y.isinf().any():
        raise ValueError("A label is infinite. Write a missing label as NaN.")
    return y is None or bool(y.isnan().any())


def check_inputs(x: Tensor) -> None:
    if not x.isfinite().all():
        raise ValueError("An input is NaN or infinite. Fill it in, or leave its point out. Only a label may be NaN.")


def check_bound(n_hypotheses: int | None) -> None:
    if n_hypotheses is not None and n_hypotheses < 2:
        raise ValueError(f"n_hypotheses must be at least 2, an old task and a new one, not {n_hypotheses}.")


def _check_hazard(hazard: float | Tensor) -> None:
    if not 0 < hazard < 1:
        raise ValueError(f"The hazard must lie between 0 and 1, not at {hazard}.")


def _next_hazards(hazard: float | Tensor, n_streams: int, n_steps: int) -> list[float | Tensor]:
    """For each point, the chance that the one after it starts a task."""
    if not isinstance(hazard, Tensor) or hazard.ndim < 2:
        _check_hazard(hazard)
        return [hazard] * n_steps
    if hazard.shape != (n_streams, n_steps) or not ((hazard >= 0) & (hazard <= 1)).all():
        raise ValueError(f"Hazards for each point must have the shape {n_streams, n_steps}, and lie between 0 and 1.")
    return list(hazard.roll(-1, 1).split(1, 1))  # nothing reads the last


def _column(hazard: float | Tensor, log_belief: Tensor) -> Tensor:
    """The hazard as (stream, 1), with the belief's type and device."""
    if isinstance(hazard, Tensor):
        return hazard.to(log_belief).expand(len(log_belief), 1)
    return log_belief.new_full((len(log_belief), 1), hazard)


def _stack(steps: tuple[Tensor, ...], fill: float) -> Tensor:
    """From each step's (stream, hypothesis, ...) to (stream, t, hypothesis, ...). The last step has the most."""
    later_axes, most = (0, 0) * (steps[0].ndim - 2), steps[-1].shape[1]
    return torch.stack([F.pad(each, (*later_axes, 0, most - each.shape[1]), value=fill) for each in steps], 1)
