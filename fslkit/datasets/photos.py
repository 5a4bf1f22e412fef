"""Colour images for meta-training: a benchmark by its name, or a user's folder for each class."""

from pathlib import Path

import torch
import torch.nn.functional as F

from fslkit.datasets import cifar_fs, mini_imagenet, sources, user_images
from fslkit.datasets.images import Classes

# What published data sets call the folders of their three sets of classes.
SPLIT_FOLDERS = {
    "train": ("train", "base", "meta-train"),
    "validation": ("val", "validation", "valid", "meta-val"),
    "test": ("test", "novel", "meta-test"),
}
BENCHMARKS = ("cifar-fs", "mini-imagenet")
_N_IN_A_BENCHMARK, _N_IN_ITS_CLASS = 60_000, 600  # images, in both
MAX_VALUES = 2 * 10**9  # of all the images together, which as floats take 8 GB


def load_photos(folder: Path | str, size: int, n_needed: int = 2) -> Classes:
    """Each image's middle square as uint8 (class, example, 3, size, size). Classes are cut to the smallest one's size.

    The folder holds a folder for each class, or else train/, val/ and test/, each with its classes. A class is then
    named as "train/apple". One of `BENCHMARKS` comes divided in that way too.
    """
    if _is_benchmark(folder):
        return _load_benchmark(str(folder), size, n_needed)
    folder = Path(folder).expanduser()
    classes = user_images._equally_many(_find_classes(folder), folder, n_needed)
    n_examples = min(map(len, classes.values()))
    _check_memory(len(classes) * n_examples, size)

    examples = torch.empty(len(classes), n_examples, 3, size, size, dtype=torch.uint8)
    for row, paths in enumerate(classes.values()):
        examples[row] = torch.stack([user_images.read_photo(path, size) for path in paths])
    return Classes(examples, tuple(classes), f"the images in {folder.resolve().name}")


def survey(folder: Path | str) -> tuple[int, bool]:
    """The size of a folder's smallest class, and whether its images look like photographs and not drawings."""
    if _is_benchmark(folder):
        return _N_IN_ITS_CLASS, True
    if not Path(folder).expanduser().is_dir():
        raise NotADirectoryError(
            f"{folder} is not a folder. Give one that holds a folder of images for each class, or one of the names "
            f"omniglot, {', '.join(BENCHMARKS)}."
        )
    classes = _find_classes(Path(folder).expanduser()).values()
    return min(map(len, classes)), user_images.look_like_photographs([path for paths in classes for path in paths])


def given_splits(classes: Classes) -> list[Classes] | None:
    """The training, validation and test classes, if their folders had divided them."""
    prefixes = [name.rpartition("/")[0] for name in classes.names]
    if set(prefixes) != set(SPLIT_FOLDERS):
        return None
    rows = ([row for row, prefix in enumerate(prefixes) if prefix == split] for split in SPLIT_FOLDERS)
    return [classes.select(torch.tensor(each)) for each in rows]


def _is_benchmark(dataset: Path | str) -> bool:
    """A folder of the same name comes first."""
    return dataset in BENCHMARKS and not Path(dataset).is_dir()


def _load_benchmark(name: str, size: int, n_needed: int) -> Classes:
    _check_memory(_N_IN_A_BENCHMARK, size)
    parts = ("base", "val", "novel")
    if name == "cifar-fs":
        splits = [cifar_fs.load_cifar_fs(part) for part in parts]
    elif (folder := sources.find(name)) and user_images._images_in(folder):
        splits = [mini_imagenet.load_mini_imagenet(folder, part, size=size) for part in parts]
    else:
        raise ValueError(
            "mini-ImageNet cannot be downloaded, under ImageNet's terms. Put your copy in DIR/mini-imagenet, with a "
            "folder of images for each WordNet id, and set FSLKIT_DATA=DIR."
        )

    n_examples = min(split.examples.shape[1] for split in splits)  # a copy may hold only a part of the base classes
    if n_needed > n_examples:
        raise ValueError(f"An episode needs {n_needed} images of each class, and {splits[0].source} has {n_examples}.")
    # Copies list their images in different orders. Sorted by a hash, they all give the same episodes.
    classes = (sorted(examples, key=sources.fingerprint) for split in splits for examples in split.examples)
    images = torch.stack([torch.stack(examples[:n_examples]) for examples in classes])
    if images.shape[-1] != size:
        images = torch.stack([F.interpolate(each, size, mode="bilinear", antialias=True) for each in images])
    names = [f"{role}/{each}" for role, split in zip(SPLIT_FOLDERS, splits, strict=True) for each in split.names]
    return Classes(images, tuple(names), splits[0].source)


def _check_memory(n_images: int, size: int) -> None:
    if n_images * 3 * size**2 > MAX_VALUES:
        raise ValueError(
            f"{n_images:,} images at size={size} would take more than the limit of {4 * MAX_VALUES // 10**9} GB of "
            "memory. Lower `size`."
        )


def _find_classes(folder: Path) -> dict[str, list[Path]]:
    inside = {each.name.lower(): each for each in folder.iterdir() if each.is_dir()} if folder.is_dir() else {}
    found = {split: inside[name] for split, names in SPLIT_FOLDERS.items() for name in names if name in inside}
    if len(found) < 2:  # a lone "train" is a class of vehicle
        return user_images.find_classes(folder)
    if missing := [split for split in SPLIT_FOLDERS if split not in found]:
        raise ValueError(
            f"{folder} is divided into sets of classes, but has no {SPLIT_FOLDERS[missing[0]][0]}/. Add it, or put "
            "all the class folders side by side."
        )
    splits = {split: user_images.find_classes(path) for split, path in found.items()}
    names = [name for classes in splits.values() for name in classes]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(
            f"The class {repeated!r} is in more than one of {folder}'s sets, and a few-shot test needs new classes. "
            "Give a folder that holds each class once."
        )
    return {f"{split}/{name}": paths for split, classes in splits.items() for name, paths in classes.items()}
