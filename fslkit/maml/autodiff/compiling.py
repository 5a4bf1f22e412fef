"""Compile a function that differentiates twice."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch


def trace_and_compile(
    function: Callable[..., Any], context: AbstractContextManager, *inputs: Any
) -> Callable[..., Any]:
    """torch.compile cannot differentiate twice, so first trace both derivatives into one graph of plain operations."""
    from torch._dynamo.exc import TorchDynamoException
    from torch.fx.experimental.proxy_tensor import make_fx

    def uncompiled(error: Exception) -> Callable[..., Any]:
        warnings.warn(f"Compiling failed, so training runs uncompiled: {str(error).splitlines()[0]}", stacklevel=3)
        return function

    def in_context(*inputs: Any) -> Any:
        with context:
            return function(*inputs)

    try:
        traced = make_fx(in_context)(*inputs)
    except RuntimeError as error:  # such as a branch on a tensor's value, which a graph cannot hold
        function(*inputs)  # an error that is not the tracer's is raised here
        return uncompiled(error)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    try:
        compiled = torch.compile(traced, dynamic=False)
        compiled(*inputs)
    except TorchDynamoException as error:
        return uncompiled(error)
    return compiled
