"""MOCA on a series of numbers, with its features and times: predictions as it goes, and its switches in hindsight.

The filter reads the series as a batch of four streams, each with its own prior for the learner `Trend`. Two of them
predict, so their units come from earlier rows alone. Two find the switches, and their units come from both sides of a
row, since a move that was large at the time may be nothing beside what came after.

Most real series are untidy: the flexible prior predicts them, and the prior of lines segments them. The plain prior
takes over on a series that it predicts better, such as a pure random walk or a level that jumps often.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fslkit.apply.stream import pruned
from fslkit.apply.stream.intervals import Intervals
from fslkit.apply.stream.learned_prior import FLEXIBLE
from fslkit.apply.stream.priors import LINES, PLAIN
from fslkit.apply.stream.rows import N_WARM_UP, Rows, Series, prepare
from fslkit.apply.stream.trend import WILD_FREEDOM, Parts, Prior, Trend, Units
from fslkit.runs.checkpoints import progress

N_HYPOTHESES = 16
MANY_FEATURES = 10  # each kind of task has a regression of its own, so a wider table gets fewer kinds
KINDS_FOR_MANY = [0, 2]  # a level and a line
N_ERRORS, ERROR_QUANTILE = 30, 0.7  # the usual error is this quantile of the last ones
BLOCK = 256  # rows whose intervals are found together
FLEXIBLE_AHEAD, PLAIN_AHEAD, *IN_HINDSIGHT = range(4)  # the streams
CLEAR_LEAD = 5.0  # in log-likelihood; the plain prior predicts only beyond it, so that the two do not keep swapping
SHORT_SERIES = 100  # with fewer targets than this, a small lead is often luck
LEAST_GEARY = 0.72  # Geary's ratio, mean deviation / spread, is 0.80 for a Gaussian and less for heavy tails
MOST_TIES = 0.1  # the share of moves that may be exactly 0, beyond what rounding explains


class Step(NamedTuple):
    """The filter at one row."""

    learner: Trend
    log_before: Tensor  # (stream, hypothesis), the belief that weighs the predictions
    parts: Parts
    log_evidence: Tensor  # (stream,), log p(y | the earlier rows)
    after: pruned.Hypotheses


def run(rows: Rows, prior: Prior, hazard: float, n_hypotheses: int = N_HYPOTHESES) -> Iterator[Step]:
    """Filter a batch, whose streams lack the same targets."""
    errors = torch.full((len(rows.y), N_ERRORS), torch.nan, dtype=torch.float64)
    n_switches, hazard_rows = rows.y.new_zeros(len(rows.y)), prior.hazard_rows.flatten()
    kinds: Tensor | float = 0.0
    is_missing = rows.y[0].isnan().tolist()
    first_known = is_missing.index(False)
    for t, missing in enumerate(is_missing):
        x, y, units = rows.x[:, t], rows.y[:, t], Units(*(field[:, t] for field in rows.units))
        usual_error = errors.nanquantile(ERROR_QUANTILE, dim=1)[:, None, None].fmin(2 * units.step)
        learner = Trend(prior, units._replace(error=usual_error.maximum(units.error)))
        if t == 0:
            hypotheses = pruned.start(learner.new_task())
        else:
            rate = ((hazard * hazard_rows + n_switches) / (hazard_rows + t)).clamp_min(hazard)
            hazards = rate * rows.may_switch[:, t]
            hypotheses = pruned.advance(hypotheses, learner.new_task(kinds), hazards, n_hypotheses)
        log_before = hypotheses.log_belief
        parts, state = learner.predict(hypotheses.states, x)

        log_y = torch.zeros_like(log_before)
        if not missing:
            log_y, state = learner.update(parts, state, x, y)
            if t > first_known:
                errors = torch.cat([errors[:, 1:], (y[:, None] - _likeliest_centre(log_before, parts)).abs()], 1)
        hypotheses = pruned.condition(hypotheses, log_y, state.packed())
        kinds = (hypotheses.log_belief[..., None] + state.log_weight).exp().sum(1, keepdim=True)
        n_switches = n_switches + hypotheses.switch_probability().detach() * rows.may_switch[:, t]
        yield Step(learner, log_before, parts, (log_before + log_y).logsumexp(1), hypotheses)


@torch.inference_mode()
def regress(series: Series, hazard: float, flexible: dict = FLEXIBLE) -> tuple[pd.DataFrame, list[int]]:
    """A table of each row's prediction, and the rows at which the series switches."""
    ahead, hindsight = prepare(series, hindsight=False), prepare(series, hindsight=True)
    rows, prior = Rows.join([ahead, ahead, hindsight, hindsight]), Prior.of(flexible, PLAIN, LINES, PLAIN)
    if series.x.shape[1] > MANY_FEATURES:
        prior = Prior(*(field[..., KINDS_FOR_MANY] if field.shape[-1] > 1 else field for field in prior))
    targets = pd.Series(series.y)
    is_warm = targets.notna().cumsum().shift().to_numpy() >= N_WARM_UP
    offsets = (ahead.origin + ahead.season)[0].numpy()
    y = np.where(is_warm, series.y - offsets, np.nan)

    lead = 0.0  # the plain prior's log-likelihood so far, minus the flexible one's
    intervals, mixtures, quantiles, beliefs, best_runs = Intervals(), [], [], [], []
    for t, step in enumerate(progress(run(rows, prior, hazard), "rows", total=len(y), delay=3)):
        stream = PLAIN_AHEAD if lead > CLEAR_LEAD else FLEXIBLE_AHEAD
        mixtures.append(_mixture(step, stream))
        if len(mixtures) == BLOCK or t == len(y) - 1:
            quantiles.append(intervals.next(np.stack(mixtures, 1), y[t + 1 - len(mixtures) : t + 1]))
            mixtures = []
        beliefs.append((step.after.switch_probability()[stream].item(), step.after.likeliest_run()[stream].item()))
        best_runs.append(step.after.best_run().tolist())
        if is_warm[t]:
            lead += (step.log_evidence[PLAIN_AHEAD] - step.log_evidence[FLEXIBLE_AHEAD]).item()

    result = _predictions(targets, offsets[:, None] + np.concatenate(quantiles), is_warm)
    result[["switch_probability", "run_length"]] = pd.DataFrame(beliefs)
    result.loc[~is_warm, "switch_probability"] = 0.0
    lines, plain = (pruned.switches([runs[each] for runs in best_runs]) for each in IN_HINDSIGHT)
    has_lead = lead > (CLEAR_LEAD if targets.count() < SHORT_SERIES else 0)
    return result, plain if has_lead and _has_steady_noise(hindsight.y[0].numpy(), plain) else lines


def _has_steady_noise(y: np.ndarray, switches: list[int]) -> bool:
    """Whether the moves within segments look like draws from one Gaussian, perhaps rounded.

    Otherwise the plain prior has its lead only because it takes each large move, or each calm stretch, for a new task.
    """
    moves = np.concatenate([np.diff(segment[~np.isnan(segment)]) for segment in np.split(y, switches)])
    has_light_tails = np.abs(moves - moves.mean()).mean() > LEAST_GEARY * moves.std()
    grain = np.abs(moves[moves != 0]).min(initial=np.inf)  # rounding explains a share of grain / spread that are 0
    return bool(has_light_tails and (moves == 0).mean() < MOST_TIES + grain / moves.std())


def _predictions(y: pd.Series, quantiles: np.ndarray, is_warm: np.ndarray) -> pd.DataFrame:
    """The columns `prediction`, `low` and `high`, from the filter's quantiles (row, 3).

    Until the first targets have set a scale, the prediction is their median so far, with no interval. Counts and
    amounts cannot be negative, so nothing is predicted below 0 until a target has been.
    """
    has_been_negative = (y.shift() < 0).cummax().to_numpy()[:, None]
    quantiles = np.where(has_been_negative, quantiles, quantiles.clip(0))
    table = pd.DataFrame(quantiles, columns=["prediction", "low", "high"])
    table.loc[~is_warm] = np.nan
    table.loc[~is_warm, "prediction"] = y.expanding().median().shift()
    return table


def _likeliest_centre(log_belief: Tensor, parts: Parts) -> Tensor:
    likeliest = (log_belief[..., None] + parts.log_weight).flatten(1).argmax(1, keepdim=True)
    return parts.centre.detach().flatten(1).gather(1, likeliest)


def _mixture(step: Step, stream: int) -> np.ndarray:
    """One stream's prediction, as a mixture of Student's t (4, part). The last part is a wild value."""
    log_weight, freedom, centre, scale, wild_share = (part.numpy()[stream] for part in step.parts)
    weights = np.exp(step.log_before.numpy()[stream, :, None] + log_weight)
    mixture = np.empty((4, N_HYPOTHESES * weights.shape[1] + 1))
    mixture.T[:] = 0, WILD_FREEDOM, step.learner.units.last[stream].item(), step.learner.jump[stream].item()
    mixture[0, -1] = (weights * wild_share).sum()
    mixture[:, : weights.size] = np.reshape([weights * (1 - wild_share), freedom, centre, scale], (4, -1))
    return mixture
