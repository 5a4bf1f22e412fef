"""MOCA on a series of numbers, with its features and times: predictions as it goes, and its tasks in hindsight.

The filter reads the series as a batch of two streams, around the one learner `Trend`. The first predicts, so its prior
takes its units from the earlier rows alone. The second finds the tasks. Its prior takes its units from the rows on both
sides, since a move that was large at the time may be nothing beside what came after.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fslkit.apply.stream import hindsight_prior as _hindsight_prior
from fslkit.apply.stream import learned_prior as _learned_prior
from fslkit.apply.stream import mixture as _mixture
from fslkit.apply.stream import pruned as _pruned
from fslkit.apply.stream.rows import N_WARM_UP, Rows, Series, prepare
from fslkit.apply.stream.trend import WILD_FREEDOM, Parts, Prior, Setting, Trend

N_HYPOTHESES = 16
MANY_FEATURES = 10  # each kind has a regression of its own, so a wider table gets fewer kinds
KINDS_FOR_MANY = [0, 2]  # a level and a line
N_ERRORS, ERROR_QUANTILE = 30, 0.7  # the usual error is this quantile of the last ones
BLOCK = 256  # rows whose quantiles are found together
AHEAD, HINDSIGHT = 0, 1  # the two streams


class Step(NamedTuple):
    """The filter at one row."""

    learner: Trend
    log_before: Tensor  # (stream, hypothesis), the belief that weighs the predictions
    parts: Parts
    log_y: Tensor  # (stream, hypothesis), the likelihood of the row
    after: _pruned.Hypotheses


class Outcome(NamedTuple):
    """What is known of one row. NaN stands for none."""

    prediction: float  # the median
    low: float  # of the 95% interval
    high: float
    switch_probability: float
    run_length: int
    best_run: int  # what `_pruned.switches` needs


def run(rows: Rows, prior: Prior, hazard: float, n_hypotheses: int = N_HYPOTHESES) -> Iterator[Step]:
    """Filter a batch, whose streams lack the same targets."""
    odds = prior.hazard_factor[:, 0] * hazard / (1 - hazard)
    hazards = rows.may_switch * odds / (1 + odds)
    errors = torch.full((len(rows.y), N_ERRORS), torch.nan, dtype=torch.float64)
    kinds: Tensor | float = 0.0
    is_missing = rows.y[0].isnan().tolist()
    first_known = is_missing.index(False)
    for t, missing in enumerate(is_missing):
        x, y, setting = rows.x[:, t], rows.y[:, t], Setting(*(field[:, t] for field in rows.setting))
        usual_error = errors.nanquantile(ERROR_QUANTILE, dim=1)[:, None, None].fmin(2 * setting.step)
        learner = Trend(prior, setting._replace(error=usual_error.maximum(setting.error)))
        if t == 0:
            hypotheses = _pruned.start(learner.new_task())
        else:
            hypotheses = _pruned.advance(hypotheses, learner.new_task(kinds), hazards[:, t], n_hypotheses)
        log_before = hypotheses.log_belief
        parts, state = learner.predict(hypotheses.states, x)

        if missing:
            log_y = torch.zeros_like(log_before)
        else:
            log_y, learned = learner.update(parts, state, x, y)
            if t > first_known:
                errors = torch.cat([errors[:, 1:], (y[:, None] - _likeliest_centre(log_before, parts)).abs()], 1)
            state = learned
        hypotheses = _pruned.condition(hypotheses, log_y, state.packed())
        kinds = (hypotheses.log_belief[..., None] + state.log_weight).exp().sum(1, keepdim=True)
        yield Step(learner, log_before, parts, log_y, hypotheses)


@torch.inference_mode()
def regress(series: Series, hazard: float, ahead: dict = _learned_prior.AHEAD) -> Iterator[Outcome]:
    """Each row's outcome. Until N_WARM_UP targets have set a scale, the prediction is the median of those so far."""
    rows = Rows.join([prepare(series, hindsight=False), prepare(series, hindsight=True)])
    prior = Prior.of(ahead, _hindsight_prior.HINDSIGHT)
    if series.x.shape[1] > MANY_FEATURES:
        prior = Prior(*(field[..., KINDS_FOR_MANY] if field.shape[-1] > 1 else field for field in prior))

    summaries, intervals = map(_summarise, run(rows, prior, hazard)), _mixture.Intervals()
    offsets = (rows.origin[AHEAD] + rows.season[AHEAD]).numpy()
    known = np.flatnonzero(~np.isnan(series.y))[:N_WARM_UP]
    y = np.where(np.arange(len(offsets)) > known[-1], series.y - offsets, np.nan)
    for start in range(0, len(y), BLOCK):
        mixtures, *beliefs = zip(*islice(summaries, BLOCK), strict=True)
        predictions = intervals.next(np.stack(mixtures, 1), y[start : start + BLOCK])
        for t, (prediction, switch, run_length, best_run) in enumerate(zip(predictions, *beliefs, strict=True), start):
            if t > known[-1] and len(known) == N_WARM_UP:
                median, low, high = offsets[t] + prediction
                yield Outcome(median, low, high, switch, run_length, best_run)
            else:
                median = np.median(series.y[known[known < t]]) if t > known[0] else np.nan
                yield Outcome(median, np.nan, np.nan, 0.0, run_length, best_run)


def _likeliest_centre(log_belief: Tensor, parts: Parts) -> Tensor:
    likeliest = (log_belief[..., None] + parts.log_weight).flatten(1).argmax(1, keepdim=True)
    return parts.centre.detach().flatten(1).gather(1, likeliest)


def _summarise(step: Step) -> tuple[np.ndarray, float, int, int]:
    """The prediction as a mixture (4, part), then the last three fields of an outcome."""
    log_weight, freedom, centre, scale, wild_share = (part.numpy()[AHEAD] for part in step.parts)
    weights = np.exp(step.log_before.numpy()[AHEAD, :, None] + log_weight)
    mixture = np.empty((4, N_HYPOTHESES * weights.shape[1] + 1))
    mixture.T[:] = 0, WILD_FREEDOM, step.learner.setting.last[AHEAD].item(), step.learner.jump[AHEAD].item()
    mixture[0, -1] = (weights * wild_share).sum()
    mixture[:, : weights.size] = np.reshape([weights * (1 - wild_share), freedom, centre, scale], (4, -1))
    switch, run_length = step.after.switch_probability()[AHEAD], step.after.likeliest_run()[AHEAD]
    return mixture, switch.item(), int(run_length), int(step.after.best_run()[HINDSIGHT])
