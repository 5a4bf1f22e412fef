"""What the machine offers, and how to get the most from it."""

import ctypes
import platform
from importlib.metadata import version
from typing import Any

import torch

from fslkit.runs.parameters import ParameterError

LIBRARIES = ("fslkit", "torch", "torchvision", "timm", "numpy", "pandas", "scikit-learn", "papermill")


def choose_device(name: str = "auto") -> torch.device:
    """The device by that name. "auto" is CUDA when there is one, or else Apple's MPS, or else the CPU."""
    if name == "cpu":  # without waking a GPU's driver
        return torch.device("cpu")
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind in available if available[kind]))
    if name not in available:
        raise ParameterError(f"device={name!r} is not allowed: it must be one of auto, cpu, cuda, mps.")
    if not available[name]:
        raise ParameterError(
            f"device={name!r} is not allowed: torch finds no {name.upper()} device here. Use auto or cpu."
        )
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU that multiplies bfloat16 in hardware. Elsewhere it is slower, or has not been checked."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks. By default it maps each large tensor afresh, and page faults dominate."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def describe(device: torch.device) -> dict[str, Any]:
    """The device and the library versions, for the record of a run."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "device": f"{device.type} ({name})",
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
    }
