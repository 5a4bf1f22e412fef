"""Frozen features of validation and test classes: from CIFAR-FS, a user's images or files, or a stand-in."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fslkit.datasets import backbones, cifar_fs, feature_files, glyphs, mini_imagenet, sources, user_images
from fslkit.datasets.backbones import Backbone, Progress
from fslkit.datasets.images import Classes

_MAX_BASE_IMAGES = 200  # of each class
_MIN_CLASSES = 2  # in a split

TrainBackbone = Callable[[Classes, torch.Generator], nn.Module]  # from base classes to a network in evaluation mode


class Features(NamedTuple):
    """Validation and test classes whose examples are (class, example, feature)."""

    validation: Callable[[], Classes]  # extracted only when λ is to be chosen
    test: Classes
    base: Callable[[], list[Tensor]] | None  # loads each base class's (example, feature), if there are base classes
    fingerprint: str  # a short hash that changes with the data
    has_fixed_queries: bool = False  # whether episodes follow `fixed_queries`
    origin: tuple[str, str] | None = None  # the data set and backbone, if these are the authors' own features

    @property
    def suit_calibration(self) -> bool:
        """Distribution Calibration needs base classes, and takes the features' square roots."""
        return self.base is not None and bool(self.test.examples.min() >= 0)


def from_cifar_fs(
    backbone: Backbone,
    n_images: int = 100,
    device: torch.device | str = "cpu",
    progress: Progress = lambda items, label: items,
) -> Features:
    """The first images of CIFAR-FS's 16 validation and 20 test classes, and up to 200 of each of its base classes."""

    def features_of(images: Classes) -> Classes:
        features = backbones.extract(backbone, images.examples.flatten(0, 1), device, progress)
        by_class = features.unflatten(0, (len(images), -1))
        return Classes(by_class, images.names, f"CIFAR-FS through {backbone.name}")

    def base() -> list[Tensor]:
        images = cifar_fs.load_cifar_fs("base", min(n_images, _MAX_BASE_IMAGES))
        return list(features_of(images).examples)

    validation = cifar_fs.load_cifar_fs("val", n_images)
    test = cifar_fs.load_cifar_fs("novel", n_images)
    return Features(cache(lambda: features_of(validation)), features_of(test), base, sources.fingerprint(test.examples))


def from_folder(
    folder: Path | str,
    backbone: Backbone,
    n_needed: int = 2,
    device: torch.device | str = "cpu",
    progress: Progress = lambda items, label: items,
) -> Features:
    """A folder of images for each class, of which each needs `n_needed`. Half of the classes validate."""
    files = class_files(folder, n_needed)
    all_paths = [path for paths in files.values() for path in paths]
    features = backbones.extract(backbone, all_paths, device, progress)

    class_sizes = [len(paths) for paths in files.values()]
    by_class = dict(zip(files, features.split(class_sizes), strict=True))
    classes = _balanced(by_class, f"{Path(folder).resolve().name} through {backbone.name}")
    return _of_classes(*_split_in_half(classes), base=None)


def class_files(folder: Path | str, n_needed: int) -> dict[str, list[Path]]:
    """The images of each class, once it is known that they are enough for `from_folder`."""
    files = user_images.find_classes(folder)
    _check_sizes(folder, {name: len(paths) for name, paths in files.items()}, 2 * _MIN_CLASSES, n_needed)
    return files


def from_files(path: Path | str, n_needed: int = 2) -> Features:
    """The files that `feature_files.find_splits` finds. Without a validation file, half of the classes validate."""
    files = feature_files.find_splits(path)
    widths: set[int] = set()

    def read(split: str, n_classes: int, n_rows: int) -> dict[str, Tensor]:
        rows = feature_files.read_features(files[split])
        _check_sizes(files[split], {name: len(each) for name, each in rows.items()}, n_classes, n_rows)
        widths.add(next(iter(rows.values())).shape[1])
        if len(widths) > 1:
            raise ValueError(f"{files[split]} and {files['novel']} differ in their numbers of features: {widths}.")
        return rows

    def read_base() -> list[Tensor]:
        return list(read("base", _MIN_CLASSES, n_rows=2).values())  # a covariance needs two rows

    source = f"the features in {files['novel'].name}"
    base = cache(read_base) if "base" in files else None
    if "val" not in files:
        classes = _balanced(read("novel", 2 * _MIN_CLASSES, n_needed), source)
        return _of_classes(*_split_in_half(classes), base)

    origin = feature_files.origin(files["novel"])
    if origin:
        source = "the authors' files of {} through {}".format(*origin)
    test = _balanced(read("novel", _MIN_CLASSES, n_needed), source)
    validation = _balanced(read("val", _MIN_CLASSES, n_needed), source)

    # The authors fix the queries for their ResNets on mini-ImageNet.
    is_whole = test.examples.shape[1] == validation.examples.shape[1] == mini_imagenet.N_IMAGES
    is_fixed = origin is not None and origin[0] == "mini-ImageNet" and origin[1].startswith("resnet") and is_whole
    return _of_classes(validation, test, base)._replace(has_fixed_queries=is_fixed, origin=origin)


def _of_classes(validation: Classes, test: Classes, base: Callable[[], list[Tensor]] | None) -> Features:
    return Features(lambda: validation, test, base, sources.fingerprint(validation.examples, test.examples))


def _check_sizes(path: Path | str, sizes: dict[str, int], n_classes: int, n_examples: int) -> None:
    """Refuse fewer than `n_classes` classes, or a class of fewer than `n_examples`."""
    if len(sizes) < n_classes:
        raise ValueError(f"{path} holds {len(sizes)} classes, and {n_classes} are needed: two validate, and two test.")
    name = min(sizes, key=sizes.__getitem__)
    if sizes[name] < n_examples:
        raise ValueError(
            f"{path} has too few examples of class {name!r}: {sizes[name]}, where the shots and a query need "
            f"{n_examples}. Add some, remove that class, or lower n_shot."
        )


def _balanced(rows: dict[str, Tensor], source: str) -> Classes:
    """Every class, cut to the size of the smallest."""
    smallest = min(map(len, rows.values()))
    examples = torch.stack([each[:smallest] for each in rows.values()])
    return Classes(examples, tuple(rows), source)


def _split_in_half(classes: Classes) -> tuple[Classes, Classes]:
    """Validation and test classes, after one fixed shuffle."""
    order = sources.fixed_shuffle(classes.names)
    half = len(order) // 2
    return classes.select(order[:half]), classes.select(order[half:])


def from_glyphs(n_images: int, train_backbone: TrainBackbone) -> Features:
    """The stand-in for CIFAR-FS: 16 validation and 20 test glyphs, through a backbone trained on 64 other glyphs."""
    generator = torch.Generator().manual_seed(0)
    base, validation, test = glyphs._noisy_splits(n_images, generator)
    backbone = train_backbone(base, generator)

    @torch.no_grad()
    def features_of(classes: Classes) -> Classes:
        features = torch.stack([backbone(images) for images in classes.examples])
        return replace(classes, examples=features, source="stand-in: font glyphs through a small network")

    def base_features() -> list[Tensor]:
        return list(features_of(base).examples)

    fingerprint = sources.fingerprint(test.examples)
    return Features(cache(lambda: features_of(validation)), features_of(test), base_features, fingerprint)
