"""The filter's whole predictive distribution, for drawing it."""

import torch
from torch import Tensor

from fslkit.moca.filter import Filter, Learner, Step, filter_step


@torch.no_grad()
def predictive_bands(
    learner: Learner,
    x: Tensor,
    y: Tensor,
    x_grid: Tensor,
    hazard: float,
    generator: torch.Generator,
    step: Step = filter_step,
) -> Tensor:
    """Before each point of one stream (t, 1): the mean and deviation of y at every input (grid, 1), as (t, grid, 2).

    They are integrals of the mixture's density over y from -15 to 15, so the learner may predict in any form.
    """
    y_grid = torch.linspace(-15, 15, 201).to(y)
    every_y = y_grid.repeat(len(x_grid))[:, None]
    running, bands = Filter(learner, 1, hazard, generator, step), []
    for x_t, y_t in zip(x.split(1), y.split(1), strict=True):
        on_grid = learner.predict(running.states.expand(len(x_grid), -1, -1), x_grid)
        log_likelihood = learner.log_likelihood(on_grid.predictions.repeat_interleave(len(y_grid), 0), every_y)
        log_prior = running.log_prior(on_grid)
        joint = log_prior[:, None] + log_likelihood.unflatten(0, (len(x_grid), -1))  # (x, y, run_length)
        density = joint.logsumexp(2).softmax(1)
        mean = density @ y_grid
        variance = (density * (y_grid - mean[:, None]).square()).sum(1)
        bands.append(torch.stack([mean, variance.sqrt()], 1))
        running.advance(learner.predict(running.states, x_t), x_t, y_t)
    return torch.stack(bands)
