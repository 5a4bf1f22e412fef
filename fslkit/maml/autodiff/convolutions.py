"""Convolutions whose second derivatives are quick on a CPU, for use while an episode is traced.

A convolution ties three tensors together: images, filters and output maps. Each gradient is a bilinear function of
the other two, so the three functions here are each other's derivatives, to any order. torch's own second derivative
instead runs dilated convolutions over swapped axes, which take about three times as long.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode


def is_plain_convolution(func: Callable, args: Sequence, options: dict[str, Any]) -> bool:
    """Whether this call is `conv2d(images, filters, stride=s, padding=p)`, with square filters and whole s and p."""
    if func is not F.conv2d or len(args) != 2 or options.keys() != {"stride", "padding"}:
        return False
    is_square = args[1].shape[-2] == args[1].shape[-1]
    return args[0].ndim == 4 and is_square and all(isinstance(value, int) for value in options.values())


def in_precision(*factors: Tensor) -> list[Tensor]:
    """The factors of a product, in the type that autocast would give them."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else factors[0].dtype
    return [factor.to(dtype) for factor in factors]


class QuickConvolutions(TorchFunctionMode):
    """Inside this context, plain convolutions take this module's path."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if not is_plain_convolution(func, args, options):
            return func(*args, **options)
        images, filters = in_precision(*args)
        stride, padding = options["stride"], options["padding"]
        size = filters.shape[-1]
        if padding == 0 and max(images.shape[-2:]) < size + stride:  # one output position: a plain product
            patches = images[..., :size, :size].movedim(1, 3).flatten(1)
            maps = patches @ filters.movedim(1, 3).flatten(1).T
            return maps[..., None, None]
        return _Maps.apply(images, filters, _Geometry(images.detach(), filters.shape, stride, padding))


class _Geometry(NamedTuple):
    """What the three functions need to know besides their two tensors."""

    images: Tensor  # only for their shape and memory layout
    filter_shape: torch.Size
    stride: int
    padding: int


class _Bilinear(torch.autograd.Function):
    """A function of two tensors and a `_Geometry`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        *tensors, ctx.geometry = inputs
        ctx.save_for_backward(*tensors)


class _Maps(_Bilinear):
    """The convolution itself: images (image, n_in, h, w) and filters (n_out, n_in, k, k) give maps."""

    @staticmethod
    def forward(images: Tensor, filters: Tensor, geometry: _Geometry) -> Tensor:
        return F.conv2d(images, filters, None, geometry.stride, geometry.padding)

    @staticmethod
    def backward(ctx: Any, maps: Tensor) -> tuple:
        images, filters = ctx.saved_tensors
        return _Images.apply(maps, filters, ctx.geometry), _Filters.apply(maps, images, ctx.geometry), None


class _Images(_Bilinear):
    """The gradient in the images, from the gradient in the maps."""

    @staticmethod
    def forward(maps: Tensor, filters: Tensor, geometry: _Geometry) -> Tensor:
        images, _, _ = torch.ops.aten.convolution_backward(
            maps,
            geometry.images,
            filters,
            bias_sizes=None,
            stride=[geometry.stride] * 2,
            padding=[geometry.padding] * 2,
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            output_mask=[True, False, False],  # the images' gradient, and not the filters' or a bias's
        )
        return images

    @staticmethod
    def backward(ctx: Any, images: Tensor) -> tuple:
        maps, filters = ctx.saved_tensors
        return _Maps.apply(images, filters, ctx.geometry), _Filters.apply(maps, images, ctx.geometry), None


class _Filters(_Bilinear):
    """The gradient in the filters, from the gradient in the maps."""

    @staticmethod
    def forward(maps: Tensor, images: Tensor, geometry: _Geometry) -> Tensor:
        _, shape, stride, padding = geometry
        if maps.dtype != torch.bfloat16:
            return conv2d_weight(images, shape, maps, stride, padding)

        # In bfloat16, one product over the patches (image, h', w', k, k, n_in) is quicker.
        padded = F.pad(images.movedim(1, 3), (0, 0, *[padding] * 4))
        patches = padded.unfold(1, shape[2], stride).unfold(2, shape[3], stride).movedim(3, 5)
        product = maps.movedim(1, 3).flatten(0, 2).T @ patches.flatten(3).flatten(0, 2)
        return product.unflatten(1, patches.shape[3:]).movedim(3, 1)

    @staticmethod
    def backward(ctx: Any, filters: Tensor) -> tuple:
        maps, images = ctx.saved_tensors
        return _Maps.apply(images, filters, ctx.geometry), _Images.apply(maps, filters, ctx.geometry), None
