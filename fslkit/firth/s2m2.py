"""S2M2-R (Mangla et al., 2020): a WideResNet trained on base classes, with rotations and then with manifold mixup."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


class _Block(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, n_in: int, n_out: int, stride: int):
        super().__init__()
        self.norm = nn.BatchNorm2d(n_in)
        self.residual = nn.Sequential(
            nn.Conv2d(n_in, n_out, 3, stride, 1, bias=False),
            nn.BatchNorm2d(n_out),
            nn.ReLU(inplace=True),
            nn.Conv2d(n_out, n_out, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(n_in, n_out, 1, stride, bias=False) if n_in != n_out else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.norm(x).relu_()
        return self.residual(active) + (x if self.shortcut is None else self.shortcut(active))


class S2M2(nn.Module):
    """WRN-depth-width, with a cosine head for the base classes and a linear one for the four rotations.

    Called on images (image, 3, height, width) from 0 to 1, it returns features (image, 64 · width), none negative.
    """

    def __init__(self, depth: int = 28, width: int = 10, n_classes: int = 64, scale: float = 2.0):
        super().__init__()
        if depth < 10 or depth % 6 != 4:
            raise ValueError(f"depth={depth} is not allowed: a WideResNet's is 6n + 4, such as 10, 16, 22 or 28.")

        def group(n_in: int, n_out: int, stride: int) -> nn.Sequential:
            return nn.Sequential(_Block(n_in, n_out, stride), *(_Block(n_out, n_out, 1) for _ in range(depth // 6 - 1)))

        self.stages = nn.ModuleList(
            [
                nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1, bias=False), group(16, 16 * width, 1)),
                group(16 * width, 32 * width, 2),
                group(32 * width, 64 * width, 2),
            ]
        )
        self.norm, self.scale = nn.BatchNorm2d(64 * width), scale
        self.classes = weight_norm(nn.Linear(64 * width, n_classes, bias=False))
        self.rotations = nn.Linear(64 * width, 4)

    def forward(
        self, images: Tensor, place: int | None = None, share: float = 1.0, partners: Tensor | None = None
    ) -> Tensor:
        """At `place`, 0 for the input or else a stage's output, keep `share` of each row and mix in another."""
        x = (4 * images - 2).contiguous(memory_format=torch.channels_last)
        for index, stage in enumerate([nn.Identity(), *self.stages]):
            x = stage(x)
            if index == place:
                x = share * x + (1 - share) * x[partners]
        return self.norm(x).relu_().mean((2, 3))

    def rotation_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Phase 1. Show each image in its four rotations, and predict both its class and its rotation."""
        features = self(torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)]))
        turns = torch.arange(4, device=labels.device).repeat_interleave(len(labels))
        return (self._class_loss(features, labels.repeat(4)) + F.cross_entropy(self.rotations(features), turns)) / 2

    def mixup_loss(self, images: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
        """Phase 2. Mix pairs of rows at one random place, and weigh their labels as they were mixed."""
        share = torch.rand(3, generator=generator).median().item()  # the middle of three uniform draws is Beta(2, 2)
        place = int(torch.randint(4, (), generator=generator))
        partners = torch.randperm(len(labels), generator=generator).to(labels.device)
        features = self(images, place, share, partners)
        return share * self._class_loss(features, labels) + (1 - share) * self._class_loss(features, labels[partners])

    def _class_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.scale * self.classes(F.normalize(features)), labels)
