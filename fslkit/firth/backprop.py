"""The heads' forward and backward passes by hand, since autograd would triple the time.

Rows are (episode, row, input) and logits (episode, row, fit, class). The first layer is (episode, input, fit,
output), so that one product serves all the fits. Later layers are (episode, fit, input, output).

A pass returns the logits and a function. Given the loss's gradient in those logits, that function sets each velocity to
momentum · velocity + weight · gradient, in place.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Backward = Callable[[Tensor, list[Tensor], float, float], None]


def times(rows: Tensor, first: Tensor) -> Tensor:
    """(episode, a, b) by (episode, b, fit, output)."""
    return torch.bmm(rows, first.flatten(2)).unflatten(2, first.shape[2:])


def linear(layers: list[Tensor], rows: Tensor) -> tuple[Tensor, Backward]:
    """Linear layers with a ReLU between them. The last input of each is a 1, for the bias."""
    logits = times(rows, layers[0])
    activations = []  # the input of each later layer, as (episode, fit, row, input)
    for layer in layers[1:]:
        activation = F.pad(logits.transpose(1, 2), (0, 1), value=1.0).relu_()
        activations.append(activation)
        logits = (activation @ layer).transpose(1, 2)

    def backward(delta: Tensor, velocities: list[Tensor], momentum: float, weight: float) -> None:
        # `delta` is the loss's gradient in a layer's output, so that in its weights is inputᵀ · delta.
        for index in reversed(range(1, len(layers))):
            activation = activations[index - 1]
            delta = delta.transpose(1, 2).contiguous()
            velocity = velocities[index].flatten(0, 1)
            velocity.baddbmm_(activation.flatten(0, 1).mT, delta.flatten(0, 1), beta=momentum, alpha=weight)

            delta = (delta @ layers[index].mT).mul_(activation.sign())  # back through the layer and its ReLU
            delta = delta[..., :-1].transpose(1, 2)  # the bias's 1 leads nowhere
        velocities[0].flatten(2).baddbmm_(rows.mT, delta.flatten(2), beta=momentum, alpha=weight)

    return logits, backward


def cosine(parameters: list[Tensor], rows: Tensor, scale: float) -> tuple[Tensor, Backward]:
    """Weight normalisation: logits = scale · gain · row · weights / |weights|, for parameters [weights, gain]."""
    weights, gain = parameters
    norm = (weights * weights).sum(1, keepdim=True).sqrt_()
    products = times(rows, weights)
    factor = scale * gain / norm

    def backward(delta: Tensor, velocities: list[Tensor], momentum: float, weight: float) -> None:
        weights_velocity, gain_velocity = velocities
        radial = (delta * products).sum(1, keepdim=True) / norm

        # The weights' gradient is a linear layer's, less its radial part, since their norm changes no logit.
        weights_velocity.flatten(2).baddbmm_(rows.mT, (factor * delta).flatten(2), beta=momentum, alpha=weight)
        weights_velocity.addcmul_(weights, factor * radial / norm, value=-weight)

        # That part belongs to the gain.
        gain_velocity.mul_(momentum).add_(radial, alpha=weight * scale)

    return factor * products, backward
