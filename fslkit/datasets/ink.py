"""Tell a drawing's ink from its paper, whatever their colours and the light, and crop the image around it."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from torch import Tensor

_FAINTEST = 0.02  # the least difference of shades that counts, from black 0 to white 1
_WIDEST_STROKE = 0.1  # as a share of the shorter side; what is wider is a filled shape or a shadow
_DEEPEST_SHADOW = 0.25  # of the brightest paper; what is darker is ink
_BLACK_LEVEL = 0.15  # added to a dark board's shade, which is mostly noise
_DOUBT_OF_LIGHT_INK = 20  # on light paper, since a gap between two dark shapes can look like light ink
_NOISE_PEAK = 7  # in standard deviations: noise stays below it, and a faint stroke does not
_SMOOTHED_FROM = 200  # pixels on the shorter side
_HALF_TONES = (0.2, 0.8)  # the contrasts that are neither paper nor ink
_MOST_HALF_TONES = 0.12  # as a share of a drawing's pixels
_MOST_PATCHES = 0.02  # the share of a drawing's marked pixels that may lie inside a patch of half-tones
_COARSE = 32  # pixels a side, on which filled shapes are found


class Ink(NamedTuple):
    """An image that was read as a drawing."""

    drawing: Tensor  # (1, 28, 28), with ink 0 and paper 1
    is_photograph: bool  # whether the image looks like one, and not like a drawing


def find_ink(image: Image.Image, name: str) -> Ink:
    """The ink of an 8-bit image."""
    grey, alpha = (torch.from_numpy(np.array(band)) / 255 for band in image.convert("LA").split())
    grey = alpha * grey + (1 - alpha) * _shade_behind(grey, alpha)
    if not _is_evenly_lit(grey):
        grey = torch.from_numpy(_in_even_light(grey.numpy()))
    contrast = grey - _border(grey).median()
    contrast = contrast if contrast.max() > -contrast.min() else -contrast
    if contrast.max() < _FAINTEST:
        raise ValueError(f"{name} is blank, or its ink is as bright as its paper. Replace or remove it.")
    contrast = contrast / contrast.max()
    ink = (2 * contrast - 0.4).clamp(0, 1)  # below a fifth of the darkest ink is paper
    return Ink(1 - _frame(ink), _is_photograph(contrast.numpy()))


def _is_photograph(contrast: NDArray) -> bool:
    """A drawing (height, width) has half-tones only along its edges. A photograph has many, or whole patches."""
    low, high = _HALF_TONES
    marked = np.abs(contrast) > low
    half_tones = marked & (contrast < high)
    patch_width = max(3, round(marked.sum() ** 0.5 / 5))  # in proportion to the subject, which may be small
    patches = ndimage.minimum_filter(half_tones, patch_width)
    return bool(half_tones.mean() > _MOST_HALF_TONES or patches.sum() > _MOST_PATCHES * marked.sum())


def _shade_behind(grey: Tensor, alpha: Tensor) -> float:
    """The paper's shade where an image (height, width) is transparent."""
    solid = alpha >= alpha.max() / 2
    shades = grey[solid]
    if len(shades) > 0.7 * solid.any(0).sum() * solid.any(1).sum() and shades.max() - shades.min() > 0.05:
        return float(shades.median())  # what is solid is a sheet with a drawing on it
    return float(shades.mean() < 0.7)  # what is solid is ink, so the paper is whichever shade that is not


def _is_evenly_lit(grey: Tensor) -> bool:
    """Whether an image (height, width) has one shade on its border and over most of it, or only two shades."""
    border = _border(grey)
    between = (grey > grey.min() + _FAINTEST) & (grey < grey.max() - _FAINTEST)
    one_shade = (border - grey.median()).abs() <= _FAINTEST
    return bool(one_shade.float().mean() > 0.98 or between.float().mean() < 0.02)


def _in_even_light(grey: NDArray) -> NDArray:
    """Divide an image (height, width) by the shade of its paper at each place. The ink comes out dark."""
    if min(grey.shape) >= _SMOOTHED_FROM:
        grey = ndimage.uniform_filter(grey, 3)  # dividing by a shadow would raise the camera's noise
    marks = _marks(grey)
    if np.abs(marks).max() <= min(_FAINTEST, _NOISE_PEAK * marks.std()):
        return np.ones_like(grey)
    if _has_light_ink(grey, marks):
        grey = _BLACK_LEVEL / (grey + _BLACK_LEVEL)  # unlike 1 - grey, this keeps the light a factor

    # A closing wipes out dark strokes, and keeps slopes and edges where they are.
    width = max(3, round(_WIDEST_STROKE * min(grey.shape)))
    padded = np.pad(grey, width, mode="edge")
    paper = ndimage.grey_closing(padded, width, mode="nearest")[width:-width, width:-width]
    paper = _without_islands(paper / paper.max()) * paper.max()
    return (grey / paper.clip(_DEEPEST_SHADOW * paper.max())).clip(0, 1)


def _marks(grey: NDArray) -> NDArray:
    """What a median filter removes from a small copy: strokes and the rims of shapes, but no slope or straight edge."""
    small = _resized(grey, (2 * _COARSE, 2 * _COARSE), Image.Resampling.BOX)
    return small - ndimage.median_filter(small, 9, mode="nearest")


def _has_light_ink(grey: NDArray, marks: NDArray) -> bool:
    removed = marks[4:-4, 4:-4]  # at the border, an edge looks like a corner
    light, dark = (removed.clip(0) ** 3).sum(), (-(removed.clip(max=0) ** 3)).sum()
    on_dark_ground = np.median(grey) < 0.7 * grey.max()
    return bool(light > (1 if on_dark_ground else _DOUBT_OF_LIGHT_INK) * dark)


def _without_islands(paper: NDArray) -> NDArray:
    """Raise each dark patch to the shade around it. A shadow reaches the border, and a filled shape does not."""
    # Flood the image, and let it drain through the border: a morphological reconstruction.
    ground = _resized(paper, (_COARSE, _COARSE), Image.Resampling.BOX)
    water = ground.copy()
    water[1:-1, 1:-1] = ground.max()
    while not np.array_equal(water, lower := np.maximum(ground, ndimage.minimum_filter(water, 3))):
        water = lower

    islands = ndimage.maximum_filter(water - ground > 2 * _FAINTEST, 3)
    level = _resized(water * islands, paper.shape, Image.Resampling.NEAREST)
    return np.maximum(paper, level)


def _resized(values: NDArray, shape: tuple[int, ...], how: Image.Resampling) -> NDArray:
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize((shape[1], shape[0]), how))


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
