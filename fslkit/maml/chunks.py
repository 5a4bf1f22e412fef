"""How many episodes are computed at once: a loop takes one at a time, and `vmap` takes a chunk of them."""

import math
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from fslkit.datasets.episodes import Episodes

# On a CPU a chunk should stay in the cache, and each of its episodes holds its own copy of the weights.
_INPUTS_IN_A_CHUNK = 128_000  # numbers, as in 16 episodes of ten drawings
_WEIGHTS_IN_A_CHUNK = 2_000_000
_SMALLEST_CHUNK = 4  # episodes. Any that are too large for this have enough arithmetic to run fastest alone

_Result = TypeVar("_Result")


def fastest_size(model: nn.Module, episodes: Episodes) -> int:
    """A GPU takes the whole batch. A CPU takes small episodes in equal chunks, and large ones one at a time."""
    n_episodes = len(episodes.support)
    if not episodes.support.is_cpu:
        return n_episodes
    n_inputs = episodes.support[0].numel() + episodes.query[0].numel()
    n_weights = sum(weight.numel() for weight in model.parameters())
    largest = min(_INPUTS_IN_A_CHUNK // n_inputs, _WEIGHTS_IN_A_CHUNK // n_weights)
    if min(largest, n_episodes) < _SMALLEST_CHUNK:
        return 1
    n_chunks = math.ceil(n_episodes / largest)
    return math.ceil(n_episodes / n_chunks)


def split(episodes: Episodes, size: int) -> list[Episodes]:
    """A batch as chunks of this many episodes, but for the last."""
    fields = (field.split(size) for field in episodes)
    return [Episodes(*chunk) for chunk in zip(*fields, strict=True)]


def in_largest_that_works(
    work: Callable[[list[Episodes]], _Result], episodes: Episodes, size: int
) -> tuple[_Result, int]:
    """`work` on the batch in chunks of this size or less. Also returns the size that worked.

    A GPU halves a chunk that overflows its memory. A CPU loops over any model that `vmap` fails on.
    """
    while size > 1:
        try:
            return work(split(episodes, size)), size
        except (RuntimeError, ValueError) as error:
            if "out of memory" in str(error):  # CUDA raises a subclass of its own, and MPS does not
                size = (size + 1) // 2
            elif episodes.support.is_cpu:
                size = 1  # an error that is not vmap's comes again in the loop
            else:
                raise
    return work(split(episodes, 1)), 1
