"""A learner for real series: within a task,

    y = level + deviation + features · coefficients + white noise

The level moves along a slope, both may wander, and the deviation is an autoregression that fades. How much of each
there is makes a *kind* of task, and the learner weighs a few kinds by Bayes' rule.

Given the kind, a Kalman filter follows (level, slope, deviation) in y and in each feature alike. What it fails to
predict of y is regressed on what it fails to predict of the features, as in ALPaCA. This is de Jong's augmented filter.
The size of the noise is unknown, so predictions are Student's t, and any row may be *wild*: an outlier that teaches
nothing. All tensors are float64.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WILD_ROWS = 50.0  # the rows of evidence that the prior's share of wild rows is worth
# Degrees of freedom. A wild value has heavier tails than a task's first value, so the farthest values count as wild.
WILD_FREEDOM, JUMP_FREEDOM = 1.0, 1.5
DIFFUSE = 1e4  # how much wider than the rest the prior on the level is, as a variance
_LEVEL = torch.tensor([1.0, 0.0, 0.0], dtype=torch.float64)
_READ = torch.tensor([1.0, 0.0, 1.0], dtype=torch.float64)  # a row shows level + deviation


class Prior(NamedTuple):
    """Positive numbers. Up to `noise_by_spread` they are (stream, 1, kind), and then (stream, 1, 1).

    Variances are relative to the task's own, and times are in rows.
    """

    weight: Tensor
    white: Tensor  # the variance of the white noise
    deviation: Tensor  # the variance of the deviation
    deviation_rows: Tensor  # the time in which it fades by a factor of e
    level_wander: Tensor  # the variance that a row adds to the level
    slope_wander: Tensor  # and to the slope
    slope_rows: Tensor  # the time in which the slope fades
    slope_by_step: Tensor  # the first slope's standard deviation, as a share of the step
    slope_by_spread: Tensor  # and of the spread
    most_rows: Tensor  # the most evidence that a task's rows give on its noise; a small number keeps the tails heavy
    noise_rows: Tensor  # the rows of evidence that the guess of the noise is worth
    noise_by_error: Tensor  # that guess, as a share of the error
    noise_by_jitter: Tensor  # and of the jitter
    noise_by_spread: Tensor  # and of the spread: changes far below this share are not worth a switch
    jump_by_error: Tensor  # the scale of a jump to a new task, likewise
    jump_by_spread: Tensor
    same_kind: Tensor  # the odds that a new task keeps the last one's kind, against drawing one afresh
    wild_share: Tensor  # of the rows
    wild_again: Tensor  # the odds that a wild row brings another
    hazard_rows: Tensor  # the rows of evidence that the given hazard is worth, against the switches seen so far

    @staticmethod
    def of(*streams: dict) -> "Prior":
        """From each stream's numbers, by name."""
        fields = (torch.tensor([each[name] for each in streams], dtype=torch.float64) for name in Prior._fields)
        return Prior(*(field.view(len(streams), 1, -1) for field in fields))


class Units(NamedTuple):
    """The sizes that scale a prior at one row. Each is (stream, 1, 1), or (stream, row, 1, 1) for a series."""

    gap: Tensor  # the time since the last row
    usual_gap: Tensor
    last: Tensor  # the last value
    step: Tensor  # the usual size of a move from row to row
    error: Tensor  # the usual size of a prediction's error
    jitter: Tensor  # the standard deviation of those moves
    spread: Tensor  # the standard deviation of the series
    can_be_wild: Tensor  # 0 while the series has not varied, and then 1
    feature_scale: Tensor  # (..., feature): the move in a feature that may move y by about 1


class State(NamedTuple):
    """Each field is (stream, run_length, kind, ...). The columns are the features, then y."""

    log_weight: Tensor  # of the kind
    n_seen: Tensor
    n_tame: Tensor  # the expected number of those rows that were tame, which means not wild
    was_wild: Tensor  # the probability that the last one was
    mean: Tensor  # (..., 3, column), of level, slope and deviation
    covariance: Tensor  # (..., 3, 3)
    scatter: Tensor  # (..., column, column), of the Kalman filter's errors

    def packed(self) -> Tensor:
        """One vector for each kind: (stream, run_length, kind, state)."""
        return torch.cat([field.reshape(*self.n_seen.shape, -1) for field in self], -1)

    @staticmethod
    def unpack(states: Tensor, n_columns: int) -> "State":
        numbers, mean, covariance, scatter = states.split([4, 3 * n_columns, 9, n_columns**2], -1)
        log_weight, n_seen, n_tame, was_wild = numbers.unbind(-1)
        matrices = mean.unflatten(-1, (3, -1)), covariance.unflatten(-1, (3, 3)), scatter.unflatten(-1, (n_columns, -1))
        return State(log_weight, n_seen, n_tame, was_wild, *matrices)


class Parts(NamedTuple):
    """A prediction is a mixture over kinds, each of a Student's t and a wild value: (stream, run_length, kind)."""

    log_weight: Tensor
    freedom: Tensor
    centre: Tensor
    scale: Tensor
    wild_share: Tensor


class Trend:
    """The learner at one row. x is (stream, feature), y (stream,), and states (stream, run_length, kind, state)."""

    def __init__(self, prior: Prior, units: Units):
        self.prior = prior
        self.units = units
        floor = torch.hypot(prior.noise_by_jitter * units.jitter, prior.noise_by_spread * units.spread)
        self.noise = torch.hypot(prior.noise_by_error * units.error, floor)
        self.jump = torch.hypot(prior.jump_by_error * units.error, prior.jump_by_spread * units.spread)
        self.n_columns = units.feature_scale.shape[-1] + 1

    def new_task(self, last_kind: Tensor | float = 0.0) -> Tensor:
        """The state that has seen nothing (stream, 1, kind, state), after a task of these kinds (stream, 1, kind)."""
        prior, units = self.prior, self.units
        slope = ((prior.slope_by_step * units.step + prior.slope_by_spread * units.spread) / self.noise) ** 2
        level = DIFFUSE * (1 + prior.white + prior.deviation + slope)
        variances = [level, slope / units.usual_gap**2, prior.deviation.expand_as(slope)]
        weight = prior.weight / prior.weight.sum(-1, keepdim=True) + prior.same_kind * last_kind
        zero = torch.zeros_like(slope)
        return State(
            log_weight=zero + weight.log().log_softmax(-1),
            n_seen=zero,
            n_tame=zero,
            was_wild=zero,
            mean=zero.new_zeros(*zero.shape, 3, self.n_columns),
            covariance=torch.stack(variances, -1).diag_embed(),
            scatter=zero.new_zeros(*zero.shape, self.n_columns, self.n_columns),
        ).packed()

    def predict(self, states: Tensor, x: Tensor) -> tuple[Parts, State]:
        """Each hypothesis's prediction, and its state once the time since the last row has passed."""
        prior, state = self.prior, self._move(State.unpack(states, self.n_columns))
        expected = _READ @ state.mean
        centre, residual = expected[..., -1], state.scatter[..., -1, -1]
        variance = (state.covariance @ _READ @ _READ).abs() + prior.white
        if self.n_columns > 1:
            effect, explained, doubt = self._regress(state.scatter, x[:, None, None] - expected[..., :-1])
            centre, residual, variance = centre + effect, (residual - explained).clamp_min(0), variance + doubt

        n_errors = (state.n_tame - 1).clamp_min(0)  # the first row only sets the level
        trust = prior.most_rows / (prior.most_rows + n_errors)
        freedom = prior.noise_rows + trust * n_errors
        noise = (prior.noise_rows * self.noise**2 + trust * residual) / freedom
        wild_share = (prior.wild_share * WILD_ROWS + state.n_seen - state.n_tame) / (WILD_ROWS + state.n_seen)
        again = prior.wild_again * state.was_wild
        wild_share = (wild_share + again) / (1 + again)

        first = state.n_seen == 0
        parts = Parts(
            log_weight=state.log_weight,
            freedom=freedom.masked_fill(first, JUMP_FREEDOM),
            centre=torch.where(first, self.units.last, centre),
            scale=torch.where(first, self.jump, (noise * variance).sqrt()),
            wild_share=(wild_share * self.units.can_be_wild).masked_fill(first, 0).clamp_min(1e-300),
        )
        return parts, state

    def update(self, parts: Parts, state: State, x: Tensor, y: Tensor) -> tuple[Tensor, State]:
        """From what `predict` gave: the log-likelihood of y (stream, run_length), and the state that has learned it."""
        row = torch.cat([x, y[:, None]], 1)[:, None, None]
        distance = (row[..., -1] - parts.centre) / parts.scale
        wild_distance = (row[..., -1] - self.units.last) / self.jump
        log_tame = (-parts.wild_share).log1p() + _log_student(distance, parts.freedom) - parts.scale.log()
        log_wild = (parts.wild_share / (math.pi * self.jump)).log() - (wild_distance**2).log1p()  # Cauchy's density
        log_y = torch.logaddexp(log_tame, log_wild)
        first = state.n_seen == 0
        tame = (log_tame - log_y).exp().masked_fill(first, 1)

        # Kalman's update, as far as the row is tame. A task's first row sets its level outright.
        errors = row - _READ @ state.mean
        shared = state.covariance @ _READ
        variance = (shared @ _READ).abs() + self.prior.white
        gain = shared * (tame / variance)[..., None]
        mean_gain = torch.where(first[..., None], _LEVEL, gain)

        # Student's t gives a far row less influence on the noise and the coefficients.
        influence = (tame * (parts.freedom + 1) / (parts.freedom + distance**2) / variance).masked_fill(first, 0)
        log_joint = state.log_weight + log_y
        learned = State(
            log_weight=log_joint.log_softmax(-1),
            n_seen=state.n_seen + 1,
            n_tame=state.n_tame + tame,
            was_wild=1 - tame,
            mean=state.mean + _outer(mean_gain, errors),
            covariance=state.covariance - _outer(gain, shared),
            scatter=state.scatter.addcmul((influence[..., None] * errors)[..., None], errors[..., None, :]),
        )
        return log_joint.logsumexp(-1), learned

    def _move(self, state: State) -> State:
        """Let the time since the last row pass."""
        prior, gap, usual_gap = self.prior, self.units.gap, self.units.usual_gap
        rows = gap / usual_gap
        slope_left, deviation_left = (-rows / prior.slope_rows).exp(), (-rows / prior.deviation_rows).exp()
        transition = torch.stack([torch.ones_like(slope_left), slope_left, deviation_left], -1).diag_embed()
        transition[..., 0, 1] = gap
        added = [
            prior.level_wander * rows + prior.slope_wander * (rows**3 - rows).clamp_min(0) / 3,
            prior.slope_wander * rows / usual_gap**2,
            prior.deviation * (1 - deviation_left**2),
        ]
        wander = torch.stack(added, -1).diag_embed()
        covariance = transition @ state.covariance @ transition.mT + wander
        return state._replace(mean=transition @ state.mean, covariance=(covariance + covariance.mT) / 2)

    def _regress(self, scatter: Tensor, errors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features' effect on y, the scatter that they explain, and the variance that their coefficients add."""
        unit = self.units.feature_scale * self.noise[..., None]  # in which the prior is N(0, I)
        precision = scatter[..., :-1, :-1] / _outer(unit, unit)
        diagonal = precision.diagonal(dim1=-2, dim2=-1)
        diagonal += 1 + 1e-12 * diagonal  # the second term outweighs rounding, where features repeat each other
        vectors = torch.stack([errors, scatter[..., :-1, -1]], -1) / unit[..., None]
        root = torch.linalg.cholesky_ex(precision).L
        phi, q = torch.linalg.solve_triangular(root, vectors, upper=False).unbind(-1)
        return (phi * q).sum(-1), (q * q).sum(-1), (phi * phi).sum(-1)


def _log_student(distance: Tensor, freedom: Tensor) -> Tensor:
    half = (freedom + 1) / 2
    constant = half.lgamma() - (freedom / 2).lgamma() - (math.pi * freedom).log() / 2
    return constant - half * (distance**2 / freedom).log1p()


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[..., :, None] * right[..., None, :]
