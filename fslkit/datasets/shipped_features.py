"""The features of CIFAR-FS that come with the kit, so that `firth_features` needs neither images nor a backbone."""

from pathlib import Path

import numpy as np
import torch

from fslkit import _files
from fslkit.datasets import backbones, cifar_fs, sources
from fslkit.datasets.features import Features
from fslkit.datasets.images import Classes

N_IMAGES = 100  # the first of each class
IMAGE_SIZE = 224  # pixels, for ResNet-18
BACKBONES = {backbones.DEFAULT: f"{backbones.DEFAULT} at {IMAGE_SIZE} pixels", "s2m2": "S2M2-R (WRN-10-2)"}


def file_of(backbone: str) -> Path:
    """It holds float16 arrays (class, example, feature) named "novel", "val" and, for S2M2-R, "base"."""
    return _files.FEATURES / f"cifar-fs.{backbone}.npz"


def holds(backbone: str, n_images: int, image_size: int, needs_base: bool) -> bool:
    """Whether the kit ships the features that this backbone would extract."""
    if backbone == backbones.DEFAULT:
        return n_images <= N_IMAGES and image_size == IMAGE_SIZE and not needs_base
    return backbone in BACKBONES and n_images <= N_IMAGES


def load(backbone: str, n_images: int = N_IMAGES) -> Features:
    """As `features.from_cifar_fs` gives them, to half precision."""
    source = f"CIFAR-FS through {BACKBONES[backbone]}"
    with np.load(file_of(backbone)) as file:
        splits = {
            split: Classes(torch.from_numpy(rows[:, :n_images]).float(), tuple(cifar_fs.CLASSES[split]), source)
            for split, rows in file.items()
        }
    base = (lambda: list(splits["base"].examples)) if "base" in splits else None
    fingerprint = sources.fingerprint(*(file_of(name).read_bytes() for name in BACKBONES))
    return Features(lambda: splits["val"], splits["novel"], base, fingerprint)
