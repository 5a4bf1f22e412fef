"""Trace a function that differentiates twice into one graph of plain operations, and compile that.

A graph skips the function's Python, which is what makes it quick. So it holds only while the Python values that the
function reads stay as they were.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def trace(
    function: Callable[..., Any], context: AbstractContextManager, inputs: tuple, compiled: bool
) -> Callable[..., Any]:
    """The function as a graph for inputs of these shapes, traced inside `context`. If that fails, the function itself.

    torch.compile cannot differentiate twice, but it can compile a graph that already holds both derivatives.
    """
    from torch._dynamo.exc import TorchDynamoException
    from torch.fx.experimental.proxy_tensor import make_fx

    def in_context(*inputs: Any) -> Any:
        with context:
            return function(*inputs)

    try:
        graph = make_fx(in_context)(*inputs)
    except RuntimeError as error:  # such as a branch on a tensor's value, which a graph cannot hold
        function(*inputs)  # an error that is not the tracer's is raised here
        warn_uncompiled(str(error))
        return function
    graph.graph.eliminate_dead_code()
    graph.recompile()
    if not compiled:
        return graph
    try:
        program = torch.compile(graph, dynamic=False)
        program(*inputs)
    except TorchDynamoException as error:
        warn_uncompiled(str(error))
        return graph
    return program


def warn_uncompiled(reason: str) -> None:
    """Say why training is slower than it might be."""
    warnings.warn(f"Training runs uncompiled, which is slower: {reason.splitlines()[0]}", stacklevel=2)


def python_values(model: nn.Module) -> list[Any]:
    """What a graph would freeze: the attributes of a model's layers, and the variables that their functions read."""
    attributes = [value for layer in model.modules() for name, value in vars(layer).items() if name[0] != "_"]
    methods = [getattr(type(model), name, None) for name in ("inner_update", "inner_loss")]
    leaves = _with_variables([*attributes, *methods], seen=set())
    return [leaf if isinstance(leaf, int | float | str) else id(leaf) for leaf in leaves]


def _with_variables(values: list[Any], seen: set[FunctionType]) -> Iterator[Any]:
    for leaf in tree_leaves(values):
        yield leaf
        if isinstance(leaf, FunctionType) and leaf not in seen and not str(leaf.__module__).startswith("torch"):
            seen.add(leaf)
            variables = [leaf.__globals__.get(name) for name in _names(leaf.__code__)]
            variables += [cell.cell_contents for cell in leaf.__closure__ or ()]
            yield from _with_variables(variables, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
