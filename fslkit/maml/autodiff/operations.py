"""Stand-ins for those of torch's operations that are wrong or fail when they are batched or differentiated twice."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fslkit.maml.autodiff.recurrent import PLAIN_RECURRENCES


class PlainOperations(TorchFunctionMode):
    """Inside this context, each stand-in takes its operation's place, in whatever module that sits.

    torch's attention layers also leave their fused path for inference, as they do under any such mode.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        return _STAND_INS.get(func, func)(*args, **kwargs or {})


def _attention(attend: Callable, *args: Any, **options: Any) -> Any:
    """The fused kernels have no second derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        return attend(*args, **options)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """g · v / ‖v‖. The fused kernel's second derivative takes ‖v‖ for a constant."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    """The fused kernel has no second derivative."""
    y = F.relu6(x + 3) / 6
    return x.copy_(y) if inplace else y


def _rrelu(x: Tensor, lower: float, upper: float, training: bool, inplace: bool) -> Tensor:
    """The fused kernel has no rule for `vmap`."""
    fraction = torch.rand_like(x) if training else 0.5
    y = torch.where(x > 0, x, x * (lower + fraction * (upper - lower)))
    return x.copy_(y) if inplace else y


def _embedding(look_up: Callable, *args: Any, **options: Any) -> Tensor:
    """A sparse gradient has no derivative, and the dense one holds the same numbers."""
    return look_up(*args, **options | {"sparse": False})


def _batch_norm(x: Tensor, *args: Any, **options: Any) -> Tensor:
    if options["training"] and x.numel() == x.shape[1]:
        raise ValueError(
            "Batch norm cannot take statistics from one example. To answer a lone query, build and train the model "
            "with inductive=True. A support set always needs several examples."
        )
    return F.batch_norm(x, *args, **options)


_STAND_INS: dict[Callable, Callable] = {
    F.scaled_dot_product_attention: partial(_attention, F.scaled_dot_product_attention),
    F.multi_head_attention_forward: partial(_attention, F.multi_head_attention_forward),
    torch._nested_tensor_from_mask_left_aligned: lambda *_: False,  # only the fused path asks, and `vmap` cannot answer
    torch._weight_norm: _weight_norm,
    F.hardsigmoid: _hardsigmoid,
    F.rrelu: _rrelu,
    F.embedding: partial(_embedding, F.embedding),
    F.embedding_bag: partial(_embedding, F.embedding_bag),
    F.batch_norm: _batch_norm,
    **PLAIN_RECURRENCES,
}
