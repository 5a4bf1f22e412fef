"""Hold a derivative to finite differences in float64, whatever precision the network was written for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import grad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_STEPS = (1e-6, 1e-7)
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-7  # times the function's value: well above what rounding does to the smaller step
_NUDGE = 1e-3  # moves weights off the kinks where they may start, as a zero bias does before a ReLU
_SINGLE = (torch.float32, torch.bfloat16, torch.float16)


@torch.no_grad()
def has_wrong_gradient(loss: Callable[[dict[str, Tensor]], Tensor], weights: dict[str, Tensor]) -> bool:
    """Whether finite differences along a random direction contradict the gradient, here and at a point close by."""
    for _ in range(2):
        gradients = grad(loss)(weights)
        direction = {name: _random_direction(gradient) for name, gradient in gradients.items()}
        slope = torch.stack([(gradients[name] * direction[name]).sum() for name in weights]).sum()
        along = partial(_moved, weights, direction)
        if not slope.isfinite() or not _contradicts(loss, along, slope):
            return False
        weights = along(_NUDGE)
    return True


def _moved(weights: dict[str, Tensor], direction: dict[str, Tensor], distance: float) -> dict[str, Tensor]:
    return {name: weights[name] + distance * direction[name] for name in weights}


def _contradicts(loss: Callable[[Any], Tensor], along: Callable[[float], Any], slope: Tensor) -> bool:
    """Whether finite differences show that the derivative of `loss(along(t))` at 0 is not `slope`.

    A step across a ReLU's kink can give any number. So two steps must agree with each other, and both not with `slope`.
    """
    estimates = []
    for step in _STEPS:
        above, below = float(loss(along(step))), float(loss(along(-step)))
        estimate = (above - below) / (2 * step)
        tolerance = _RELATIVE_TOLERANCE * abs(estimate) + _ABSOLUTE_TOLERANCE * abs(above)
        if abs(estimate - float(slope)) <= tolerance:
            return False
        estimates.append(estimate)
    return abs(estimates[0] - estimates[1]) <= tolerance


def _random_direction(gradient: Tensor) -> Tensor:
    """Noise of this shape. Entries with no gradient stay still, as in training: an embedding's padding row is one."""
    return torch.randn_like(gradient) * (gradient != 0) / gradient.numel() ** 0.5


def to_double(value: Any) -> Any:
    """Every floating-point tensor and dtype in a nest of values, as float64."""

    def promote(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype) and leaf in _SINGLE:
            return torch.float64
        return leaf.double() if isinstance(leaf, Tensor) and leaf.dtype in _SINGLE else leaf

    return tree_map(promote, value, is_leaf=lambda node: isinstance(node, torch.Size))


class DoublePrecision(TorchFunctionMode):
    """Inside this context everything is float64, even a network's own constants and casts."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        func = Tensor.double if func is Tensor.float else func
        return to_double(func(*to_double(args), **to_double(kwargs or {})))


class WithoutDetach(TorchFunctionMode):
    """Inside this context `detach` stops no gradient."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.detach, torch.detach) else func(*args, **kwargs or {})
