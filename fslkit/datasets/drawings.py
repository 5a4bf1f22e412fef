"""Geometry of square drawings."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.datasets.images import Classes


def with_symmetries(classes: Classes, rotations: bool, mirrors: bool) -> Classes:
    """Add quarter turns and mirror images as new classes, each in an alphabet of its own.

    Apply this after splitting, or a test character's rotation lands in the training set.
    """
    views = {f"{90 * turns}°": classes.examples.rot90(turns, (-2, -1)) for turns in range(4 if rotations else 1)}
    if mirrors:
        views |= {f"{view} mirrored": examples.flip(-1) for view, examples in views.items()}
    names = tuple(f"{view} {name}" for view in views for name in classes.names)
    return replace(classes, examples=torch.cat(list(views.values())), names=names)


def as_centred_ink(classes: Classes) -> Classes:
    """From drawings with ink 0 and paper 1, to ink 1 and paper 0, each centred on its ink."""
    return replace(classes, examples=centre_on_ink(1 - classes.examples))


def warp(images: Tensor, generator: torch.Generator, strength: float = 1.0) -> Tensor:
    """Give each image (..., 1, height, width) its own small random stretch, shear, turn and shift."""
    noise = torch.randn(images.shape[:-3].numel(), 2, 3, generator=generator) * torch.tensor([0.08, 0.08, 0.04])
    return _resample(images, (torch.eye(2, 3) + strength * noise).to(images), "border")


def centre_on_ink(images: Tensor, spread: float = 0.55) -> Tensor:
    """Move and scale images (..., 1, size, size) to put the ink's centre in the middle, at a fixed RMS radius.

    Ink is 1 and paper 0. `spread` is that radius as a share of half the frame.
    """
    ink = images.reshape(-1, *images.shape[-2:])
    ink = ink / ink.sum((1, 2), keepdim=True).clamp_min(1e-6)
    axis = (2 * torch.arange(ink.shape[-1]).to(ink) + 1) / ink.shape[-1] - 1
    marginals = torch.stack([ink.sum(1), ink.sum(2)], 1)  # (image, x or y, position)
    centre = marginals @ axis
    radius = (marginals @ axis**2 - centre**2).sum(1).clamp_min(1e-4).sqrt()
    zoom = (radius / spread)[:, None, None] * torch.eye(2).to(ink)
    return _resample(images, torch.cat([zoom, centre[..., None]], 2), "zeros")


def _resample(images: Tensor, maps: Tensor, padding: str) -> Tensor:
    """Apply affine maps (image, 2, 3), which take output coordinates in [-1, 1] to input coordinates."""
    flat = images.reshape(-1, *images.shape[-3:])
    grid = F.affine_grid(maps, list(flat.shape), align_corners=False)
    return F.grid_sample(flat, grid, padding_mode=padding, align_corners=False).view(images.shape)
