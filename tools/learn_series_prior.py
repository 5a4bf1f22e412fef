"""Learn the prior that `fslkit stream` predicts with, and write fslkit/apply/stream/learned_prior.py.

    python tools/learn_series_prior.py

It starts from BY_HAND and takes gradient steps through the filter, as MOCA does, to raise the likelihood of each next
value of generated series. No real series has a part in it. It takes about 90 CPU seconds.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

from fslkit.apply.stream import regression
from fslkit.apply.stream.rows import Rows, Series, prepare
from fslkit.apply.stream.trend import Prior

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import generated_series  # noqa: E402

OUT = Path(regression.__file__).with_name("learned_prior.py")
ABOUT = "The numbers of the flexible `trend.Prior`. `python tools/learn_series_prior.py` writes this file."
HAZARD, N_HYPOTHESES = 0.01, 10
SHAPES = ((50, 0), (100, 0), (200, 0), (100, 0), (300, 0), (120, 2)) * 3  # each batch's rows and features
ROWS_IN_A_BATCH = 3600
N_STEPS, LEARNING_RATE = 42, 0.2

# The kinds: a level, an autoregression about a line, a line, a random walk, and a smooth curve.
BY_HAND = {
    "weight": [1.0, 1.0, 1.0, 1.0, 1.0],
    "white": [1.0, 0.2, 1.0, 0.05, 0.05],
    "deviation": [0.01, 1.5, 0.01, 0.05, 0.05],
    "deviation_rows": [2.0, 3.0, 2.0, 2.0, 2.0],
    "level_wander": [1e-5, 1e-3, 1e-5, 1.0, 0.2],
    "slope_wander": [1e-9, 1e-6, 1e-8, 1e-4, 0.5],
    "slope_rows": [1e4, 1e4, 1e5, 1e3, 20.0],
    "slope_by_step": [1e-3, 0.3, 0.5, 0.3, 1.0],
    "slope_by_spread": [1e-4, 0.02, 0.02, 0.01, 0.02],
    "most_rows": [50.0, 20.0, 50.0, 5.0, 5.0],
    "noise_rows": [3.0] * 5,
    "noise_by_error": [0.8] * 5,
    "noise_by_jitter": [1e-9] * 5,
    "noise_by_spread": [1e-9] * 5,
    "jump_by_error": 2.0,
    "jump_by_spread": 1.0,
    "same_kind": 1.0,
    "wild_share": 0.002,
    "wild_again": 0.1,
    "hazard_rows": 1e30,
}
# The hazard is the user's, the noise has no floor, and a lone jump is likelier a switch than wild.
FIXED = "hazard_rows noise_rows noise_by_jitter noise_by_spread jump_by_error jump_by_spread wild_share wild_again"


def draw(shapes, seed):
    """A batch for each number of rows and of features."""
    random = np.random.default_rng(seed)

    def one(n_rows, n_features):
        return (
            generated_series.table(n_rows, n_features, random)
            if n_features
            else generated_series.series(n_rows, random)
        )

    return [[one(*shape) for _ in range(ROWS_IN_A_BATCH // shape[0])] for shape in shapes]


def rows_of(batch):
    return Rows.join([prepare(Series(each.y, each.x, each.times, each.period), hindsight=False) for each in batch])


def prediction_loss(prior, rows):
    """-log p(next value), in units of the step. It is clamped, and exact repeats are left out.

    Otherwise one far value could rule a step, and a kind with no noise at all would earn without bound.
    """
    steps = regression.run(rows, prior, HAZARD, N_HYPOTHESES)
    losses = -torch.stack([step.log_evidence for step in steps], 1) - rows.units.step.flatten(1).log()
    moved = (rows.y + rows.season).diff(prepend=rows.y[:, :1]).abs() > 1e-9 * rows.units.step.flatten(1)
    return losses[moved & rows.may_switch.bool()].clamp(-3, 10).mean()


def learn(batches, n_steps=N_STEPS):
    """Adam on the logarithms of the prior's numbers."""
    rows, fixed = [rows_of(batch) for batch in batches], FIXED.split()
    logs = {name: value.log().requires_grad_(name not in fixed) for name, value in Prior.of(BY_HAND)._asdict().items()}
    free = [value for value in logs.values() if value.requires_grad]
    optimiser = torch.optim.Adam(free, LEARNING_RATE, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, n_steps)
    for step in range(n_steps):
        prior = Prior(**{name: value.exp() for name, value in logs.items()})
        loss = prediction_loss(prior, rows[step % len(rows)])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(free, 1.0, error_if_nonfinite=True)
        optimiser.step()
        schedule.step()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    rounded = np.vectorize(lambda number: float(f"{number:.3g}"))
    return {name: rounded(value.detach().exp().squeeze().numpy()).tolist() for name, value in logs.items()}


def write(numbers, path):
    lines = "".join(f'    "{name}": {value},\n' for name, value in numbers.items())
    path.write_text(f'"""{ABOUT}"""\n\nFLEXIBLE = {{\n{lines}}}\n', encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=OUT)
    out = parser.parse_args().out
    torch.set_num_threads(1)
    write(learn(draw(SHAPES, seed=0)), out)
