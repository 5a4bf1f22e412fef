"""The study's LSTM meta-learner for the bouncing balls, and its roll-out under the filter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.datasets.balls import BOX
from fslkit.moca.filter import Filter, Learner, Predictive, Step, filter_step
from fslkit.moca.layers import ModuleWithSettings, mlp

HIDDEN = 64  # the width of the LSTM's hidden state, and of its cell state
CODE = 8  # the width of an encoded position
COORDINATES = 4  # x and y of two balls
OUTPUTS = ("move", "tanh", "position")
_SMALLEST_SQUARED_ERROR = 1e-12


class LSTMLearner(ModuleWithSettings):
    """Predicts the next move from the position. A state is the LSTM's hidden and cell states, and the last move.

    `output` says what the decoder gives: the "move", the move through a "tanh", or the next "position".
    """

    settings = ("output_index",)

    def __init__(self, output: str = "move"):
        super().__init__()
        if output not in OUTPUTS:
            raise ValueError(f"output={output!r} is not allowed: it must be one of move, tanh, position.")
        self.output_index = OUTPUTS.index(output)
        self.encoder = mlp(COORDINATES, 8, 16, CODE)
        self.cell = nn.LSTMCell(CODE + COORDINATES, HIDDEN)
        self.decoder = mlp(HIDDEN + CODE, 128, COORDINATES)

    @property
    def output(self) -> str:
        """What the decoder gives."""
        return OUTPUTS[self.output_index]

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """As in the study: fresh Gaussian noise for the LSTM, and no last move."""
        noise = torch.randn(n_streams, 1, 2 * HIDDEN, generator=generator).to(self.cell.weight_hh)
        return F.pad(noise, (0, COORDINATES))

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are moves (stream, run_length, 4). The LSTM takes its step here; `update` only adds the move."""
        n_streams, n_run_lengths = states.shape[:2]

        # The LSTM takes every hypothesis of every stream as one batch.
        hidden, cell, last_move = states.flatten(0, 1).split([HIDDEN, HIDDEN, COORDINATES], 1)
        code = self.encoder(x).repeat_interleave(n_run_lengths, 0)
        hidden, cell = self.cell(torch.cat([code, last_move], 1), (hidden, cell))

        axes = (n_streams, n_run_lengths)
        hidden, cell, code = (part.unflatten(0, axes) for part in (hidden, cell, code))
        return Predictive(self._decode(hidden, code, x[:, None]), torch.cat([hidden, cell], 2))

    def _decode(self, hidden: Tensor, code: Tensor, position: Tensor) -> Tensor:
        """The move (..., 4), from the LSTM's hidden state, and the position with its code."""
        decoded = self.decoder(torch.cat([hidden, code], -1))
        if self.output == "position":
            return BOX * (decoded - position)
        return decoded.tanh() if self.output == "tanh" else decoded

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The study's inverse squared error, which is no density. The floor keeps an exact hit finite."""
        squared_error = (predictions - y[:, None]).square().sum(-1)
        return -squared_error.clamp_min(_SMALLEST_SQUARED_ERROR).log()

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Append the true move y (stream, 4) to the states that `predict` returned."""
        last_move = y[:, None].expand(-1, states.shape[1], -1)
        return torch.cat([states, last_move], -1)


def predict_moves(
    learner: Learner, x: Tensor, hazard: float, generator: torch.Generator, step: Step = filter_step
) -> Tensor:
    """From true positions (simulation, frame, 4), predict each move one frame ahead: (simulation, frame - 1, 4).

    A hazard of 0 gives the baseline that conditions on everything.
    """
    return torch.stack(_follow(Filter(learner, len(x), hazard, generator, step), x), 1)


def forecast(
    learner: Learner, given: Tensor, n_frames: int, hazard: float, generator: torch.Generator, step: Step = filter_step
) -> Tensor:
    """Continue positions (simulation, frame, 4) to `n_frames` in all, taking each predicted move for the true one."""
    running = Filter(learner, len(given), hazard, generator, step)
    _follow(running, given)
    positions = list(given.unbind(1))
    while len(positions) < n_frames:
        position = positions[-1]
        predictive = learner.predict(running.states, position)
        move = _mean(running.log_prior(predictive), predictive.predictions)
        positions.append(position + move / BOX)
        running.advance(predictive, position, BOX * (positions[-1] - position))
    return torch.stack(positions, 1)


def _follow(running: Filter, positions: Tensor) -> list[Tensor]:
    """Show the filter true positions (simulation, frame, 4). Returns its prediction (simulation, 4) of each move."""
    moves = BOX * positions.diff(dim=1)  # positions are in boxes, and moves in the simulator's units
    predicted = []
    for position, move in zip(positions[:, :-1].unbind(1), moves.unbind(1), strict=True):
        point = running.advance(running.learner.predict(running.states, position), position, move)
        predicted.append(_mean(point.log_prior, point.predictions))
    return predicted


def _mean(log_belief: Tensor, moves: Tensor) -> Tensor:
    """The belief's weighted mean of moves (simulation, run_length, 4)."""
    return (log_belief.exp()[..., None] * moves).sum(1)
