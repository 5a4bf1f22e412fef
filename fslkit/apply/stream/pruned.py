"""The filter on a batch of long streams, with Viterbi's recursion for the most probable segmentation beside it.

It keeps a fixed number of hypotheses, as `moca.Online` does for one stream. Gradients pass through it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

N_YOUNG = 3  # a task is not pruned in its first rows, since it needs a few to make up for the low hazard
IMPOSSIBLE = -1e30  # log 0, kept finite for the gradients' sake


class Hypotheses(NamedTuple):
    """Each field is (stream, hypothesis, ...)."""

    log_belief: Tensor
    states: Tensor
    run_lengths: Tensor
    log_best: Tensor  # like log_belief, but of the best segmentation that ends in this run and not of them all

    def switch_probability(self) -> Tensor:
        return (self.log_belief.exp() * (self.run_lengths == 0)).sum(1)

    def likeliest_run(self) -> Tensor:
        return self.run_lengths.gather(1, self.log_belief.argmax(1, keepdim=True))[:, 0]

    def best_run(self) -> Tensor:
        """The last run length of the most probable segmentation so far: (stream,)."""
        return self.run_lengths.gather(1, self.log_best.argmax(1, keepdim=True))[:, 0]


def start(prior: Tensor) -> Hypotheses:
    """From a learner's prior (stream, 1, state)."""
    certain = prior.new_zeros(len(prior), 1)
    return Hypotheses(certain, prior, certain.long(), certain)


def condition(hypotheses: Hypotheses, log_likelihood: Tensor | float, states: Tensor) -> Hypotheses:
    """Bayes' rule, for a likelihood (stream, hypothesis) and the states that have taken its evidence in."""
    log_belief = (hypotheses.log_belief + log_likelihood).log_softmax(1)
    log_best = (hypotheses.log_best + log_likelihood).log_softmax(1)
    return Hypotheses(log_belief, states, hypotheses.run_lengths, log_best)


def advance(hypotheses: Hypotheses, prior: Tensor, hazard: Tensor, n_hypotheses: int) -> Hypotheses:
    """Drop the least probable run if there is no room. Then each run grows, or with `hazard` (stream,) one starts."""
    if hypotheses.log_belief.shape[1] >= n_hypotheses:
        priority = hypotheses.log_belief.masked_fill(hypotheses.run_lengths < N_YOUNG, torch.inf)
        kept = torch.arange(len(priority))[:, None], priority.topk(n_hypotheses - 1).indices
        hypotheses = Hypotheses(*(field[kept] for field in hypotheses))
    log_switch = torch.where(hazard > 0, hazard.clamp_min(1e-300).log(), IMPOSSIBLE)[:, None]
    log_stay = torch.log1p(-hazard)[:, None]
    best = hypotheses.log_best.amax(1, keepdim=True)
    return Hypotheses(
        log_belief=torch.cat([log_switch, hypotheses.log_belief.log_softmax(1) + log_stay], 1),
        states=torch.cat([prior, hypotheses.states], 1),
        run_lengths=F.pad(hypotheses.run_lengths + 1, (1, 0)),
        log_best=torch.cat([best + log_switch, hypotheses.log_best + log_stay], 1),
    )


def switches(best_runs: Sequence[int]) -> list[int]:
    """The rows that open a task, after the first. It walks each row's `best_run` back from the end."""
    starts = [len(best_runs)]
    while starts[-1] > 0:
        starts.append(starts[-1] - 1 - best_runs[starts[-1] - 1])
    return starts[-2:0:-1]
