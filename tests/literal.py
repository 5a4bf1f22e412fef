"""The study's models in their literal form: every hypothesis is recomputed from its own points at every step.

The tests hold the kit to these, and benchmarks/moca.py times it beside them.
"""

import torch
import torch.nn.functional as F


def age(weights, hazard):
    return F.pad((1 - hazard) * weights / weights.sum(-1, keepdim=True), (1, 0), value=hazard)


def cnp_window(cnp, stream, t, run_length, noise):
    """p(y_t | x_t, the `run_length` points before it). `noise` holds each step's summary of an empty window."""
    x, y = stream.x[t - run_length : t], stream.y[t - run_length : t]
    summary = torch.cat([cnp.encoder(x[y == label]).sum(0) / 2 for label in (0, 1)]) if run_length else noise[t]
    return cnp.decoder(torch.cat([stream.x[t], summary])).softmax(0)


def cnp_loss(cnp, stream, hazard, noise):
    weights, loss = stream.x.new_ones(1), 0
    for t, label in enumerate(stream.y):
        weights = weights * torch.stack([cnp_window(cnp, stream, t, r, noise)[label] for r in range(t + 1)])
        loss = loss - weights.sum().log()
        weights = age(weights, hazard)
    return loss


def lstm_moves(learner, x, hazard, generator):
    y, weights, moves = 10 * x.diff(dim=1), x.new_ones(len(x), 1), []
    for t in range(y.shape[1]):
        guesses = []
        for start in range(t, -1, -1) if hazard else [0]:
            state, last_move = learner.prior(len(x), generator)[:, 0, :128].chunk(2, 1), x.new_zeros(len(x), 4)
            codes = learner.encoder(x[:, start : t + 1]).unbind(1)
            for frame, code in enumerate(codes, start):
                state, last_move = learner.cell(torch.cat([code, last_move], 1), state), y[:, frame]
            guesses.append(learner.decoder(torch.cat([state[0], codes[-1]], 1)))
        guesses = torch.stack(guesses, 1)
        moves.append((weights[..., None] * guesses).sum(1))
        if hazard:
            weights = age(weights / (guesses - y[:, t, None]).square().sum(2), hazard)
    return torch.stack(moves, 1)
