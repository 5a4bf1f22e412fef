"""Normalisation layers in plain operations, for use under `vmap`.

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
            return _normalise(args[0], range(-len(args[1]), 0), options, lambda part: part)
        if func is F.batch_norm and options["training"] or func is F.instance_norm and options["use_input_stats"]:
            places = range(2, args[0].ndim)
            axes = [0, *places] if func is F.batch_norm else places
            return _normalise(args[0], axes, options, lambda part: part.view(-1, *[1] * len(places)))
        return func(*args, **options)


def _normalise(x: Tensor, axes: Sequence[int], options: dict[str, Any], align: Callable[[Tensor], Tensor]) -> Tensor:
    centred = x - x.mean(list(axes), keepdim=True)
    x = centred * torch.rsqrt(centred.square().mean(list(axes), keepdim=True) + options["eps"])
    x = x if options["weight"] is None else x * align(options["weight"])
    return x if options["bias"] is None else x + align(options["bias"])
