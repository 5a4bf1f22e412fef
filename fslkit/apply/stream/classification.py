"""MOCA on a column of labels. The learner is PCOC on the table's own columns, with no training.

A state holds only the count, mean and scatter (the sum of squared deviations) of each class's rows. So the prior can
take its units afresh at each row, from the rows so far. All tensors are float64.
"""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import StudentT

from fslkit.apply.stream import pruned
from fslkit.apply.stream.rows import N_WARM_UP
from fslkit.runs.checkpoints import progress

N_HYPOTHESES = 50
PRIOR_ROWS = 4.0  # the rows of evidence that the prior on the noise is worth
UNSEEN_CLASS = 0.1  # the prior count of a class that has not appeared yet; every other class has 1


def classify(x: np.ndarray, y: np.ndarray, hazard: float) -> tuple[pd.DataFrame, list[int]]:
    """A table of predictions for x (row, feature) and y (row,), and the rows at which the stream switches.

    Classes are numbered as they first appear, and -1 marks a missing one, in the input and in the output.
    """
    n_classes, n_met, n_seen = int(y.max()) + 1, 0, 0
    prior = torch.zeros(1, 1, n_classes + 1, 1 + 2 * x.shape[1], dtype=torch.float64)
    hypotheses = pruned.start(prior)
    outcomes, best_runs = [], []
    rows = zip(*_with_units(x), y.tolist(), strict=True)
    for x_t, centre, spread, y_t in progress(rows, "rows", total=len(y), delay=3):
        log_joint = _log_joint(hypotheses.states[:, :, : n_met + 1], x_t, centre, spread)
        log_classes = log_joint.log_softmax(-1)
        hypotheses = pruned.condition(hypotheses, log_joint.logsumexp(-1), hypotheses.states)
        chances = (hypotheses.log_belief[0].exp() @ log_classes[0].exp())[:n_met]
        guess, chance = (int(chances.argmax()), chances.max().item()) if n_met else (-1, np.nan)

        if y_t >= 0:
            hypotheses = pruned.condition(hypotheses, log_classes[..., y_t], _learn(hypotheses.states, x_t, y_t))
        switch = hypotheses.switch_probability().item() * (n_seen >= N_WARM_UP)
        outcomes.append((guess, chance, switch, int(hypotheses.likeliest_run())))
        best_runs.append(int(hypotheses.best_run()))

        n_met, n_seen = max(n_met, y_t + 1), n_seen + (y_t >= 0)
        hazards = prior.new_tensor([hazard if n_seen >= N_WARM_UP else 0.0])
        hypotheses = pruned.advance(hypotheses, prior, hazards, N_HYPOTHESES)
    names = ["prediction", "probability", "switch_probability", "run_length"]
    return pd.DataFrame(outcomes, columns=names), pruned.switches(best_runs)


def _with_units(x: np.ndarray) -> Tensor:
    """The features, their means so far and their standard deviations so far: (3, row, feature).

    Each column is measured from its first value, and a missing value counts as the mean so far.
    """
    columns = pd.DataFrame(x)
    columns = columns - columns.bfill().iloc[0]
    centre, spread = columns.expanding().mean().fillna(0), columns.expanding().std(ddof=0).fillna(0)
    return torch.tensor(np.array([columns.fillna(centre), centre, spread], dtype=float))


def _log_joint(states: Tensor, x: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    """log p(x, class) as (1, run_length, class), from states (1, run_length, class, state) whose last class is unseen.

    Classes are Gaussian, with independent features. The prior gives half of a feature's variance to the class means and
    half to the noise. The size of the noise is unknown, which turns each Gaussian into a Student's t.
    """
    varies = spread > 0  # a constant column would only reward long runs
    spread = spread.where(varies, 1)
    n, mean, scatter = states.split([1, len(x), len(x)], -1)
    mean, z = (mean - centre) / spread, (x - centre) / spread
    residual = (scatter / spread**2 + n / (n + 1) * mean**2).sum(2, keepdim=True)
    freedom = PRIOR_ROWS + n.sum(2, keepdim=True)
    variance = (PRIOR_ROWS / 2 + residual) / freedom * (1 + 1 / (n + 1))
    density = StudentT(freedom, n / (n + 1) * mean, variance.sqrt(), validate_args=False).log_prob(z)
    prior_counts = F.pad(x.new_ones(states.shape[2] - 1), (0, 1), value=UNSEEN_CLASS)
    return (n[..., 0] + prior_counts).log().log_softmax(-1) + (density * varies).sum(-1)


def _learn(states: Tensor, x: Tensor, y: int) -> Tensor:
    """Welford's update of class y, in states (1, run_length, class, state)."""
    n, mean, scatter = states[:, :, y].split([1, len(x), len(x)], -1)
    learned = states.clone()
    learned[:, :, y] = torch.cat([n + 1, mean + (x - mean) / (n + 1), scatter + n / (n + 1) * (x - mean) ** 2], -1)
    return learned
