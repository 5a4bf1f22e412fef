"""Run a network without a trace in any global generator."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Put the generators of torch, NumPy and Python back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with same_noise(device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def same_noise(device: torch.device) -> Iterator[None]:
    """torch draws the same numbers each time inside this context, and afterwards goes on where it was."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        elif device.type == "mps":
            torch.mps.manual_seed(0)
        yield
