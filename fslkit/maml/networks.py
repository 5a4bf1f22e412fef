"""The networks of the notebooks: convolutional backbones, by default for grey 28×28 drawings, and one for curves."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-5  # what batch norm adds to a variance
_ORIGINAL_EPSILON = 1e-3  # TensorFlow's


class Block(nn.Module):
    """3×3 convolution, batch norm, ReLU, then optionally 2×2 max-pooling.

    The convolution has no bias, since batch norm would subtract it again.
    """

    def __init__(
        self, n_in: int, n_out: int, stride: int = 2, padding: int = 1, pool: bool = False, epsilon: float = EPSILON
    ):
        super().__init__()
        filters = nn.Conv2d(n_in, n_out, 3).weight.data  # for torch's usual initialisation
        self.weight = nn.Parameter(filters.to(memory_format=torch.channels_last))
        self.scale = nn.Parameter(torch.ones(n_out))  # batch norm's γ
        self.shift = nn.Parameter(torch.zeros(n_out))  # and its β
        self.stride = stride
        self.padding = padding
        self.pool = pool
        self.epsilon = epsilon

    def forward(self, images: Tensor, n_support: int | None = None) -> Tensor:
        """(image, n_in, h, w) to (image, n_out, h', w'). Statistics come from the first `n_support` images, or all."""
        n_in = self.weight.shape[1]
        if images.ndim != 4 or images.shape[1] != n_in:
            raise ValueError(
                f"This Block takes images (image, {n_in}, height, width), and got {tuple(images.shape)}. Build the "
                "network for their number of channels, such as study_body(n_channels=3) for colour."
            )
        if n_in == 1:
            maps = self._folded(images, n_support)
        else:
            maps = F.conv2d(images, self.weight, stride=self.stride, padding=self.padding)
            maps = maps.to(self.scale.dtype)  # in full precision, even after a bfloat16 product
            maps = _batch_norm(maps, self.scale, self.shift, n_support, self.epsilon)
        if self.pool:
            maps = F.max_pool2d(maps, 2)  # it commutes with the ReLU, and pooling first is cheaper
        return F.relu(maps)

    def _folded(self, images: Tensor, n_support: int | None) -> Tensor:
        """Convolution and batch norm as one product, for one input channel.

        A filter w over centred 3×3 patches of covariance C has mean 0 and variance wᵀCw. So the filter can be
        rescaled beforehand, and the network's largest activation never has to be normalised.
        """
        padded = F.pad(images[:, 0], [self.padding] * 4)
        patches = padded.unfold(1, 3, self.stride).unfold(2, 3, self.stride).flatten(3)  # (image, h', w', 9)
        patches = patches - patches[:n_support].mean((0, 1, 2))
        support_patches = patches[:n_support].flatten(0, 2)

        filters = self.weight.flatten(1)  # (n_out, 9)
        with torch.autocast(images.device.type, enabled=False):  # rounding could make a variance negative
            covariance = support_patches.T @ support_patches / len(support_patches)
            variance = (filters @ covariance * filters).sum(1)
        gain = self.scale * torch.rsqrt(variance + self.epsilon)

        # A 1 after each patch lets the same product add the shift.
        affine = torch.cat([filters * gain[:, None], self.shift[:, None]], 1)
        maps = F.linear(F.pad(patches, (0, 1), value=1.0), affine)
        return maps.permute(0, 3, 1, 2)


class Network(nn.Sequential):
    """Layers in sequence, which tells its blocks how many of the images are the support set."""

    def forward(self, input: Tensor, n_support: int | None = None) -> Tensor:
        for layer in self:
            input = layer(input, n_support) if isinstance(layer, Block) else layer(input)
        return input


def study_body(n_channels: int = 1, size: int = 28) -> tuple[Network, int]:
    """Four strided blocks, 28→14→7→4→1, for images (n_channels, size, size). Also returns the number of features."""
    blocks = [Block(n_channels, 64), Block(64, 64), Block(64, 64), Block(64, 64, padding=0)]
    return Network(*blocks, nn.Flatten()), 64 * _last_size(blocks, size) ** 2


def paper_body(n_channels: int = 1, size: int = 28) -> tuple[Network, int]:
    """Four strided blocks, 28→14→7→4→2, and the mean of that last map."""
    blocks = [Block(n_channels, 64), Block(64, 64), Block(64, 64), Block(64, 64)]
    return Network(*blocks, nn.AvgPool2d(_last_size(blocks, size)), nn.Flatten()), 64


def original_body(n_channels: int = 1, size: int = 28) -> tuple[Network, int]:
    """`paper_body` as the MAML authors' code has it: the filters start as Xavier's, and batch norm learns no scale."""
    blocks = [Block(n_in, 64, epsilon=_ORIGINAL_EPSILON) for n_in in (n_channels, 64, 64, 64)]
    for block in blocks:
        nn.init.xavier_uniform_(block.weight)
        block.scale.requires_grad_(False)
    return Network(*blocks, nn.AvgPool2d(_last_size(blocks, size)), nn.Flatten()), 64


def pooled_body(n_channels: int = 1, size: int = 28) -> tuple[Network, int]:
    """A strided block, two that pool and a plain one, 28→14→7→3→3, and the whole of that last map."""
    pooled = [Block(32, 64, stride=1, pool=True), Block(64, 64, stride=1, pool=True)]
    blocks = [Block(n_channels, 32), *pooled, Block(64, 64, stride=1)]
    return Network(*blocks, nn.Flatten()), 64 * _last_size(blocks, size) ** 2


class FourBlocks(nn.Module):
    """The network on which few-shot methods are usually compared: four blocks of 64 filters, each halving the size.

    It pools before batch norm, which then has a quarter of the work.
    """

    def __init__(self, n_channels: int, size: int):
        super().__init__()
        self.n_features = 64 * (size // 16) ** 2
        self.weights = nn.ParameterDict()
        for block, n_in in enumerate((n_channels, 64, 64, 64)):
            filters = nn.Conv2d(n_in, 64, 3).weight.data  # for torch's usual initialisation
            self.weights[f"filters{block}"] = filters.to(memory_format=torch.channels_last)
            self.weights[f"scale{block}"] = torch.ones(64)
            self.weights[f"shift{block}"] = torch.zeros(64)
            self.register_buffer(f"mean{block}", torch.zeros(64))
            self.register_buffer(f"variance{block}", torch.ones(64))

    def forward(self, images: Tensor, weights: Any = None, n_support: int | None = None) -> Tensor:
        """Features (image, n_features) of images (image, n_channels, size, size), by its own weights or by these.

        Batch norm takes its statistics from the first `n_support` images. Without that number it is the ordinary one,
        which uses the batch's in training, and afterwards their running averages.
        """
        weights = weights or self.weights
        maps = images.to(memory_format=torch.channels_last)
        for block in range(4):
            maps = F.max_pool2d(F.conv2d(maps, weights[f"filters{block}"], padding=1), 2)
            scale, shift = weights[f"scale{block}"], weights[f"shift{block}"]
            if n_support is None:
                mean, variance = self.get_buffer(f"mean{block}"), self.get_buffer(f"variance{block}")
                maps = F.batch_norm(maps, mean, variance, scale, shift, self.training, eps=EPSILON)
            else:
                maps = _batch_norm(maps, scale, shift, n_support if n_support < len(maps) else None)
            maps = F.relu(maps)
        side = maps.shape[-1]  # dividing by it gives the features about one length, at any size of image
        return maps.flatten(1).to(images.dtype) / side


def _batch_norm(maps: Tensor, scale: Tensor, shift: Tensor, n_support: int | None, epsilon: float = EPSILON) -> Tensor:
    """γ · (maps - mean) / √(variance + ε) + β, by the statistics of the first `n_support` maps, or of all."""
    if n_support is None:
        return F.batch_norm(maps, None, None, scale, shift, training=True, eps=epsilon)
    support = maps[:n_support].to(scale.dtype)
    mean = support.mean((0, 2, 3), keepdim=True)
    variance = (support - mean).square().mean((0, 2, 3), keepdim=True)
    gain = scale[:, None, None] * torch.rsqrt(variance + epsilon)
    bias = shift[:, None, None] - gain * mean
    return torch.addcmul(bias.to(maps.dtype), maps, gain.to(maps.dtype))


def curve_network(n_hidden: int = 40) -> nn.Sequential:
    """The MAML paper's regressor: from x (point, 1) to y (point, 1), through two hidden layers of ReLU units."""
    return nn.Sequential(
        nn.Linear(1, n_hidden),
        nn.ReLU(),
        nn.Linear(n_hidden, n_hidden),
        nn.ReLU(),
        nn.Linear(n_hidden, 1),
    )


def _last_size(blocks: list[Block], size: int) -> int:
    """The height and width of the last block's maps, for square images of this size."""
    side = size
    for block in blocks:
        side = (side + 2 * block.padding - 3) // block.stride + 1
        side = side // 2 if block.pool else side
        if side < 1:
            raise ValueError(f"size={size} is too small: this network would shrink the images to nothing.")
    return side


BODIES = {"study": study_body, "paper": paper_body, "original": original_body, "pooled": pooled_body}
