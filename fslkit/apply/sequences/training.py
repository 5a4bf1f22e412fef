"""Train a `Model` through the filter, on sequences in which nobody has marked the switches."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fslkit.apply.sequences.model import Model
from fslkit.apply.sequences.pieces import FEWEST_PIECES, Pieces, cut, in_one_order
from fslkit.moca.filter import Step, check_bound, filter_step
from fslkit.runs.checkpoints import progress

BATCH_SIZE = 16  # pieces
MOST_HELD_OUT = 64  # pieces
STEPS_BETWEEN_CHECKS = 10
LR, FAST_LR = 0.01, 0.1  # the second is for the noise and the hazard, whose logarithms have far to go


def train(
    sequences: Iterable[tuple[Any, Any]],
    *,
    n_steps: int = 300,
    longest: int = 100,
    n_hypotheses: int = 20,
    n_features: int = 8,
    seed: int = 0,
    step: Step = filter_step,
) -> Model:
    """Learn the features, the prior, the noise and the hazard. Returns the model that did best on held-out pieces.

    sequences     pairs of inputs (row, input) and targets (row, target), as arrays, tensors or data frames; their
                  lengths may differ, and a row with a NaN is not learned from
    longest       the most rows in a piece; a longer sequence is cut into several
    n_hypotheses  the run lengths that the filter keeps
    step          one step of the filter
    """
    check_bound(n_hypotheses)
    for name, value, least in (("n_steps", n_steps, 1), ("longest", longest, 2), ("n_features", n_features, 1)):
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")
    pairs, columns = in_one_order(sequences)
    pieces = cut(pairs, longest)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(pieces.x), generator=generator)
    n_held_out = min(len(order) // FEWEST_PIECES, MOST_HELD_OUT)
    held_out, training = pieces.select(order[:n_held_out]), pieces.select(order[n_held_out:])

    model = _fresh_model(pieces, n_features, seed)
    model.columns = columns
    fast = [model.log_deviation, model.hazard_logit]
    slow = [weight for part in model.children() for weight in part.parameters()]
    optimiser = torch.optim.Adam([{"params": slow, "lr": LR}, {"params": fast, "lr": FAST_LR}])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, n_steps)

    def mean_loss(batch: Pieces) -> Tensor:
        return model.losses(*batch, n_hypotheses, step).sum() / batch.is_labelled().sum()

    @torch.no_grad()
    def held_out_loss() -> float:
        return mean_loss(held_out).item()

    at_first, lowest, best = held_out_loss(), math.inf, model
    for n_done in progress(range(1, n_steps + 1), "training"):
        rows = torch.randperm(len(training.x), generator=generator)[:BATCH_SIZE]
        optimiser.zero_grad()
        mean_loss(training.select(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()

        is_check = n_done % STEPS_BETWEEN_CHECKS == 0 or n_done == n_steps
        if is_check and (loss := held_out_loss()) < lowest:
            lowest, best = loss, copy.deepcopy(model)
    print(f"The loss of a held-out row went from {at_first:.3f} to {lowest:.3f}. The hazard is {best.hazard:.3g}.")
    return best


def _fresh_model(pieces: Pieces, n_features: int, seed: int) -> Model:
    """An untrained model that knows the mean and the standard deviation of each column."""
    x, y = (table[pieces.is_labelled()] for table in pieces)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Model(x.shape[1], y.shape[1], n_features)
    model.x_mean, model.x_scale = x.mean(0), _scale(x)
    model.y_mean, model.y_scale = y.mean(0), _scale(y)
    return model


def _scale(table: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 if it is constant."""
    return table.std(0).where((table != table[0]).any(0), 1.0)
