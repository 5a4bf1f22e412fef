"""Two balls bouncing in a box, by the rules of the MOCA study's simulator.

Positions are (simulation, frame, 4): ball 0 across and down, then ball 1 across and down, with the box as the unit.
Nothing pushes a ball back once it is inside a wall, so a slow one can sink through the floor, to beyond 1.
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


def load_simulations(dataset: str = "auto") -> Simulations:
    """Load "study" for the study's files, "generated" for its recipe, or "auto" for the files if they are on disk."""
    if study_files.wanted(dataset, *FILES):
        train, test = (study_files.load(name)[0].float() for name in FILES)
        return Simulations(train, test, 0.059, "the study's simulations", from_study=True)  # as the study draws it
    position, velocity, radius, gravity = random_starts(32 + 250, torch.Generator().manual_seed(0))
    frames = simulate(position, velocity, radius, gravity).float()
    return Simulations(frames[32:], frames[:32], float(radius[0]) / BOX, "generated simulations", from_study=False)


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


def simulate(position: Tensor, velocity: Tensor, radius: Tensor, gravity: Tensor, n_frames: int = 100) -> Tensor:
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
            gap = position.flip(1) - position  # from each ball to the other
            normal = F.normalize(gap, dim=2)
            exchange = ((velocity.flip(1) - velocity) * normal).sum(2, keepdim=True) * normal
            velocity = velocity + exchange * (gap.norm(dim=2, keepdim=True) < 2 * radius)
    return torch.stack(frames, 1)


def random_clips(simulations: Tensor, n_clips: int, n_frames: int, generator: torch.Generator) -> Tensor:
    """A run of consecutive frames from each of `n_clips` distinct simulations: (clip, n_frames, 4)."""
    rows = torch.randperm(len(simulations), generator=generator)[:n_clips, None]
    starts = torch.randint(simulations.shape[1] - n_frames + 1, rows.shape, generator=generator)
    return simulations[rows, starts + torch.arange(n_frames)]
