"""Read images as people have them: any size, mode or orientation, in a folder per class or on their own."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fslkit.datasets import ink, pixels
from fslkit.datasets.images import Classes

SUFFIXES = """.jpg .jpeg .jpe .jfif .mpo .png .apng .bmp .gif .tif .tiff .webp .heic .heif .hif .avif .pbm .pgm .ppm
    .pnm .jp2 .j2k .svg""".split()  # SVG is listed so that it gets an error, and is not skipped
SHEET = ".sheet.png"  # how the names of the kit's own contact sheets end
WORKING_SIZE = 1024  # pixels; a larger image is first scaled down to this

_N_SAMPLED = 25  # the images that decide whether a set holds photographs
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")


def find_images(paths: Iterable[Path | str]) -> list[Path]:
    """These files, and the images at any depth in these folders, each once.

    In a folder, an image is known by its extension. A shell's * also matches other files, so when several files are
    given, one is skipped if neither its extension nor its content is that of an image.
    """
    found, given = [], [Path(path).expanduser() for path in paths]
    for path in given:
        if not path.exists() and not path.is_symlink():
            raise FileNotFoundError(f"{path} does not exist.")
        if path.is_dir():
            if not (images := _images_in(path)):
                raise ValueError(f"{path} holds no images.")
            found += images
        elif len(given) == 1 or not path.suffix or _is_image(path) or _hides_an_image(path):
            found.append(path)
    return list(dict.fromkeys(found))


def find_classes(folder: Path | str) -> dict[str, list[Path]]:
    """The images of a folder per class, by the name of the class, all sorted."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Give one that holds a folder of images for each class.")
    classes = {
        each.name: _images_in(each) for each in sorted(folder.iterdir()) if each.is_dir() and _visible(each.name)
    }
    if len(classes) < 2:
        found = f"only one class, {next(iter(classes))!r}" if classes else "no class folder"
        raise ValueError(f"{folder} holds {found}. Give it a folder of images for each of two or more classes.")
    for name, files in classes.items():
        if not files:
            raise ValueError(f"The class folder {folder / name} holds no images. Add one, or remove the folder.")
    return classes


def load_drawings(folder: Path | str, n_needed: int = 2) -> Classes:
    """The drawings in a folder per class, with every class cut to the size of the smallest."""
    classes = _equally_many(find_classes(folder), Path(folder), n_needed)
    examples = torch.stack([torch.stack([read_ink(path).drawing for path in paths]) for paths in classes.values()])
    return Classes(examples, tuple(classes), f"the drawings in {Path(folder).expanduser().resolve().name}")


def _equally_many(classes: dict[str, list[Path]], folder: Path, n_needed: int) -> dict[str, list[Path]]:
    """Every class cut to the size of the smallest, which must hold `n_needed` images."""
    name = min(classes, key=lambda name: len(classes[name]))
    size = len(classes[name])
    if size < n_needed:
        raise ValueError(
            f"Found {size} images in {folder / name}, and the shots and queries need {n_needed} of each class. "
            "Add some, remove that class, or lower n_shot."
        )
    if n_spare := sum(map(len, classes.values())) - len(classes) * size:
        print(f"Every class is cut to the {size} images of {name}, which leaves {n_spare:,} images out.")
    return {name: paths[:size] for name, paths in classes.items()}


def read_photo(path: pixels.Source, size: int) -> Tensor:
    """The middle square of a file or PIL image, on white where it is transparent, as uint8 (3, size, size)."""
    square = ImageOps.fit(pixels.on_white(_open(path)), (size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def read_ink(source: pixels.Source) -> ink.Ink:
    """A file or PIL image as a drawing in Omniglot's form, whatever its colours, margins and light."""
    return ink.find_ink(_open(source), pixels.name_of(source))


def look_like_photographs(images: Sequence[pixels.Source]) -> bool:
    """Whether most of these files or PIL images are photographs and not drawings, judged on an even sample."""
    votes = []
    for row in np.linspace(0, len(images) - 1, min(len(images), _N_SAMPLED)).round().astype(int):
        with suppress(ValueError, OSError):  # an image that cannot be read has no vote
            votes.append(read_ink(images[row]).is_photograph)
    return 2 * sum(votes) > len(votes)


def _open(source: pixels.Source) -> Image.Image:
    """Upright 8-bit RGB or RGBA, of at most the working size."""
    image = pixels.load(source)
    image.thumbnail((WORKING_SIZE, WORKING_SIZE), Image.Resampling.BOX)
    return image


def _images_in(folder: Path) -> list[Path]:
    return list(filter(_is_image, files_in(folder)))


def files_in(folder: Path) -> list[Path]:
    """The files at any depth, sorted, without hidden files, system files and the kit's contact sheets."""
    found: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name for name in sorted(folders) if _visible(name) and Path(parent, name).resolve() not in visited
        ]
        found += (Path(parent, name) for name in names)
    return sorted(filter(_is_users_own, found))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and _is_users_own(path)


def _hides_an_image(path: Path) -> bool:
    return not path.name.endswith(SHEET) and pixels.is_image(path)


def _is_users_own(path: Path) -> bool:
    return _visible(path.name) and not path.name.endswith(SHEET) and path.name.lower() not in _SYSTEM_FILES


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))
