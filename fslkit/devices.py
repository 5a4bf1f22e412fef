"""What differs between devices. Apple's MPS has no float64, and in torch 2.11 no QR or eigendecomposition."""

from collections.abc import Mapping

import torch

COMPLETE = {"cpu", "cuda"}  # the kinds of device known to have float64 and all of torch.linalg


def for_linear_algebra(device: torch.device) -> torch.device:
    """Where a step that needs float64 or a factorisation runs: on this device if it can, or else on the CPU."""
    return device if device.type in COMPLETE else torch.device("cpu")


def chunk_limit(limits: Mapping[str, int], device: torch.device) -> int:
    """This device's entry of a table. One with no entry may share the host's memory, so it gets a tenth of CUDA's."""
    return limits.get(device.type, limits["cuda"] // 10)
