"""Two balls bouncing in a box, by the rules of the MOCA study's simulator.

Positions are (simulation, frame, 4): x and y of ball 0, then of ball 1, with the box as the unit and y downwards.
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

_N_TRAIN, _N_TEST = 250, 32  # simulations
_STUDY_RADIUS = 0.059  # in boxes, as the study draws its first test simulation
_RADIUS, _GRAVITY, _START = (0.1, 1), (0.01, 0.1), (2, BOX)  # each is drawn uniformly
_SPEED = 0.5  # the norm of both balls' first velocities together
_STEPS_PER_FRAME = 2
_TIME_STEP = 1 / _STEPS_PER_FRAME
_FREE_FLIGHT_TOLERANCE = 0.002  # of an acceleration; it covers float32, and gravity's rounding to three decimals


class Simulations(NamedTuple):
    """250 training and 32 test simulations of 100 frames, in float32."""

    train: Tensor
    test: Tensor
    radius: float  # of the balls in the first test simulation, in boxes
    source: str
    from_study: bool


def load_simulations(dataset: str = "auto", repaired: bool = False) -> Simulations:
    """Load "study" for the study's files, "generated" for its recipe, or "auto" for the files if they can be had."""
    if repaired and dataset == "study":
        raise ValueError("repaired=True is not allowed with dataset='study', whose files come from the old simulator.")
    return study_files.choose("generated" if repaired else dataset, _study, lambda: _generated(repaired))


def _study() -> Simulations:
    train, test = (study_files.load(name)[0].float() for name in FILES)
    return Simulations(train, test, _STUDY_RADIUS, "the study's simulations", from_study=True)


def _generated(repaired: bool) -> Simulations:
    generator = torch.Generator().manual_seed(0)
    position, velocity, radius, gravity = random_starts(_N_TEST + _N_TRAIN, generator)
    frames = simulate(position, velocity, radius, gravity, repaired=repaired).float()
    test, train = frames.split([_N_TEST, _N_TRAIN])
    source = "repaired simulations" if repaired else "generated simulations"
    return Simulations(train, test, float(radius[0]) / BOX, source, from_study=False)


def random_starts(n: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `simulate` for n simulations, with both balls inside the box and apart."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64)

    radius = uniform(*_RADIUS, n)
    gravity = uniform(*_GRAVITY, n)
    position = uniform(*_START, n, 2, 2)  # (simulation, ball, axis)
    while True:  # rejection sampling
        in_wall = (position > BOX - radius[:, None, None]).flatten(1).any(1)
        overlapping = (position[:, 0] - position[:, 1]).norm(dim=1) < 2 * radius
        rejected = in_wall | overlapping
        if not rejected.any():
            break
        position[rejected] = uniform(*_START, int(rejected.sum()), 2, 2)

    direction = F.normalize(torch.randn(n, 4, generator=generator, dtype=torch.float64))
    velocity = _SPEED * direction.view(n, 2, 2)
    return position, velocity, radius, gravity


def simulate(
    position: Tensor, velocity: Tensor, radius: Tensor, gravity: Tensor, n_frames: int = 100, repaired: bool = False
) -> Tensor:
    """Run from positions and velocities (simulation, ball, axis), radii and gravities (simulation,), in its units."""
    radius = radius[:, None, None]
    acceleration = _downwards(gravity)[:, None]  # (simulation, 1, axis)
    frames = []
    for _ in range(n_frames):
        frames.append(position.flatten(1) / BOX)
        for _ in range(_STEPS_PER_FRAME):
            # Free flight.
            velocity = velocity + acceleration
            position = position + _TIME_STEP * velocity

            # A ball that touches a wall turns away from it.
            velocity = torch.where(position < radius, velocity.abs(), velocity)
            velocity = torch.where(position > BOX - radius, -velocity.abs(), velocity)
            if repaired:  # mirror a ball back by as far as it went into the wall
                position = 2 * position.clamp(radius, BOX - radius) - position

            # An elastic collision of equal masses swaps their velocities along the line between the centres.
            gap = position.flip(1) - position  # from each ball to the other
            touching = gap.norm(dim=2, keepdim=True) < 2 * radius
            normal = F.normalize(gap, dim=2)
            relative_velocity = velocity.flip(1) - velocity
            separation_speed = (relative_velocity * normal).sum(2, keepdim=True)
            if repaired:  # the study's balls collide even as they part, and so can stick together
                separation_speed = separation_speed.clamp(max=0)
            velocity = velocity + separation_speed * normal * touching
    return torch.stack(frames, 1)


def collisions(positions: Tensor) -> Tensor:
    """Whether each move (simulation, frame - 1) departs from free flight after the move before it. The first cannot.

    In free flight the acceleration is gravity, taken to be the commonest downward acceleration of its simulation.
    A ball that rests on the floor has none, and so collides at every move.
    """
    acceleration = BOX * positions.diff(n=2, dim=1).unflatten(2, (2, 2))  # (simulation, frame - 2, ball, axis)
    vertical = acceleration[..., 1].round(decimals=3)
    gravity = torch.stack([each[each > 0].mode().values for each in vertical])
    residual = acceleration - _downwards(gravity)[:, None, None]
    collided = residual.flatten(2).abs().amax(2) > _FREE_FLIGHT_TOLERANCE
    return F.pad(collided, (1, 0))  # False for the first move


def random_clips(simulations: Tensor, n_clips: int, n_frames: int, generator: torch.Generator) -> Tensor:
    """A run of consecutive frames from each of `n_clips` distinct simulations: (clip, n_frames, 4)."""
    rows = torch.randperm(len(simulations), generator=generator)[:n_clips, None]
    n_starts = simulations.shape[1] - n_frames + 1
    starts = torch.randint(n_starts, rows.shape, generator=generator)
    return simulations[rows, starts + torch.arange(n_frames)]


def _downwards(magnitude: Tensor) -> Tensor:
    """The vectors (0, magnitude), as (simulation, axis)."""
    return F.pad(magnitude[:, None], (1, 0))
