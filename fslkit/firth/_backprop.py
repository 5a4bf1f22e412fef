"""The heads' forward and backward passes by hand, since autograd would triple the time.

Rows are (episode, row, input) and logits (episode, row, penalty, class). The first layer is (episode, input, penalty,
output), so that one product serves all the penalties. Later layers are (episode, penalty, input, output).

A pass returns the logits and a function. Given the loss's gradient in those logits, that function sets each velocity to
momentum · velocity + weight · gradient, in place.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Backward = Callable[[Tensor, list[Tensor], float, float], None]


def times(rows: Tensor, first: Tensor) -> Tensor:
    """(episode, a, b) by (episode, b, penalty, output)."""
    return torch.bmm(rows, first.flatten(2)).unflatten(2, first.shape[2:])


def linear(layers: list[Tensor], rows: Tensor) -> tuple[Tensor, Backward]:
    """Linear layers with a ReLU between them. The last input of each is a 1, for the bias."""
    z, activations = times(rows, layers[0]), []
    for layer in layers[1:]:
        activations.append(F.pad(z.transpose(1, 2), (0, 1), value=1.0).relu_())
        z = (activations[-1] @ layer).transpose(1, 2)

    def backward(errors: Tensor, velocities: list[Tensor], momentum: float, weight: float) -> None:
        for layer, velocity, seen in zip(layers[:0:-1], velocities[:0:-1], activations[::-1], strict=True):
            errors = errors.transpose(1, 2).contiguous()
            velocity.flatten(0, 1).baddbmm_(seen.flatten(0, 1).mT, errors.flatten(0, 1), beta=momentum, alpha=weight)
            errors = (errors @ layer.mT).mul_(seen.sign())[..., :-1].transpose(1, 2)
        velocities[0].flatten(2).baddbmm_(rows.mT, errors.flatten(2), beta=momentum, alpha=weight)

    return z, backward


def cosine(parameters: list[Tensor], rows: Tensor, scale: float) -> tuple[Tensor, Backward]:
    """scale · gain · row · (weights / their length), for parameters that are the weights and the gains."""
    weights, gain = parameters
    length = (weights * weights).sum(1, keepdim=True).sqrt_()
    products, factor = times(rows, weights), scale * gain / length

    def backward(errors: Tensor, velocities: list[Tensor], momentum: float, weight: float) -> None:
        along = (errors * products).sum(1, keepdim=True) / length
        velocities[0].flatten(2).baddbmm_(rows.mT, (factor * errors).flatten(2), beta=momentum, alpha=weight)
        velocities[0].addcmul_(weights, factor * along / length, value=-weight)
        velocities[1].mul_(momentum).add_(along, alpha=weight * scale)

    return factor * products, backward
