"""Fit the authors' linear and cosine heads by their SGD, for many episodes and penalties as one batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.datasets.episodes import Episodes
from fslkit.firth.loss import logit_gradient


@dataclass(frozen=True)
class Head:
    """A head and its optimiser, which is `torch.optim.SGD` on batches reshuffled each epoch."""

    cosine: bool  # logits are scale · gain · cos(weights, features); otherwise they are linear, with a bias
    n_epochs: int
    batch_size: int
    lr: float
    momentum: float = 0.9
    dampening: float = 0.0
    weight_decay: float = 0.0
    scale: float = 2.0
    zero_start: bool = False  # of the linear head, in place of the authors' random start


LINEAR = Head(cosine=False, n_epochs=400, batch_size=10, lr=0.005)
COSINE = Head(cosine=True, n_epochs=101, batch_size=4, lr=0.01, dampening=0.9, weight_decay=0.001)


class Penalty(NamedTuple):
    """What is added to the cross-entropy."""

    lam: float = 0.0  # times Firth's R
    l2: float = 0.0  # times the mean square of all the head's parameters


def accuracies(head: Head, episodes: Episodes, penalties: Sequence[Penalty], generator: torch.Generator) -> Tensor:
    """Query accuracy in percent, as (episode, penalty). Every penalty gets the same start and the same batches."""
    n_episodes, n_rows, n_features = episodes.support.shape
    start = initial_weights(head, n_episodes, episodes.n_way, n_features, generator).to(episodes.support)
    orders = torch.rand(head.n_epochs, n_rows, generator=generator).argsort().to(start.device)
    weights = fit(head, inputs(head, episodes.support), episodes.support_labels, start, orders, penalties)
    guesses = (weights @ inputs(head, episodes.query).mT[:, None]).argmax(2)
    return 100 * (guesses == episodes.query_labels[:, None]).float().mean(2)


def inputs(head: Head, features: Tensor) -> Tensor:
    """What a head's weights multiply: features (..., feature) at unit length, or with a 1 appended for the bias."""
    if head.cosine:
        return features / (features.norm(dim=-1, keepdim=True) + 1e-5)
    return F.pad(features, (0, 1), value=1.0)


def initial_weights(head: Head, n_episodes: int, n_way: int, n_features: int, generator: torch.Generator) -> Tensor:
    """(episode, class, input): torch's default for the cosine head, and Xavier's with a zero bias for the linear."""
    uniform = 2 * torch.rand(n_episodes, n_way, n_features, generator=generator) - 1
    if head.cosine:
        return uniform / math.sqrt(n_features)
    bound = 0 if head.zero_start else math.sqrt(6 / (n_features + n_way))
    return F.pad(uniform * bound, (0, 1))


def fit(head: Head, x: Tensor, labels: Tensor, start: Tensor, orders: Tensor, penalties: Sequence[Penalty]) -> Tensor:
    """Fit to inputs (episode, row, input) in the given orders (epoch, row). Returns (episode, penalty, class, input).

    A gradient is a mix of the rows and the weights themselves. So SGD can only rescale the part of a class's weights
    that lies outside the span of the rows, and that whole part acts as one more coordinate, whose input is 0. With
    80 rows of 512 features, the same steps then take 81 numbers a class.
    """
    basis, coordinates = torch.linalg.qr(x.mT)
    inside = start @ basis
    outside = start - inside @ basis.mT
    small_start = torch.cat([inside, outside.norm(dim=-1, keepdim=True)], -1)
    n_parameters = start.shape[1] * (start.shape[2] + head.cosine)
    lam, l2 = x.new_tensor(penalties).T[..., None, None]
    small = _sgd(head, F.pad(coordinates.mT, (0, 1)), labels, small_start, orders, lam, 2 * l2 / n_parameters)
    return small[..., :-1] @ basis.mT[:, None] + small[..., -1:] * F.normalize(outside, dim=-1)[:, None]


def _sgd(head: Head, x: Tensor, labels: Tensor, start: Tensor, orders: Tensor, lam: Tensor, decay: Tensor) -> Tensor:
    """`lam` and `decay` are (penalty, 1, 1). The cosine head's gains are folded into the weights that it returns."""
    weights = start[:, None].repeat(1, len(lam), 1, 1)
    parameters = [weights, weights.norm(dim=-1, keepdim=True)] if head.cosine else [weights]
    one_hot = F.one_hot(labels, start.shape[1]).to(x).mT[:, None]
    velocities: list[Tensor] = []
    for order in orders:
        batches = zip(
            x[:, order].split(head.batch_size, 1), one_hot[..., order].split(head.batch_size, -1), strict=True
        )
        for rows, targets in batches:
            # The authors weigh a short last batch down by its size for the linear head, but not for the cosine head.
            share = 1.0 if head.cosine else rows.shape[1] / head.batch_size
            gradients = _gradients(head, parameters, rows, targets, lam, share)
            for gradient, parameter in zip(gradients, parameters, strict=True):
                gradient.addcmul_(parameter, head.weight_decay + share * decay)
            for velocity, gradient in zip(velocities, gradients, strict=False):
                velocity.mul_(head.momentum).add_(gradient, alpha=1 - head.dampening)
            velocities = velocities or gradients  # torch starts from the first gradient, undampened
            for parameter, velocity in zip(parameters, velocities, strict=True):
                parameter.sub_(velocity, alpha=head.lr)
    return head.scale * parameters[1] * F.normalize(weights, dim=-1) if head.cosine else weights


def _gradients(
    head: Head, parameters: list[Tensor], rows: Tensor, targets: Tensor, lam: Tensor, share: float
) -> list[Tensor]:
    """The gradients of `share` times the batch's mean Firth loss, by hand, since autograd would triple the time."""
    weights = parameters[0]

    def times(left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left.flatten(1, 2), right).unflatten(1, weights.shape[1:3])

    products = times(weights, rows.mT)  # (episode, penalty, class, row)
    if not head.cosine:
        return [times(logit_gradient(products, targets, lam) * (share / rows.shape[1]), rows)]
    gain, length = parameters[1], weights.norm(dim=-1, keepdim=True)
    factor = head.scale * gain / length
    errors = logit_gradient(factor * products, targets, lam) * (share / rows.shape[1])
    along = (errors * products).sum(-1, keepdim=True) / length
    return [times(factor * errors, rows).addcmul_(weights, -factor * along / length), head.scale * along]
