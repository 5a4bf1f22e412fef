"""The ResNet-10 features of mini-ImageNet that come with the kit, at one byte a value."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from fslkit import _files
from fslkit.datasets import mini_imagenet, sources
from fslkit.datasets.features import Features
from fslkit.datasets.fixed_queries import N_QUERY
from fslkit.datasets.images import Classes

KINDS = {
    "authors": "in training mode, as the authors' code extracts them",
    "proper": "in evaluation mode",
    "unit": "in evaluation mode, centred and at unit length",
}
EXTRACTIONS = ("authors", "proper")  # the kinds that have a file
STRIDE = 3  # of the images before the fixed queries, every third is kept
N_POOL = (mini_imagenet.N_IMAGES - N_QUERY) // STRIDE

NAMED_CLASSES = {  # five of the test classes, for pictures
    "n01930112": "nematode",
    "n02110341": "Dalmatian",
    "n02129165": "lion",
    "n04146614": "school bus",
    "n04418357": "theatre curtain",
}

_FORMAT = 2
_N_LEVELS = 255


def file_of(extraction: str) -> Path:
    return _files.FEATURES / f"mini-imagenet.resnet10.{extraction}.npz"


def thinned(features: np.ndarray) -> np.ndarray:
    """Of features (class, example, feature), the `N_POOL` examples that may be support, and then the queries."""
    return np.concatenate([features[:, :-N_QUERY:STRIDE], features[:, -N_QUERY:]], axis=1)


def packed(splits: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of a file, from the features (class, example, feature) of "val", "novel" and perhaps "base".

    A split's features are its bytes times `scale` (feature,).
    """
    kept = {split: rows if split == "base" else thinned(rows) for split, rows in splits.items()}
    largest = np.max([rows.max((0, 1)) for rows in kept.values()], 0)  # features follow a ReLU, so the smallest is 0
    scale = np.where(largest > 0, largest, 1) / _N_LEVELS
    levels = {split: np.round(rows / scale).astype(np.uint8) for split, rows in kept.items()}
    return {**levels, "scale": scale, "format": np.array(_FORMAT)}


def load(kind: str) -> Features:
    """The 16 validation and 20 test classes. Each holds `N_POOL` examples for support, and then the paper's queries.

    The kind "proper" also has the 64 base classes.
    """
    with np.load(file_of("proper" if kind == "unit" else kind)) as file:
        arrays = {name: torch.from_numpy(array) for name, array in file.items()}

    def classes(split: str) -> Classes:
        examples = arrays[split] * arrays["scale"]
        if kind == "unit":
            base_mean = (arrays["base"] * arrays["scale"]).mean((0, 1))
            examples = F.normalize(examples - base_mean, dim=2)
        return Classes(examples, tuple(mini_imagenet.CLASSES[split]), f"mini-ImageNet through ResNet-10, {KINDS[kind]}")

    validation = classes("val")
    base = (lambda: list(classes("base").examples)) if kind == "proper" else None
    fingerprint = sources.fingerprint(*(file_of(extraction).read_bytes() for extraction in EXTRACTIONS))
    return Features(lambda: validation, classes("novel"), base, fingerprint, has_fixed_queries=kind != "unit")


def named_examples(kind: str) -> torch.Tensor:
    """The features (class, example, feature) of `NAMED_CLASSES`."""
    test = load(kind).test
    return test.examples[[test.names.index(name) for name in NAMED_CLASSES]]
