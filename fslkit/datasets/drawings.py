"""Geometry of square drawings."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.datasets.images import Classes

_LINEAR_NOISE, _SHIFT_NOISE = 0.08, 0.04  # standard deviations of the entries of a random affine map
_MIN_INK, _MIN_VARIANCE = 1e-6, 1e-4  # keep a blank image or a single dot from dividing by zero


def with_symmetries(classes: Classes, rotations: bool, mirrors: bool) -> Classes:
    """Add rotations by 90° and mirror images as new classes, each in an alphabet of its own.

    Apply this after splitting, or a test character's rotation lands in the training set.
    """
    quarter_turns = range(4) if rotations else [0]
    views = {f"{90 * turns}°": classes.examples.rot90(turns, (-2, -1)) for turns in quarter_turns}
    if mirrors:
        views |= {f"{view} mirrored": examples.flip(-1) for view, examples in views.items()}
    names = tuple(f"{view} {name}" for view in views for name in classes.names)
    return replace(classes, examples=torch.cat(list(views.values())), names=names)


def rotated(images: Tensor, turns: Tensor) -> Tensor:
    """Turn images (..., size, size) by numbers of quarter turns, whose axes are the images' leading ones."""
    result = images.clone()
    for n_turns in (1, 2, 3):
        result[turns == n_turns] = images[turns == n_turns].rot90(n_turns, (-2, -1))
    return result


def as_centred_ink(classes: Classes) -> Classes:
    """From drawings with ink 0 and paper 1, to ink 1 and paper 0, each centred on its ink."""
    return replace(classes, examples=centre_on_ink(1 - classes.examples))


def warp(images: Tensor, generator: torch.Generator, strength: float = 1.0) -> Tensor:
    """Augment each image (..., 1, height, width) by a small random affine map: scale, shear, rotation and shift."""
    n_images = images.shape[:-3].numel()
    deviations = torch.tensor([_LINEAR_NOISE, _LINEAR_NOISE, _SHIFT_NOISE])
    noise = torch.randn(n_images, 2, 3, generator=generator) * deviations
    maps = torch.eye(2, 3) + strength * noise
    return _resample(images, maps.to(images), "border")


def centre_on_ink(images: Tensor, spread: float = 0.55) -> Tensor:
    """Move and scale images (..., 1, size, size) to put the ink's centroid in the middle, at a fixed RMS radius.

    Ink is 1 and paper 0. `spread` is that radius as a share of half the frame.
    """
    # Treat each image's ink as a probability distribution over its pixels.
    ink = images.reshape(-1, *images.shape[-2:])
    ink = ink / ink.sum((1, 2), keepdim=True).clamp_min(_MIN_INK)
    marginals = torch.stack([ink.sum(1), ink.sum(2)], 1)  # (image, x or y, pixel)

    # Its mean and variance, with the frame running from -1 to 1.
    size = ink.shape[-1]
    coordinates = (2 * torch.arange(size).to(ink) + 1) / size - 1
    centroid = marginals @ coordinates
    variance = marginals @ coordinates**2 - centroid**2
    radius = variance.sum(1).clamp_min(_MIN_VARIANCE).sqrt()

    scaling = (radius / spread)[:, None, None] * torch.eye(2).to(ink)
    maps = torch.cat([scaling, centroid[..., None]], 2)
    return _resample(images, maps, "zeros")


def _resample(images: Tensor, maps: Tensor, padding: str) -> Tensor:
    """Apply affine maps (image, 2, 3), which take output coordinates in [-1, 1] to input coordinates."""
    flat = images.reshape(-1, *images.shape[-3:])
    grid = F.affine_grid(maps, list(flat.shape), align_corners=False)
    return F.grid_sample(flat, grid, padding_mode=padding, align_corners=False).view(images.shape)
