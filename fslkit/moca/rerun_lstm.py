"""The study's own form of its LSTM under the filter: every window is run again, from fresh noise, at every step."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fslkit.moca.filter import Predictive
from fslkit.moca.lstm import CODE, COORDINATES, HIDDEN, LSTMLearner

_WINDOWS_AT_ONCE = 12  # they are padded to the longest, so more would waste work


class RerunLSTM(LSTMLearner):
    """`LSTMLearner` with no state carried forward. A stream costs the cube of its length, and not the square.

    A hypothesis's state is the first position and move of its window, so that the states together are the stream so
    far. It therefore needs every run length: a hazard above 0, and no pruning.
    """

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """An empty window. The generator is kept for `predict`, which draws the noise."""
        self._generator = generator
        return self.cell.weight_hh.new_zeros(n_streams, 1, 2 * COORDINATES)

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are moves (stream, run_length, 4)."""
        n_streams, n_run_lengths = states.shape[:2]
        noise = torch.randn(n_run_lengths, n_streams, 2 * HIDDEN, generator=self._generator).to(states)

        # What the LSTM reads at each frame, counting back from this one: the position, and the move that led to it.
        positions, moves = states[:, 1:].split(COORDINATES, 2)
        codes = self.encoder(torch.cat([x[:, None], positions], 1))
        by_lag = torch.cat([codes, F.pad(moves, (0, 0, 0, 1))], 2)

        # The activations of a batch of 100-frame clips would take gigabytes, so the backward pass makes them again.
        hidden = checkpoint(self._run_windows, by_lag, noise, use_reentrant=False)
        code = codes[:, :1].expand(-1, n_run_lengths, -1)
        return Predictive(self._decode(hidden, code, x[:, None]), states)

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """This point becomes the first of the window that was empty."""
        return torch.cat([torch.cat([x, y], 1)[:, None], states[:, 1:]], 1)

    def _run_windows(self, by_lag: Tensor, noise: Tensor) -> Tensor:
        """The last hidden state of each window (stream, run_length, 64), from inputs (stream, lag, 12)."""
        weights = [self.cell.weight_ih, self.cell.weight_hh, self.cell.bias_ih, self.cell.bias_hh]
        last_states = []
        for shortest in range(0, len(noise), _WINDOWS_AT_ONCE):
            starts = noise[shortest : shortest + _WINDOWS_AT_ONCE]  # (window, stream, 128)
            frames = torch.arange(shortest + len(starts), device=noise.device)
            run_lengths = frames[shortest:]
            lags = (run_lengths - frames[:, None]).clamp_min(0)  # past its end a window repeats its last frame
            windows = by_lag.transpose(0, 1)[lags]  # (frame, window, stream, 12)
            windows[0, ..., CODE:] = 0  # no move leads to a window's first frame

            state = [part.contiguous() for part in starts.flatten(0, 1)[None].chunk(2, 2)]
            outputs, _, _ = torch.lstm(
                windows.flatten(1, 2),
                state,
                weights,
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=False,
            )
            last_states.append(outputs.unflatten(1, starts.shape[:2])[run_lengths, run_lengths - shortest])
        return torch.cat(last_states).transpose(0, 1)
