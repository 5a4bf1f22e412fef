"""Gather the examples and the images to label, from folders, files and PIL images, and check them before any work."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from PIL import Image

from fslkit.datasets import user_images
from fslkit.datasets.pixels import Source

MAX_EXAMPLES, MAX_IMAGES = 5_000, 200_000
_N_NAMED = 10  # skipped files that a warning lists

Images = Iterable[Path | str | Image.Image] | Path | str | Image.Image
Examples = Path | str | Mapping[str, Images]


class ImageWarning(UserWarning):
    """Something about the images that the user should know, and that need not stop the work."""


def warn(message: str) -> None:
    warnings.warn(message, ImageWarning, stacklevel=3)


def gather_examples(support: Examples) -> dict[str, list[Source]]:
    """The examples of each class, by its name."""
    classes: dict[str, list[Source]]
    if isinstance(support, Mapping):
        classes = {str(name): _gather(images) for name, images in support.items()}
        if len(classes) < 2 or not all(classes.values()):
            counts = {name: len(images) for name, images in classes.items()}
            raise ValueError(f"Give two or more classes, each with an example. The numbers of examples are {counts}.")
    else:
        found = user_images.find_classes(support)
        used = [path for paths in found.values() for path in paths]
        _warn_of_skipped([support], used, "they are not images in a class folder")
        classes = {name: list(paths) for name, paths in found.items()}
    _check([image for images in classes.values() for image in images], MAX_EXAMPLES, "examples")
    return classes


def gather_images(images: Images) -> list[Source]:
    """The images to label."""
    found = _gather(images)
    _check(found, MAX_IMAGES, "images to label")
    return found


def warn_if_all_are_examples(images: Sequence[Source], classes: Mapping[str, Sequence[Source]]) -> None:
    """Catch a folder of unsorted images that lies beside the class folders, and so counts as one more class."""

    def files(sources: Sequence[Source]) -> set[Path]:
        return {source.resolve() for source in sources if isinstance(source, Path)}

    to_label = files(images)
    for name, examples in classes.items():
        if to_label and to_label == files(examples):
            warn(f"The images to label are the examples of a class {name!r}. If that is no class, move its folder out.")


def names_of(images: Sequence[Source]) -> list[str]:
    """Each image's path. A PIL image that came from no file is named by its position, as in "image 0"."""
    paths = (getattr(image, "filename", "") if isinstance(image, Image.Image) else image for image in images)
    return [str(path) or f"image {index}" for index, path in enumerate(paths)]


def from_common_folder(names: Sequence[str]) -> tuple[Path, list[str]]:
    """The deepest folder that holds all these paths, and each path from there. These can be shared with others.

    If that folder is above the user's home folder, the home folder is written as ~, since it holds the user's name.
    """
    home = Path(os.path.expanduser("~"))
    paths = [Path("~", path.relative_to(home)) if path.is_relative_to(home) else path for path in map(Path, names)]
    common = os.path.commonprefix([path.parent.parts for path in paths])
    below = [Path(*path.parts[len(common) :]) for path in paths]
    return Path(*common), [path.relative_to(path.anchor).as_posix() for path in below]


def _gather(images: Images) -> list[Source]:
    given = [images] if isinstance(images, str | Path | Image.Image) else list(images)
    paths = [each for each in given if not isinstance(each, Image.Image)]
    for each in paths:
        if not isinstance(each, str | os.PathLike):
            raise TypeError(f"Give paths or PIL images, not {type(each).__name__}. See Image.fromarray and Image.open.")
    if len(paths) < len(given):  # keep their order
        return [image for each in given for image in ([each] if isinstance(each, Image.Image) else _gather(each))]
    found = user_images.find_images(paths)
    _warn_of_skipped(paths, found, "they are not images of a known format")
    return list(found)


def _warn_of_skipped(paths: Sequence[Path | str], used: Sequence[Path], reason: str) -> None:
    given = [Path(path).expanduser() for path in paths]
    files = {file for path in given for file in (user_images.files_in(path) if path.is_dir() else [path])}
    if skipped := sorted(files - set(used)):
        more = f" and {len(skipped) - _N_NAMED:,} more" if len(skipped) > _N_NAMED else ""
        warn(f"Skipped these files, as {reason}: {', '.join(map(str, skipped[:_N_NAMED]))}{more}.")


def _check(images: Sequence[Source], limit: int, what: str) -> None:
    if not 0 < len(images) <= limit:
        raise ValueError(f"There are {len(images):,} {what}. The limits are 1 to {limit:,}.")
    for name in names_of(images):
        if re.search("[\udc80-\udcff]", name):  # how Python holds the bytes that it could not decode
            raise ValueError(f"The name of {name!a} is not UTF-8, so it cannot go into a table. Rename it.")
