"""Check the data that a run names, before any backbone has run, and extract its features later."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from fslkit.datasets import cifar_fs, features, shipped_features, sources, user_images
from fslkit.datasets.backbones import Backbone, Progress
from fslkit.datasets.features import Features, TrainBackbone
from fslkit.datasets.images import Classes

DATASETS = ("auto", "cifar-fs", "glyphs")  # any other name is a folder of images
_N_CLASSES_SHOWN, _N_IMAGES_SHOWN, _PIXELS_SHOWN = 5, 12, 64


class Source(NamedTuple):
    """Data that has passed its checks."""

    n_test_classes: int
    sample: Classes  # a few classes to draw: images, or features if there are no images
    ready: Features | None = None  # if the data needs no backbone
    extract: Callable[[Backbone, torch.device, Progress], Features] | None = None  # if it needs one
    fingerprints: Mapping[str, str] = {}  # of the user's own files, by name, since they may change between runs


def of_files(path: str, n_needed: int, needs_base: bool) -> Source:
    """Files of features, with `n_needed` examples in every class."""
    ready = features.from_files(path, n_needed)
    fingerprints = {ready.test.source: ready.fingerprint}
    if needs_base and ready.base:
        fingerprints[f"the base classes of {ready.test.source}"] = sources.fingerprint(*ready.base())
    return Source(len(ready.test), ready.test, ready, fingerprints=fingerprints)


def of_images(dataset: str, n_images: int, n_needed: int, train_backbone: TrainBackbone, is_shipped: bool) -> Source:
    """One of `DATASETS`, or a folder. "auto" is CIFAR-FS, or glyphs if that or the backbone cannot be downloaded.

    `is_shipped` says that `shipped_features` holds all that the run needs, so that nothing has to be downloaded.
    """
    if dataset not in DATASETS:
        return _of_folder(dataset, n_needed)
    if n_needed > n_images:
        raise ValueError(f"n_shot={n_needed - 1} is not allowed: it must be below n_images={n_images}.")
    if is_shipped:
        sample = _cifar_fs_sample() if cifar_fs.is_on_disk() else shipped_features.load("s2m2").test
        return Source(len(cifar_fs.CLASSES["novel"]), sample)

    glyph_features = partial(features.from_glyphs, n_images, train_backbone)

    def of_glyphs() -> Source:
        ready = glyph_features()
        return Source(len(ready.test), ready.test, ready)

    def of_cifar_fs() -> Source:
        return Source(len(cifar_fs.CLASSES["novel"]), _cifar_fs_sample(), extract=extract)

    def extract(backbone: Backbone, device: torch.device, progress: Progress) -> Features:
        real = partial(features.from_cifar_fs, backbone, n_images, device, progress)
        return sources.real_or_stand_in(real, glyph_features) if dataset == "auto" else real()

    if dataset == "auto":
        return sources.real_or_stand_in(of_cifar_fs, of_glyphs)
    return of_glyphs() if dataset == "glyphs" else of_cifar_fs()


def _cifar_fs_sample() -> Classes:
    test = cifar_fs.load_cifar_fs("novel", _N_IMAGES_SHOWN)
    return test.select(torch.arange(0, len(test), len(test) // _N_CLASSES_SHOWN))


def _of_folder(folder: str, n_needed: int) -> Source:
    files = features.class_files(folder, n_needed)
    names = tuple(files)[:_N_CLASSES_SHOWN]
    n_shown = min(_N_IMAGES_SHOWN, *map(len, files.values()))
    images = [[user_images.read_photo(path, _PIXELS_SHOWN) for path in files[name][:n_shown]] for name in names]
    sample = Classes(torch.stack([torch.stack(row) for row in images]), names, Path(folder).resolve().name)

    def extract(backbone: Backbone, device: torch.device, progress: Progress) -> Features:
        return features.from_folder(folder, backbone, n_needed, device, progress)

    contents = (sources.fingerprint(name, path.read_bytes()) for name, paths in files.items() for path in paths)
    fingerprints = {f"the images in {sample.source}": sources.fingerprint(*contents)}
    return Source((len(files) + 1) // 2, sample, extract=extract, fingerprints=fingerprints)
