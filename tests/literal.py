"""The plain twins of the kit's fast paths. The tests hold the kit to these, and the benchmarks time it beside them.

For MOCA, every hypothesis is recomputed from its own points at every step. For Firth, one episode is fitted at a time.
"""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression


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


def torch_loop(head, features, labels, start, orders, penalty):
    """One episode and one penalty with ordinary modules and optimiser. Returns a function from features to logits."""
    network = torch.nn.Sequential()
    for weights in start:
        layer = torch.nn.Linear(
            len(weights) - (not head.cosine), weights.shape[1], not head.cosine, dtype=weights.dtype
        )
        layer.weight.data = weights[: layer.in_features].T.contiguous()
        if head.cosine:
            torch.nn.utils.parametrizations.weight_norm(layer)
        else:
            layer.bias.data.zero_()
        network.extend([torch.nn.ReLU(), layer] if len(network) else [layer])

    def model(x):
        return head.scale * network(x / (x.norm(dim=1, keepdim=True) + 1e-5)) if head.cosine else network(x)

    optimiser = torch.optim.SGD(network.parameters(), head.lr, head.momentum, head.dampening, head.weight_decay)
    shares = labels.bincount().to(features) / len(labels)
    for order in orders:
        for rows in order.split(head.batch_size):
            log_p = model(features[rows]).log_softmax(1)
            loss = F.nll_loss(log_p, labels[rows]) - penalty.lam * log_p.mean()
            if any(penalty[1:4]):
                loss += penalty.l2 * torch.cat([weight.flatten() for weight in network.parameters()]).square().mean()
                loss += penalty.confidence * (log_p.exp() * log_p).sum(1).mean()
                loss -= penalty.frequency * (log_p @ shares).mean()
            optimiser.zero_grad()
            (loss if head.cosine else loss * (len(rows) / head.batch_size)).backward()
            optimiser.step()
    return model


def scikit_learn(x, y, lam, **options):
    """Firth's short form through LogisticRegression: each row appears once for each class, with a weight."""
    x, y = np.asarray(x), np.asarray(y)
    model, n_way = LogisticRegression(max_iter=1000, **options), y.max() + 1
    if lam == 0:
        return model.fit(x, y)
    return model.fit(x.repeat(n_way, 0), np.tile(range(n_way), len(x)), (np.eye(n_way)[y] + lam / n_way).ravel())


def moments(base):
    return np.array([rows.numpy().mean(0) for rows in base]), np.array([np.cov(rows.numpy().T) for rows in base])


def dc_numpy(episode, means, covariances, lam, n_samples, **options):
    """The accuracy of Distribution Calibration on one episode, with a Gaussian drawn for each support row."""
    x, y, query, truth = (part.numpy() for part in episode)
    random, per_row, drawn = np.random.default_rng(0), n_samples * (y.max() + 1) // len(y), [np.sqrt(x)]
    for row in drawn[0] if per_row else []:
        nearest = np.linalg.norm(means - row, axis=1).argsort()[:2]
        mean, covariance = (means[nearest].sum(0) + row) / 3, covariances[nearest].mean(0) + 0.21
        drawn.append(random.multivariate_normal(mean, covariance, per_row))
    model = scikit_learn(np.concatenate(drawn), np.r_[y, y.repeat(per_row)], lam, **options)
    return 100 * model.score(np.sqrt(query), truth)
