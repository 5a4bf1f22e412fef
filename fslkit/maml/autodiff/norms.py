"""Normalisation layers in plain operations, for use under `vmap` and in an inductive model.

Under `vmap`, torch's fused batch, instance and layer norms give wrong second derivatives, with no warning
(github.com/pytorch/functorch/issues/534). Their values and first derivatives are right.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class PlainNorms(TorchFunctionMode):
    """Inside this context, those three layers are computed from their definitions, in whatever module they sit."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        options = kwargs or {}  # torch.nn.functional passes these three its optional arguments by name
        if func is F.layer_norm:
            x, normalised_shape = args[:2]
            last_axes = range(-len(normalised_shape), 0)
            return _normalise(x, last_axes, options, align=lambda parameter: parameter)

        batch_norm = func is F.batch_norm and options["training"]
        instance_norm = func is F.instance_norm and options["use_input_stats"]
        if batch_norm or instance_norm:
            x = args[0]  # (image, channel, ...)
            spatial_axes = range(2, x.ndim)
            axes = [0, *spatial_axes] if batch_norm else spatial_axes
            per_channel = (-1, *[1] * len(spatial_axes))
            return _normalise(x, axes, options, align=lambda parameter: parameter.view(per_channel))

        return func(*args, **options)


class SupportNorms(TorchFunctionMode):
    """Inside this context, a batch norm over `n_examples` takes its statistics from the first `n_support` of them."""

    def __init__(self, n_support: int, n_examples: int):
        super().__init__()
        self.n_support, self.n_examples = n_support, n_examples

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is F.batch_norm and options["training"] and len(args[0]) == self.n_examples:
            x = args[0]  # (image, channel, ...)
            spatial_axes = range(2, x.ndim)
            per_channel = (-1, *[1] * len(spatial_axes))
            return _normalise(x, [0, *spatial_axes], options, lambda each: each.view(per_channel), self.n_support)
        return func(*args, **options)


def _normalise(
    x: Tensor,
    axes: Sequence[int],
    options: dict[str, Any],
    align: Callable[[Tensor], Tensor],
    n_support: int | None = None,
) -> Tensor:
    """weight · (x - mean) / √(variance + eps) + bias, over `axes` of the first `n_support` rows, or of all.

    `align` shapes a parameter to broadcast with x.
    """

    def mean(values: Tensor) -> Tensor:
        rows = values if n_support is None else values[:n_support]
        return rows.mean(list(axes), keepdim=True)

    centred = x - mean(x)
    variance = mean(centred.square())
    x = centred * torch.rsqrt(variance + options["eps"])
    if options["weight"] is not None:
        x = x * align(options["weight"])
    if options["bias"] is not None:
        x = x + align(options["bias"])
    return x
