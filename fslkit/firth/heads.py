"""The authors' three heads and their SGD, for many episodes and penalties as one batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit import _devices
from fslkit.datasets.episodes import Episodes
from fslkit.firth import _backprop
from fslkit.firth.loss import Penalty, confidence_gradient, soft_counts

CHUNK = {"cpu": 150_000, "cuda": 50_000_000}  # parameters fitted at once: on a CPU they should stay in its cache
_DEEP_CHUNK = 4  # times as many with hidden layers, whose many small operations cost more than the cache saves
_EPSILON = 1e-5  # what the cosine head adds to a feature's norm


@dataclass(frozen=True)
class Head:
    """A head and its optimiser, which is `torch.optim.SGD`."""

    cosine: bool  # logits are scale · gain · cos(weights, features); otherwise the layers are linear, with a bias
    n_epochs: int
    batch_size: int
    lr: float
    momentum: float = 0.9
    dampening: float = 0.0
    weight_decay: float = 0.0
    scale: float = 2.0
    hidden: tuple[int, ...] = ()  # the widths of the ReLU layers before a linear head
    shuffle: bool = True  # the rows, in each epoch
    zero_start: bool = False  # of the linear head, in place of the authors' random start


LINEAR = Head(cosine=False, n_epochs=400, batch_size=10, lr=0.005)
MLP = Head(cosine=False, n_epochs=100, batch_size=10, lr=0.005, hidden=(100, 50))
COSINE = Head(cosine=True, n_epochs=101, batch_size=4, lr=0.01, dampening=0.9, weight_decay=0.001)


def accuracies(
    head: Head,
    episodes: Episodes,
    penalties: Sequence[Penalty],
    generator: torch.Generator,
    steps: Sequence[float] | None = None,
) -> Tensor:
    """Query accuracy in percent, as (episode, penalty). Every penalty gets the same start and the same batches.

    `steps` holds a factor on the head's step size for each penalty.
    """
    n_episodes, n_rows, n_features = episodes.support.shape
    device = episodes.support.device

    # The keys are drawn even when nothing is shuffled, so that the initial weights are the same either way.
    sort_keys = torch.rand(head.n_epochs, n_rows, generator=generator)
    orders = sort_keys.argsort() if head.shuffle else torch.arange(n_rows).expand_as(sort_keys)
    orders = orders.to(device)
    start = initial_weights(head, n_episodes, episodes.n_way, n_features, generator)

    first_layer_size = min(n_rows, n_features) * start[0].shape[2]  # `fit` works in the span of the rows
    head_size = first_layer_size + sum(layer[0].numel() for layer in start[1:])
    chunk_size = _devices.chunk_limit(CHUNK, device) * (_DEEP_CHUNK if head.hidden and device.type == "cpu" else 1)
    n_chunks = math.ceil(n_episodes * len(penalties) * head_size / chunk_size)

    by_chunk = []
    for chunk in torch.arange(n_episodes).tensor_split(min(n_chunks, n_episodes)):
        support, support_labels, query, query_labels = (field[chunk] for field in episodes)
        chunk_start = [layer[chunk].to(support) for layer in start]
        layers = fit(head, support, support_labels, chunk_start, orders, penalties, steps)
        correct = logits(head, layers, query).argmax(3) == query_labels[..., None]  # (episode, query, penalty)
        by_chunk.append(100 * correct.float().mean(1))
    return torch.cat(by_chunk)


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
    """From what `fit` returns and features (episode, row, feature), to (episode, row, penalty, class)."""
    return _backprop.linear(layers, _inputs(head, features))[0]


def fit(
    head: Head,
    features: Tensor,
    labels: Tensor,
    start: list[Tensor],
    orders: Tensor,
    penalties: Sequence[Penalty],
    steps: Sequence[float] | None = None,
) -> list[Tensor]:
    """Fit to features (episode, row, feature), in these orders (epoch, row). `_backprop` gives the layers' shapes.

    The first layer's gradient is a mix of the rows and the weights themselves. So SGD can only rescale the part of a
    unit's weights that lies outside the span of the rows, and that whole part acts as one more coordinate, whose input
    is 0. With 80 rows of 512 features, the same steps then take 81 numbers a unit.
    """
    inputs = _inputs(head, features).to(_devices.for_linear_algebra(features.device))
    basis, coordinates = (factor.to(features.device) for factor in torch.linalg.qr(inputs.mT))

    # Split the first layer into its coordinates in the span, and the residual outside it.
    first_layer, *later_layers = start
    in_span = basis.mT @ first_layer
    residual = first_layer - basis @ in_span
    reduced_layer = torch.cat([in_span, residual.norm(dim=1, keepdim=True)], 1)
    reduced_inputs = F.pad(coordinates.mT, (0, 1))

    n_gains = first_layer.shape[2] if head.cosine else 0
    n_parameters = sum(layer[0].numel() for layer in start) + n_gains  # of the whole head, for the L2 penalty's mean
    steps = [1.0] * len(penalties) if steps is None else steps
    reduced_layer, *later_layers = _sgd(
        head, reduced_inputs, labels, [reduced_layer, *later_layers], orders, penalties, steps, n_parameters
    )

    # Put the two parts together again.
    in_span, residual_norm = reduced_layer[:, :-1], reduced_layer[:, -1:]
    first_layer = _backprop.times(basis, in_span) + residual_norm * F.normalize(residual)[:, :, None]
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
    penalties: Sequence[Penalty],
    steps: Sequence[float],
    n_parameters: int,
) -> list[Tensor]:
    """SGD with momentum on inputs x (episode, row, input), from layers (episode, input, output), for every penalty.

    The cosine head's gains are folded into the weights that it returns.
    """
    lam, l2, confidence, frequency = x.new_tensor(penalties).T[..., None]  # each is (penalty, 1)

    # SGD is linear in the gradient, so a longer step is the same as a larger loss.
    step = x.new_tensor(steps)[:, None]
    confidence = step * confidence

    # Firth's penalty and frequency smoothing act as soft labels (episode, row, penalty, class).
    n_way = start[-1].shape[2]
    one_hot = F.one_hot(labels, n_way).to(x)[:, None]
    counts = soft_counts(one_hot, lam[..., None], frequency[..., None]).transpose(1, 2)
    counts = (step * counts).contiguous()
    total_count = counts[0, 0].sum(1, keepdim=True)  # the same for every row

    # The L2 penalty acts as weight decay.
    decay = step * (head.weight_decay + 2 * l2 / n_parameters)
    has_decay = bool(decay.any())
    has_confidence = bool(confidence.any())

    # Each penalty trains its own copy of the head.
    first_layer = torch.stack([start[0]] * len(penalties), 2)
    parameters = [first_layer]
    decays = [decay.expand(first_layer.shape[2:]).contiguous()]
    if head.cosine:
        forward = partial(_backprop.cosine, scale=head.scale)
        gain = first_layer.norm(dim=1, keepdim=True)
        parameters.append(gain)
        decays.append(decay)
    else:
        forward = partial(_backprop.linear)
        for layer in start[1:]:
            parameters.append(torch.stack([layer] * len(penalties), 1))
            decays.append(decay[..., None])
    velocities = [torch.zeros_like(parameter) for parameter in parameters]

    dampening = 0.0  # torch starts from the first gradient, undampened
    for order in orders:
        x_batches = x.index_select(1, order).split(head.batch_size, 1)
        count_batches = counts.index_select(1, order).split(head.batch_size, 1)
        for rows, targets in zip(x_batches, count_batches, strict=True):
            # The authors weigh a short last batch down by its size, except for the cosine head.
            n_rows = rows.shape[1]
            batch_weight = 1 if head.cosine else n_rows / head.batch_size
            gradient_weight = (1 - dampening) * batch_weight

            # The loss's gradient in the logits is p · Σ counts - counts.
            batch_logits, backward = forward(parameters, rows)
            logit_gradient = batch_logits.softmax(3).mul_(total_count).sub_(targets)
            if has_confidence:
                logit_gradient.addcmul_(confidence, confidence_gradient(batch_logits))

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
