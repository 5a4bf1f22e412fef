"""Recurrent layers in plain operations. torch's fused ones cannot be batched, and cuDNN's have no second derivative.

Each function takes the arguments that torch.nn passes to the fused one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_State = Sequence[Tensor]  # the hidden state (example, feature), and for an LSTM then its cell state
_Step = Callable[[Tensor, Tensor, _State], _State]  # from W_ih x + b_ih, W_hh h + b_hh and the state to the next state


def _tanh_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return [torch.tanh(from_input + from_hidden)]


def _relu_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return [torch.relu(from_input + from_hidden)]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, -1)
    reset = torch.sigmoid(input_reset + hidden_reset)
    update = torch.sigmoid(input_update + hidden_update)
    new = torch.tanh(input_new + reset * hidden_new)
    return [(1 - update) * new + update * state[0]]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    input_gate, forget_gate, new, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * new.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _cell(step: _Step, x: Tensor, state: Tensor | _State, *weights: Tensor) -> Tensor | _State:
    """One time step, as in `nn.LSTMCell`."""
    w_ih, w_hh, b_ih, b_hh = weights
    if isinstance(state, Tensor):
        return step(F.linear(x, w_ih, b_ih), F.linear(state, w_hh, b_hh), [state])[0]
    return tuple(step(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state))


def _scan(step: _Step, x: Tensor, state: _State, weights: Sequence[Tensor], has_bias: bool) -> tuple[Tensor, _State]:
    """One layer in one direction, over x (time, example, feature). Returns every hidden state, and the last state."""
    w_ih, w_hh, *others = weights
    b_ih, b_hh, *projection = others if has_bias else [None, None, *others]
    outputs = []
    for from_input in F.linear(x, w_ih, b_ih):
        state = step(from_input, F.linear(state[0], w_hh, b_hh), state)
        if projection:
            state = [F.linear(state[0], *projection), state[1]]
        outputs.append(state[0])
    return torch.stack(outputs), state


def _layers(fused: Callable, step: _Step, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """A stack of layers, as in `nn.LSTM`. Returns the outputs, and then each part of the last states."""
    if not isinstance(arguments[2], bool):  # a packed sequence, whose lengths come before the states
        with torch.backends.cudnn.flags(enabled=False):
            return fused(x, *arguments)
    first_states, weights, has_bias, n_layers, dropout, training, bidirectional, batch_first = arguments
    parts = [first_states] if isinstance(first_states, Tensor) else first_states  # each (scan, example, feature)
    n_directions = 2 if bidirectional else 1
    n_weights = len(weights) // (n_layers * n_directions)  # of one scan

    x = x.transpose(0, 1) if batch_first else x
    last_states = []
    for layer in range(n_layers):
        x = F.dropout(x, dropout, training) if layer > 0 else x
        directions = []
        for backwards in range(n_directions):
            scan = layer * n_directions + backwards
            state = [part[scan] for part in parts]
            own_weights = weights[scan * n_weights : (scan + 1) * n_weights]
            outputs, last_state = _scan(step, x.flip(0) if backwards else x, state, own_weights, has_bias)
            directions.append(outputs.flip(0) if backwards else outputs)
            last_states.append(last_state)
        x = torch.cat(directions, -1)
    x = x.transpose(0, 1) if batch_first else x
    return x, *(torch.stack(part) for part in zip(*last_states, strict=True))


PLAIN_RECURRENCES: dict[Callable, Callable] = {
    torch.rnn_tanh: partial(_layers, torch.rnn_tanh, _tanh_step),
    torch.rnn_relu: partial(_layers, torch.rnn_relu, _relu_step),
    torch.gru: partial(_layers, torch.gru, _gru_step),
    torch.lstm: partial(_layers, torch.lstm, _lstm_step),
    torch.rnn_tanh_cell: partial(_cell, _tanh_step),
    torch.rnn_relu_cell: partial(_cell, _relu_step),
    torch.gru_cell: partial(_cell, _gru_step),
    torch.lstm_cell: partial(_cell, _lstm_step),
}
