"""Two balls bouncing in a box, by the rules of the MOCA study's simulator.

Positions are (simulation, frame, 4): ball 0 across and down, then ball 1 across and down, with the box as the unit.
Nothing pushes a ball back once it is inside a wall, so a slow one can sink through the floor, to beyond 1.
The `repaired` simulator keeps its balls in the box, and so gives other data.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.datasets import study_files

BOX = 10.0  # the side of the box in the simulator's units
FILES = ("bouncingBalls_train.pt", "bouncingBalls_test.pt")


class Simulations(NamedTuple):
    """250 training and 32 test simulations of 100 frames, in float32."""

    train: Tensor
    test: Tensor
    radius: float  # of the balls in the first test simulation, in boxes
    source: str
    from_study: bool


def load_simulations(dataset: str = "auto", repaired: bool = False) -> Simulations:
    """Load "study" for the study's files, "generated" for its recipe, or "auto" for the files if they are on disk."""
    if repaired and dataset == "study":
        raise ValueError("repaired=True is not allowed with dataset='study', whose files come from the old simulator.")
    if not repaired and study_files.wanted(dataset, *FILES):
        train, test = (study_files.load(name)[0].float() for name in FILES)
        return Simulations(train, test, 0.059, "the study's simulations", from_study=True)  # as the study draws it
    position, velocity, radius, gravity = random_starts(32 + 250, torch.Generator().manual_seed(0))
    frames = simulate(position, velocity, radius, gravity, repaired=repaired).float()
    source = "repaired simulations" if repaired else "generated simulations"
    return Simulations(frames[32:], frames[:32], float(radius[0]) / BOX, source, from_study=False)


def random_starts(n: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `simulate` for n simulations, with both balls inside the box and apart."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64)

    radius, gravity, position = uniform(0.1, 1, n), uniform(0.01, 0.1, n), uniform(2, BOX, n, 2, 2)
    while True:
        in_wall = (position > BOX - radius[:, None, None]).flatten(1).any(1)
        bad = in_wall | ((position[:, 0] - position[:, 1]).norm(dim=1) < 2 * radius)
        if not bad.any():
            break
        position[bad] = uniform(2, BOX, int(bad.sum()), 2, 2)
    velocity = 0.5 * F.normalize(torch.randn(n, 4, generator=generator, dtype=torch.float64)).view(n, 2, 2)
    return position, velocity, radius, gravity


def simulate(
    position: Tensor, velocity: Tensor, radius: Tensor, gravity: Tensor, n_frames: int = 100, repaired: bool = False
) -> Tensor:
    """Run from positions and velocities (simulation, ball, axis), radii and gravities (simulation,), in its units."""
    radius, fall = radius[:, None, None], F.pad(gravity[:, None, None], (1, 0))
    frames = []
    for _ in range(n_frames):
        frames.append(position.flatten(1) / BOX)
        for _ in range(2):
            velocity = velocity + fall
            position = position + 0.5 * velocity
            velocity = torch.where(position < radius, velocity.abs(), velocity)
            velocity = torch.where(position > BOX - radius, -velocity.abs(), velocity)
            if repaired:  # mirror a ball back by as far as it went into the wall
                position = 2 * position.clamp(radius, BOX - radius) - position
            gap = position.flip(1) - position  # from each ball to the other
            normal = F.normalize(gap, dim=2)
            parting = ((velocity.flip(1) - velocity) * normal).sum(2, keepdim=True)
            exchange = (parting.clamp(max=0) if repaired else parting) * normal  # the study's balls can stick together
            velocity = velocity + exchange * (gap.norm(dim=2, keepdim=True) < 2 * radius)
    return torch.stack(frames, 1)


def collisions(positions: Tensor) -> Tensor:
    """Whether each move (simulation, frame - 1) departs from free flight after the move before it. The first cannot.

    In free flight each move gains the same step downwards, which is the commonest positive one of its simulation.
    A ball that rests on the floor gains none, and so collides at every move.
    """
    gains = BOX * positions.diff(n=2, dim=1).unflatten(2, (2, 2))
    fall = torch.stack([each[each > 0].mode().values for each in gains[..., 1].round(decimals=3)])
    return F.pad((gains - F.pad(fall[:, None], (1, 0))[:, None, None]).flatten(2).abs().amax(2) > 0.002, (1, 0))


def random_clips(simulations: Tensor, n_clips: int, n_frames: int, generator: torch.Generator) -> Tensor:
    """A run of consecutive frames from each of `n_clips` distinct simulations: (clip, n_frames, 4)."""
    rows = torch.randperm(len(simulations), generator=generator)[:n_clips, None]
    starts = torch.randint(simulations.shape[1] - n_frames + 1, rows.shape, generator=generator)
    return simulations[rows, starts + torch.arange(n_frames)]
