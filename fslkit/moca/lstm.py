"""The study's LSTM meta-learner for the bouncing balls, and its roll-out under the filter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.datasets.balls import BOX
from fslkit.moca import filter
from fslkit.moca._layers import mlp

HIDDEN, CODE, COORDINATES = 64, 8, 4


class LSTMLearner(nn.Module):
    """Predicts the next move from the position. A state is the LSTM's hidden and cell states, and the last move.

    `output` says what the decoder gives: the "move", the move through a "tanh", or the next "position".
    """

    def __init__(self, output: str = "move"):
        super().__init__()
        if output not in ("move", "tanh", "position"):
            raise ValueError(f"output={output!r} is not allowed: it must be one of move, tanh, position.")
        self.output = output
        self.encoder = mlp(COORDINATES, 8, 16, CODE)
        self.cell = nn.LSTMCell(CODE + COORDINATES, HIDDEN)
        self.decoder = mlp(HIDDEN + CODE, 128, COORDINATES)

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """As in the study: fresh Gaussian noise for the LSTM, and no last move."""
        noise = torch.randn(n_streams, 1, 2 * HIDDEN, generator=generator).to(self.cell.weight_hh)
        return F.pad(noise, (0, COORDINATES))

    def predict(self, states: Tensor, x: Tensor) -> filter.Guess:
        hidden, cell, last_move = states.flatten(0, 1).split([HIDDEN, HIDDEN, COORDINATES], 1)
        code = self.encoder(x).repeat_interleave(states.shape[1], 0)
        hidden, cell = self.cell(torch.cat([code, last_move], 1), (hidden, cell))
        moves = self.decoder(torch.cat([hidden, code], 1))
        if self.output == "tanh":
            moves = moves.tanh()
        elif self.output == "position":
            moves = BOX * (moves - x.repeat_interleave(states.shape[1], 0))
        return filter.Guess(*(part.unflatten(0, states.shape[:2]) for part in (moves, torch.cat([hidden, cell], 1))))

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The study's inverse squared error, which is no density. The floor keeps an exact hit finite."""
        return -(predictions - y[:, None]).square().sum(-1).clamp_min(1e-12).log()

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([states, y[:, None].expand(-1, states.shape[1], -1)], -1)


def predict_moves(learner: filter.Learner, x: Tensor, hazard: float, generator: torch.Generator) -> Tensor:
    """From true positions (simulation, frame, 4), predict each move one frame ahead: (simulation, frame - 1, 4).

    A hazard of 0 gives the baseline that conditions on everything.
    """
    return _roll(learner, x, x.shape[1], hazard, generator)[1]


def forecast(
    learner: filter.Learner, given: Tensor, n_frames: int, hazard: float, generator: torch.Generator
) -> Tensor:
    """Continue positions (simulation, frame, 4) to `n_frames` in all, taking each predicted move for the true one."""
    return _roll(learner, given, n_frames, hazard, generator)[0]


def _roll(
    learner: filter.Learner, given: Tensor, n_frames: int, hazard: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns positions and predicted moves. Positions are in boxes, and moves in the simulator's units."""
    positions, predicted = list(given.unbind(1)), []
    hypotheses = filter.start(learner, len(given), generator)
    for t in range(n_frames - 1):
        hypotheses, moves = filter.predict(learner, hypotheses, positions[t])
        predicted.append((hypotheses.log_belief.exp()[..., None] * moves).sum(1))
        if t + 1 == len(positions):
            positions.append(positions[t] + predicted[t] / BOX)
        move = BOX * (positions[t + 1] - positions[t])
        hypotheses = filter.update(learner, hypotheses, moves, positions[t], move)
        hypotheses = filter.advance(learner, hypotheses, hazard, generator)
    return torch.stack(positions, 1), torch.stack(predicted, 1)
