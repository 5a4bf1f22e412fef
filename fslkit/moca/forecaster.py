"""The kit's own forecaster for the bouncing balls: a real likelihood under the filter, and a head that looks ahead."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.datasets.balls import BOX
from fslkit.moca.filter import Filter, Predictive, Step, filter_step
from fslkit.moca.layers import ModuleWithSettings, mlp

HIDDEN = 24  # the width of each ball's GRU state
CODE = 48  # the width of an encoded input
N_AHEAD = 90  # frames that the second head forecasts
N_FEATURES = 18  # numbers in one ball's view of an input
LONGEST = 8  # hypotheses kept while sampling, since training shows the model no longer run

# How each component of the mixture starts out weighing the last move, and the one before it.
GAINS = (
    (1.0, 0.0),  # flying on
    (0.0, 0.0),  # turning within this frame
    (-1.0, 0.0),  # having turned at its start
    (0.0, -1.0),  # having turned within the last one
    (0.5, 0.0),  # anything else
)

# An input's last axis. Each part is x and y of the first ball, and then of the second.
_POSITIONS = slice(0, 4)
_LAST_MOVE = slice(4, 8)
_EARLIER_MOVE = slice(8, 12)

_N_BALLS = 2
_N_COORDINATES = 4
_N_OUTPUTS = 5  # for each component: a logit, two gains, an offset and a standard deviation
_CORRECTION_SCALE = 0.05  # keeps an untrained decoder's means close to what `GAINS` gives
_MOVE_SCALE = 2.5  # brings a move to about unit size


class Forecaster(ModuleWithSettings):
    """A `Learner` whose input is the positions and the last two moves (stream, 12), and whose label is the next move.

    Both balls go through the same weights. A state is a GRU's for each ball, and a prediction is a mixture of Gaussians
    for each coordinate. A second head reads the belief's mean state, and gives the mean of the next 90 frames at once.
    """

    settings = ("hazard",)

    def __init__(self, hazard: float = 0.01):
        super().__init__()
        self.hazard = hazard
        self.start = nn.Parameter(torch.zeros(HIDDEN))  # the GRU's state at the start of a task
        self.encoder = mlp(N_FEATURES, 96, 96, CODE)
        self.reader = mlp(N_FEATURES + 2 * _N_COORDINATES, 64, 16)  # from a labelled point to the GRU's input
        self.cell = nn.GRUCell(16, HIDDEN)
        self.recall = nn.Linear(HIDDEN, CODE)  # from the GRU's state to the decoder's input
        self.decoder = nn.Sequential(nn.ReLU(), *mlp(CODE, CODE, 2 * _N_OUTPUTS * len(GAINS)))
        self.gains = nn.Parameter(torch.tensor(GAINS).T.clone(), requires_grad=False)
        self.head = mlp(N_FEATURES + _N_BALLS * HIDDEN, 256, 256, 256, 2 * N_AHEAD)

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """The learned first state for each ball, as (stream, 1, 2 · HIDDEN)."""
        return self.start.repeat(_N_BALLS).expand(n_streams, 1, -1)

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are (stream, run_length, coordinate, 3, component): a log weight, a mean and a log σ."""
        code = self.encoder(_features(x))[:, None] + self.recall(states.unflatten(2, (_N_BALLS, HIDDEN)))
        outputs = self.decoder(code).view(*states.shape[:2], _N_COORDINATES, _N_OUTPUTS, -1)
        logits, last_correction, earlier_correction, offset, raw_std = outputs.unbind(3)

        # A component's mean is linear in the last two moves.
        last_gain = self.gains[0] + _CORRECTION_SCALE * last_correction
        earlier_gain = self.gains[1] + _CORRECTION_SCALE * earlier_correction
        last_move = x[:, None, _LAST_MOVE, None]
        earlier_move = x[:, None, _EARLIER_MOVE, None]
        mean = last_gain * last_move + earlier_gain * earlier_move + _CORRECTION_SCALE * offset

        log_std = 5.5 * (raw_std + 0.3).sigmoid() - 6  # σ lies between 0.0025 and 0.6
        log_weight = (2 * logits).log_softmax(3)
        return Predictive(torch.stack([log_weight, mean, log_std], 3), states)

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The mixture's log density of the move y (stream, 4), summed over coordinates: (stream, run_length)."""
        log_weight, mean, log_std = predictions.unbind(3)
        z = (y[:, None, :, None] - mean) * (-log_std).exp()
        log_components = log_weight - 0.5 * z.square() - log_std - 0.5 * math.log(2 * math.pi)
        return log_components.logsumexp(3).sum(2)

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """One GRU step for each ball of each hypothesis."""
        acceleration = _own_then_other(y - x[:, _LAST_MOVE])
        magnified = (8 * acceleration).tanh()  # gravity shows at this fine scale, and a collision at the coarse one
        gru_input = self.reader(torch.cat([_features(x), acceleration, magnified], 2))  # (stream, ball, 16)
        gru_input = gru_input[:, None].expand(-1, states.shape[1], -1, -1)  # once for each run length
        hidden = self.cell(gru_input.flatten(0, 2), states.reshape(-1, HIDDEN))
        return hidden.view(states.shape)

    def forward(self, given: Tensor, generator: torch.Generator, step: Step = filter_step) -> tuple[Tensor, Tensor]:
        """Filter positions (simulation, frame, 4).

        Returns the loss of each move after the first two (simulation, frame - 3), and from each frame after the first
        two, the mean forecast of the 90 that follow (simulation, frame - 2, 90, 4).
        """
        x = _inputs(given)
        n_steps = x.shape[1]
        losses, mean_states = [], []
        running = Filter(self, len(given), self.hazard, generator, step)
        for t in range(n_steps):
            belief = running.log_belief.exp()
            mean_states.append((belief[..., None] * running.states).sum(1))
            if t + 1 < n_steps:
                next_move = x[:, t + 1, _LAST_MOVE]
                point = running.advance(self.predict(running.states, x[:, t]), x[:, t], next_move)
                losses.append(point.losses())

        head_input = torch.cat([_features(x), _own_then_other(torch.stack(mean_states, 1))], 3)
        by_ball = self.head(head_input).unflatten(3, (N_AHEAD, 2))  # (simulation, t, ball, frame ahead, 2)
        centred = by_ball.transpose(2, 3).flatten(3)
        return torch.stack(losses, 1), 0.5 + 0.25 * centred  # from -2..2 back to the box's 0..1

    def mean_forecast(self, given: Tensor, generator: torch.Generator, step: Step = filter_step) -> Tensor:
        """Continue positions (simulation, frame, 4) by the expected positions of the next 90 frames."""
        _, forecasts = self(given, generator, step)
        return torch.cat([given, forecasts[:, -1]], 1)

    def sample_forecast(
        self, given: Tensor, n_frames: int, generator: torch.Generator, step: Step = filter_step
    ) -> Tensor:
        """Continue positions (simulation, frame, 4) to `n_frames` in all, with one possible future."""
        positions = list(given.unbind(1))
        running = Filter(self, len(given), self.hazard, generator, step)
        for t in range(2, n_frames - 1):
            x = _inputs(torch.stack(positions[t - 2 : t + 1], 1))[:, 0]
            predictive = self.predict(running.states, x)
            if t + 1 == len(positions):  # past the given frames
                sampled = _sample_move(running.log_prior(predictive), predictive.predictions, generator)
                positions.append(positions[t] + sampled / BOX)
            running.advance(predictive, x, BOX * (positions[t + 1] - positions[t]))

            running.log_belief = running.log_belief[:, :LONGEST].log_softmax(1)
            running.states = running.states[:, :LONGEST]
        return torch.stack(positions, 1)


def _sample_move(log_belief: Tensor, predictions: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a run length and a component, and return its mean (stream, 4). Drawing its noise too would build up."""
    streams = torch.arange(len(log_belief), device=log_belief.device)
    run_length = _sample_index(log_belief, generator)
    log_weight, mean, _ = predictions[streams, run_length].unbind(2)
    component = _sample_index(log_weight, generator)
    return mean.gather(2, component[..., None])[..., 0]


def _inputs(positions: Tensor) -> Tensor:
    """Each frame after the first two, beside the two moves that led to it: (simulation, frame - 2, 12)."""
    moves = BOX * positions.diff(dim=1)
    return torch.cat([positions[:, 2:], moves[:, 1:], moves[:, :-1]], 2)


def _own_then_other(pairs: Tensor) -> Tensor:
    """From (..., 2n), the first ball's numbers and then the second's, to each ball's own view (..., ball, 2n)."""
    return torch.stack([pairs, pairs.roll(pairs.shape[-1] // 2, -1)], -2)


def _features(x: Tensor) -> Tensor:
    """Each ball's view of an input (..., 12), at about unit scale: (..., ball, 18)."""
    positions = _own_then_other(4 * x[..., _POSITIONS] - 2)  # the box now runs from -2 to 2
    last_moves = _own_then_other(_MOVE_SCALE * x[..., _LAST_MOVE])
    earlier_moves = _own_then_other(_MOVE_SCALE * x[..., _EARLIER_MOVE])
    own_position, other_position = positions[..., :2], positions[..., 2:]
    own_move, other_move = last_moves[..., :2], last_moves[..., 2:]

    # What warns of a collision with the other ball.
    gap = other_position - own_position
    distance = gap.norm(dim=-1, keepdim=True).clamp_min(1e-6)
    closing_speed = ((own_move - other_move) * gap / distance).sum(-1, keepdim=True)
    direction = gap / distance

    # What warns of one with a wall. It is 0 unless one more such move would end near a wall.
    next_position = own_position + 0.16 * own_move  # 0.16 = 4 / (BOX · _MOVE_SCALE)
    near_wall = 3 * F.softshrink(next_position, 1.6)

    return torch.cat([positions, last_moves, earlier_moves, direction, 2 * distance - 3, closing_speed, near_wall], -1)


def _sample_index(log_probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Draw an index along the last axis, by the Gumbel-max trick: -log of an exponential draw is a Gumbel draw."""
    exponential = torch.empty(log_probabilities.shape).exponential_(generator=generator).to(log_probabilities)
    return (log_probabilities - exponential.log()).argmax(-1)
