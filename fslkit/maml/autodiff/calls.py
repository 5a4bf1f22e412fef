"""Call any module with other weights than its own."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from fslkit.maml.autodiff.norms import SupportNorms
from fslkit.maml.autodiff.operations import PlainOperations
from fslkit.maml.networks import Block


def call_with(module: nn.Module, weights: dict[str, Tensor], *inputs: Any, **options: Any) -> Any:
    """`module(*inputs)`, with each of these weights wherever the parameter of that name is used.

    torch's own tying swaps a layer that appears twice two times over, and so leaves the wrong tensor in it afterwards.
    Here each place that holds a parameter is named once.
    """
    if not weights:
        return module(*inputs, **options)
    places = {
        f"{path}.{name}" if path else name: parameter
        for path, layer in module.named_modules()
        for name, parameter in layer._parameters.items()
    }
    replacements = {id(places[name]): weight for name, weight in weights.items()}
    placed = {name: replacements[id(held)] for name, held in places.items() if id(held) in replacements}
    return functional_call(module, placed, inputs, options, tie_weights=False)


def run(module: nn.Module, weights: dict[str, Tensor], examples: Tensor, n_support: int | None = None) -> Tensor:
    """The outputs (example, ...) of a network or its shared layers, in operations that can be differentiated twice.

    With `n_support`, batch norm takes its statistics from that many of the first examples.
    """
    with ExitStack() as stack:
        stack.enter_context(_keeping_derived_weights(module))
        extra = []
        if n_support is not None:
            stack.enter_context(SupportNorms(n_support, len(examples)))
            stack.enter_context(_telling_blocks(module, n_support))
            extra = [n_support] if _takes_n_support(module) else []
        with PlainOperations():
            outputs = call_with(module, weights, examples, *extra)
    if not isinstance(outputs, Tensor):
        raise ValueError(
            f"{type(module).__name__} returns a {type(outputs).__name__}, and MAML needs one tensor. "
            "Wrap it in a module that picks or joins the outputs."
        )
    return outputs


def _takes_n_support(module: nn.Module) -> bool:
    """Whether `forward` has a second argument, unless it is one of torch's, where that is a mask or a state."""
    if module.forward.__module__.startswith("torch."):
        return False
    try:
        inspect.signature(module.forward).bind("examples", "n_support")
    except TypeError:
        return False
    return True


@contextmanager
def _telling_blocks(module: nn.Module, n_support: int) -> Iterator[None]:
    """Pass `n_support` to the kit's blocks, whichever container calls them."""
    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, Block):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: (*inputs[:1], n_support)))
        yield


@contextmanager
def _keeping_derived_weights(module: nn.Module) -> Iterator[None]:
    """Pruning, the older weight norms and recurrent layers store weights in each call. Leave no episode's there."""
    storing = [vars(layer) for layer in module.modules() if layer._forward_pre_hooks or isinstance(layer, nn.RNNBase)]
    kept = [
        (attributes, name, value.copy() if isinstance(value, list) else value)
        for attributes in storing
        for name, value in attributes.items()
        if isinstance(value, Tensor) or name in ("_flat_weights", "_flat_weight_refs")
    ]
    try:
        yield
    finally:
        for attributes, name, value in kept:
            attributes[name] = value
