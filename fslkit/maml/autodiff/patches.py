"""Convolutions as patches times a matrix, for use while a chunk of episodes is traced on a CPU.

Each episode adapts its own filters. Under `vmap` torch makes that a grouped convolution, which has slow second
derivatives. Here it is a batched product. Channels stay last, so that no pass over the maps has to transpose them.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fslkit.maml.autodiff.convolutions import in_precision, is_plain_convolution


class PatchConvolutions(TorchFunctionMode):
    """Inside this context, plain convolutions and `linear(inputs, weight)` take this module's path."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is F.linear and len(args) == 2 and not options and args[1].ndim == 2:
            return _linear(*in_precision(*args))
        if not is_plain_convolution(func, args, options):
            return func(*args, **options)
        images, filters = (part.movedim(1, 3) for part in in_precision(*args))
        windows = _Windows(images.shape[1], images.shape[2], filters.shape[1], **options)
        patches = _Patches.apply(images, windows)
        return _linear(patches.flatten(3), filters.flatten(1)).movedim(3, 1)


def _linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Inputs (..., n_in) and a weight (n_out, n_in) give (..., n_out)."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    return _Product.apply(rows, weight, False, True).reshape(*inputs.shape[:-1], -1)


class _Windows(NamedTuple):
    """The images' size, and where their square patches lie."""

    height: int
    width: int
    size: int
    stride: int
    padding: int


def _unfold(images: Tensor, windows: _Windows) -> Tensor:
    """Copy images (image, h, w, channel) into patches (image, h', w', k, k, channel)."""
    _, _, size, stride, padding = windows
    padded = F.pad(images, (0, 0, *[padding] * 4))
    return padded.unfold(1, size, stride).unfold(2, size, stride).movedim(3, 5).contiguous()


@torch.library.custom_op("fslkit::fold", mutates_args=())  # the compiler leaves it alone: its own is far slower
def _fold(patches: Tensor, windows: list[int]) -> Tensor:
    """Add each entry of the patches to the pixel that it came from, which gives (image, h, w, channel)."""
    height, width, *_ = windows
    rows, first_rows = _rows_by_pixel(len(patches), _Windows(*windows))
    sums = F.embedding_bag(rows, patches.flatten(0, 4), first_rows, mode="sum")
    return sums.unflatten(0, (len(patches), height, width))


@_fold.register_fake
def _shape_of_fold(patches: Tensor, windows: list[int]) -> Tensor:
    return patches.new_empty(len(patches), *windows[:2], patches.shape[-1])


@lru_cache(maxsize=64)
def _rows_by_pixel(n_images: int, windows: _Windows) -> tuple[Tensor, Tensor]:
    """The rows of flattened patches in the order of their pixels, and where in that list each pixel's rows begin."""
    pixels = torch.arange(1, 1 + n_images * windows.height * windows.width)  # 0 stands for the padding
    pixel_of_row = _unfold(pixels.view(n_images, windows.height, windows.width, 1), windows).flatten()
    ordered, rows = pixel_of_row.sort(stable=True)
    is_pixel = ordered > 0
    return rows[is_pixel], torch.searchsorted(ordered[is_pixel], pixels)


class _Linear(torch.autograd.Function):
    """A linear function of each image alone. The two below are each other's derivatives."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, ctx.windows = inputs

    @classmethod
    def vmap(cls, info: Any, axes: tuple, episodes: Tensor, windows: _Windows) -> tuple[Tensor, int]:  # type: ignore[override]
        """The images of all the episodes are one batch."""
        images = episodes.movedim(axes[0], 0).flatten(0, 1)
        return cls.apply(images, windows).unflatten(0, (info.batch_size, -1)), 0


class _Patches(_Linear):
    forward = staticmethod(_unfold)

    @staticmethod
    def backward(ctx: Any, patches: Tensor) -> tuple:
        return _Fold.apply(patches, ctx.windows), None


class _Fold(_Linear):
    @staticmethod
    def forward(patches: Tensor, windows: _Windows) -> Tensor:
        return _fold(patches, list(windows))

    @staticmethod
    def backward(ctx: Any, images: Tensor) -> tuple:
        return _Patches.apply(images, ctx.windows), None


class _Product(torch.autograd.Function):
    """a @ b, with either transposed. Each gradient comes in its factor's layout, which torch's does not under vmap."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
        return (a.T if transpose_a else a) @ (b.T if transpose_b else b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        a, b, ctx.transpose_a, ctx.transpose_b = inputs
        ctx.save_for_backward(a, b)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple:
        a, b = ctx.saved_tensors
        for_a = (b, delta, ctx.transpose_b, True) if ctx.transpose_a else (delta, b, False, not ctx.transpose_b)
        for_b = (delta, a, True, ctx.transpose_a) if ctx.transpose_b else (a, delta, not ctx.transpose_a, False)
        return _Product.apply(*for_a), _Product.apply(*for_b), None, None
