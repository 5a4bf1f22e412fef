"""The authors' three heads and their SGD, for many episodes and ways of fitting as one batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit import devices
from fslkit.datasets.episodes import Episodes
from fslkit.firth import backprop
from fslkit.firth.gradients import FIRTH, LogitGradient, Loss
from fslkit.firth.loss import confidence_gradient

CHUNK = {"cpu": 150_000, "cuda": 50_000_000}  # parameters fitted at once: on a CPU they should stay in its cache
_DEEP_CHUNK = 4  # times as many with hidden layers, whose many small operations cost more than the cache saves
_TARGETS_AT_ONCE = 1_000_000  # numbers in the soft targets that are computed ahead
_EPSILON = 1e-5  # what the cosine head adds to a feature's norm


@dataclass(frozen=True)
class Head:
    """A head and its optimiser, which is `torch.optim.SGD`."""

    n_epochs: int
    batch_size: int
    lr: float
    momentum: float = 0.9
    dampening: float = 0.0
    weight_decay: float = 0.0
    cosine: bool = False  # logits are scale · gain · cos(weights, features), and not linear with a bias
    scale: float = 2.0
    hidden: tuple[int, ...] = ()  # the widths of the ReLU layers before a linear head
    shuffle: bool = True  # the rows, in each epoch
    zero_start: bool = False  # of the linear head, in place of the authors' random start


class Fit(NamedTuple):
    """One way to fit a head: the coefficients of its penalties, and its learning rate. `Fit()` is the plain one."""

    lam: float = 0.0  # the λ that the loss is given
    l2: float = 0.0  # times the mean square of all the head's parameters
    confidence: float = 0.0  # times the rows' mean of Σ_j p_j log p_j
    frequency: float = 0.0  # times the rows' mean of -Σ_j f_j log p_j, where f_j is class j's share of the support set
    lr_factor: float = 1.0  # times the head's learning rate


LINEAR = Head(n_epochs=400, batch_size=10, lr=0.005)
MLP = Head(n_epochs=100, batch_size=10, lr=0.005, hidden=(100, 50))
COSINE = Head(cosine=True, n_epochs=101, batch_size=4, lr=0.01, dampening=0.9, weight_decay=0.001)


def accuracies(
    head: Head,
    episodes: Episodes,
    fits: Sequence[Fit],
    generator: torch.Generator,
    loss: Loss | LogitGradient = FIRTH,
) -> Tensor:
    """Query accuracy in percent, as (episode, fit). Every fit gets the same starting weights and the same batches."""
    labels = episodes.support_labels[0]
    if (episodes.support_labels != labels).any():
        raise ValueError("Episodes that are fitted as one batch must list their support labels in the same order.")
    n_episodes, n_rows, n_features = episodes.support.shape
    device = episodes.support.device

    # The keys are drawn even when nothing is shuffled, so that the initial weights are the same either way.
    sort_keys = torch.rand(head.n_epochs, n_rows, generator=generator)
    orders = sort_keys.argsort() if head.shuffle else torch.arange(n_rows).expand_as(sort_keys)
    orders = orders.to(device)
    start = initial_weights(head, n_episodes, episodes.n_way, n_features, generator)

    first_layer_size = min(n_rows, n_features) * start[0].shape[2]  # `fit` works in the span of the rows
    head_size = first_layer_size + sum(layer[0].numel() for layer in start[1:])
    chunk_size = devices.chunk_limit(CHUNK, device) * (_DEEP_CHUNK if head.hidden and device.type == "cpu" else 1)
    n_chunks = math.ceil(n_episodes * len(fits) * head_size / chunk_size)

    gradient, by_chunk = LogitGradient.of(loss), []
    for chunk in torch.arange(n_episodes).tensor_split(min(n_chunks, n_episodes)):
        support, _, query, query_labels = (field[chunk] for field in episodes)
        chunk_start = [layer[chunk].to(support) for layer in start]
        layers = fit(head, support, labels, chunk_start, orders, fits, gradient)
        by_chunk.append(percent_correct(logits(head, layers, query), query_labels))
    return torch.cat(by_chunk)


def percent_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """From logits (episode, row, fit, class) and labels (episode, row), to (episode, fit). NaN logits are wrong."""
    largest, predicted = logits.max(3)
    is_correct = (predicted == labels[..., None]) & largest.isfinite()
    return 100 * is_correct.float().mean(1)


def initial_weights(
    head: Head, n_episodes: int, n_way: int, n_features: int, generator: torch.Generator
) -> list[Tensor]:
    """Layers (episode, input, output): torch's default for the cosine head, or else Xavier's with a zero bias."""
    layers = []
    for n_in, n_out in pairwise([n_features, *head.hidden, n_way]):
        uniform = 2 * torch.rand(n_episodes, n_in, n_out, generator=generator) - 1
        if head.cosine:
            layers.append(uniform / math.sqrt(n_in))
        else:
            bound = 0 if head.zero_start else math.sqrt(6 / (n_in + n_out))
            layers.append(F.pad(uniform * bound, (0, 0, 0, 1)))  # the last row is the bias
    return layers


def logits(head: Head, layers: list[Tensor], features: Tensor) -> Tensor:
    """From what `fit` returns and features (episode, row, feature), to (episode, row, fit, class)."""
    return backprop.linear(layers, _inputs(head, features))[0]


def fit(
    head: Head,
    features: Tensor,
    labels: Tensor,
    start: list[Tensor],
    orders: Tensor,
    fits: Sequence[Fit],
    gradient: LogitGradient,
) -> list[Tensor]:
    """Fit to features (episode, row, feature) and labels (row,), in orders (epoch, row). See `backprop` for the layers.

    The first layer's gradient is a mix of the rows and the weights themselves. So SGD can only rescale the part of a
    unit's weights that lies outside the span of the rows, and that whole part acts as one more coordinate, whose input
    is 0. With 80 rows of 512 features, the same steps then take 81 numbers a unit.
    """
    inputs = _inputs(head, features).to(devices.for_linear_algebra(features.device))
    basis, coordinates = (factor.to(features.device) for factor in torch.linalg.qr(inputs.mT))

    # Split the first layer into its coordinates in the span, and the residual outside it.
    first_layer, *later_layers = start
    in_span = basis.mT @ first_layer
    residual = first_layer - basis @ in_span
    reduced_layer = torch.cat([in_span, residual.norm(dim=1, keepdim=True)], 1)
    reduced_inputs = F.pad(coordinates.mT, (0, 1))

    n_gains = first_layer.shape[2] if head.cosine else 0
    n_parameters = sum(layer[0].numel() for layer in start) + n_gains  # of the whole head, for the L2 penalty's mean
    reduced_layer, *later_layers = _sgd(
        head, reduced_inputs, labels, [reduced_layer, *later_layers], orders, fits, gradient, n_parameters
    )

    # Put the two parts together again.
    in_span, residual_norm = reduced_layer[:, :-1], reduced_layer[:, -1:]
    first_layer = backprop.times(basis, in_span) + residual_norm * F.normalize(residual)[:, :, None]
    return [first_layer, *later_layers]


def _inputs(head: Head, features: Tensor) -> Tensor:
    """What the first layer multiplies: features (..., feature) at unit length, or with a 1 appended for the bias."""
    if head.cosine:
        return features / (features.norm(dim=-1, keepdim=True) + _EPSILON)
    return F.pad(features, (0, 1), value=1.0)


def _sgd(
    head: Head,
    x: Tensor,
    labels: Tensor,
    start: list[Tensor],
    orders: Tensor,
    fits: Sequence[Fit],
    gradient: LogitGradient,
    n_parameters: int,
) -> list[Tensor]:
    """SGD with momentum on inputs x (episode, row, input), from layers (episode, input, output), for every fit.

    The cosine head's gains are folded into the weights that it returns.
    """
    lam, l2, confidence, frequency, lr_factor = x.new_tensor(fits).T[..., None]  # each is (fit, 1)
    n_way = start[-1].shape[2]

    # SGD is linear in the gradient, so a larger learning rate is the same as a larger loss.
    confidence = lr_factor * confidence
    frequency = lr_factor * frequency
    decay = lr_factor * (head.weight_decay + 2 * l2 / n_parameters)  # the L2 penalty acts as weight decay
    has_confidence, has_frequency, has_decay = (bool(each.any()) for each in (confidence, frequency, decay))
    class_shares = F.one_hot(labels, n_way).to(x).mean(0)

    # Each fit trains its own copy of the head.
    first_layer = torch.stack([start[0]] * len(fits), 2)
    parameters = [first_layer]
    decays = [decay.expand(first_layer.shape[2:]).contiguous()]
    if head.cosine:
        forward = partial(backprop.cosine, scale=head.scale)
        gain = first_layer.norm(dim=1, keepdim=True)
        parameters.append(gain)
        decays.append(decay)
    else:
        forward = partial(backprop.linear)
        for layer in start[1:]:
            parameters.append(torch.stack([layer] * len(fits), 1))
            decays.append(decay[..., None])
    velocities = [torch.zeros_like(parameter) for parameter in parameters]

    dampening = 0.0  # torch starts from the first gradient, undampened
    for batch, gradient_at in _batches(labels, orders, head.batch_size, gradient, lam, lr_factor, n_way):
        # The authors weigh a short last batch down by its size, except for the cosine head.
        n_rows = len(batch)
        batch_weight = 1 if head.cosine else n_rows / head.batch_size
        gradient_weight = (1 - dampening) * batch_weight

        # The gradient at the logits: that of the loss, and those of its rivals.
        batch_logits, backward = forward(parameters, x.index_select(1, batch))
        logit_gradient = gradient_at(batch_logits)
        if has_confidence:
            logit_gradient.addcmul_(confidence, confidence_gradient(batch_logits))
        if has_frequency:
            logit_gradient.addcmul_(frequency, batch_logits.softmax(3).sub_(class_shares))

        # velocity ← momentum · velocity + gradient, and parameter ← parameter - lr · velocity.
        backward(logit_gradient, velocities, head.momentum, gradient_weight / n_rows)
        for parameter, velocity, decay_rate in zip(parameters, velocities, decays, strict=True):
            if has_decay:
                velocity.addcmul_(parameter, decay_rate, value=gradient_weight)
            parameter.sub_(velocity, alpha=head.lr)
        dampening = head.dampening

    if head.cosine:
        weights, gain = parameters
        return [head.scale * gain * F.normalize(weights)]
    return parameters


def _batches(
    labels: Tensor, orders: Tensor, batch_size: int, gradient: LogitGradient, lam: Tensor, lr_factor: Tensor, n_way: int
) -> Iterator[tuple[Tensor, Callable[[Tensor], Tensor]]]:
    """Each step's rows, and a function from its logits (episode, row, fit, class) to the loss's gradient there."""

    def of_any_loss(labels: Tensor, logits: Tensor) -> Tensor:
        by_fit = gradient(logits.transpose(1, 2), labels.expand(len(logits), -1), lam[:, 0])
        return (lr_factor * by_fit.transpose(1, 2)).contiguous()

    def of_soft_targets(targets: Tensor, total: Tensor, logits: Tensor) -> Tensor:
        return logits.softmax(3).mul_(total).sub_(targets)

    def functions(labels: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """One for each of some batches of equal size, whose labels are (batch, row)."""
        targets = gradient.soft_targets(labels, lam[:, 0], n_way)
        if targets is None:
            return (partial(of_any_loss, each) for each in labels)
        targets = (lr_factor * targets.transpose(1, 2)).contiguous()  # (batch, row, fit, class)
        return (partial(of_soft_targets, *each) for each in zip(targets, targets.sum(3, keepdim=True), strict=True))

    n_in_full_batches = len(labels) // batch_size * batch_size
    n_epochs_at_once = max(1, _TARGETS_AT_ONCE // (len(labels) * len(lam) * n_way))
    for epochs in orders.split(n_epochs_at_once):
        full_batches = labels[epochs[:, :n_in_full_batches]].reshape(-1, batch_size)
        short_batches = labels[epochs[:, n_in_full_batches:]]
        full, short = (functions(each) if each.numel() else iter(()) for each in (full_batches, short_batches))
        for order in epochs:
            for batch in order.split(batch_size):
                yield batch, next(full if len(batch) == batch_size else short)
