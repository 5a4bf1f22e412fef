"""Read images as people have them: any size, mode or orientation, in a folder per class or on their own."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from fslkit.datasets.images import Classes

MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")  # not all of Pillow's: some of those start other programs
SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .heic .heif .avif .svg".split()  # the last four: to say so
SHEET = ".sheet.png"  # how the names of the kit's own contact sheets end
WORKING_SIZE = 1024


def find_images(paths: Iterable[Path | str]) -> list[Path]:
    """These files, and the images at any depth in these folders, each once. Hidden and stray files are passed over."""
    found, given = [], [Path(path).expanduser() for path in paths]
    for path in given:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        if path.is_dir():
            if not (images := _images_in(path)):
                raise ValueError(f"{path} holds no images.")
            found += images
        elif len(given) == 1 or not path.suffix or _is_image(path):  # a shell's * brings stray files along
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
    """A folder per class as `read_drawing` reads it, with every class cut to the size of the smallest."""
    classes = find_classes(folder)
    name = min(classes, key=lambda name: len(classes[name]))
    size = len(classes[name])
    if size < n_needed:
        raise ValueError(
            f"Found {size} images in {Path(folder) / name}, and the shots and queries need {n_needed} of each class. "
            "Add some, remove that class, or lower n_shot."
        )
    examples = torch.stack([torch.stack([read_drawing(path) for path in paths[:size]]) for paths in classes.values()])
    return Classes(examples, tuple(classes), f"the drawings in {Path(folder).expanduser().resolve().name}")


def read_photo(path: Path, size: int) -> Tensor:
    """The middle square of an image, on white where it is transparent, as uint8 (3, size, size)."""
    image = _open(path)
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.from_numpy(np.array(ImageOps.fit(flat, (size, size), Image.Resampling.BICUBIC))).permute(2, 0, 1)


def read_drawing(path: Path) -> Tensor:
    """A drawing in Omniglot's form, whatever its colours and margins: (1, 28, 28), with ink 0 and paper 1."""
    image = _open(path)
    grey, alpha = (torch.from_numpy(np.array(band)) / 255 for band in image.convert("LA").split())
    grey = alpha * grey + (1 - alpha) * _shade_behind(grey, alpha)
    contrast = grey - _border(grey).median()
    contrast = contrast if contrast.max() > -contrast.min() else -contrast
    if contrast.max() < 0.02:
        raise ValueError(f"{path} is blank, or its ink is as bright as its paper. Replace or remove it.")
    ink = (2 * contrast / contrast.max() - 0.4).clamp(0, 1)  # below a fifth of the darkest ink is paper
    return 1 - _frame(ink)


def _shade_behind(grey: Tensor, alpha: Tensor) -> float:
    """The paper's shade where an image (height, width) is transparent."""
    solid = alpha >= alpha.max() / 2
    shades = grey[solid]
    if len(shades) > 0.7 * solid.any(0).sum() * solid.any(1).sum() and shades.max() - shades.min() > 0.05:
        return float(shades.median())  # what is solid is a sheet with a drawing on it
    return float(shades.mean() < 0.7)  # what is solid is ink, so the paper is whichever shade that is not


def _frame(ink: Tensor, spread: float = 0.45) -> Tensor:
    """Cut a square around the ink (height, width), in which its RMS radius is `spread` of half the side."""
    centre, variance = [], 0.0
    for mass in (ink.sum(0) / ink.sum(), ink.sum(1) / ink.sum()):
        places = torch.arange(len(mass)) + 0.5
        centre.append(float(mass @ places))
        variance += float(mass @ (places - centre[-1]) ** 2)
    half = max(2, round(variance**0.5 / spread))
    left, top = (round(middle) - half for middle in centre)
    square = F.pad(ink, (-left, left + 2 * half - ink.shape[1], -top, top + 2 * half - ink.shape[0]))
    small = F.interpolate(square[None, None], 28, mode="bicubic", antialias=True)[0].clamp_min(0)
    return small / small.max().clamp_min(1e-6)


def _border(image: Tensor) -> Tensor:
    return torch.cat([image[0], image[-1], image[:, 0], image[:, -1]])


def _open(path: Path) -> Image.Image:
    """Upright 8-bit RGBA, of at most the working size."""
    too_large = f"{path} has more than the limit of {MAX_PIXELS // 10**6} million pixels. Scale it down."
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            image: Image.Image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, and not scale them
                values = np.nan_to_num(np.asarray(image, dtype=np.float32))
                white = next((top for top in (1, 255, 1023, 4095) if values.max() <= top), 65535)
                image = Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
            image = image.convert("RGBA")
        except Image.DecompressionBombError:
            raise ValueError(too_large) from None
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is none of {', '.join(FORMATS)}. Replace or remove it.") from error
    image.thumbnail((WORKING_SIZE, WORKING_SIZE), Image.Resampling.BOX)
    return image


def _images_in(folder: Path) -> list[Path]:
    found: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name for name in sorted(folders) if _visible(name) and Path(parent, name).resolve() not in visited
        ]
        found += filter(_is_image, (Path(parent, name) for name in names))
    return sorted(found)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and _visible(path.name) and not path.name.endswith(SHEET)


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))
