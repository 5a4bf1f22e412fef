"""Encoders turn images into features: a timm backbone does it for photographs, and a MAML model for drawings."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fslkit import _files, maml
from fslkit.apply.predict.discriminant import Settings
from fslkit.datasets import backbones, pixels, sources, user_images
from fslkit.datasets.pixels import Source
from fslkit.runs import storage

SHIPPED_MODEL = _files.WEIGHTS / "maml" / "alphabets.pt"
# For photographs, if no backbone is named: the first. Without a network, the first that is on disk.
BACKBONES = (
    "facebook/dinov2-small",
    "vit_small_patch16_224.augreg_in21k",
    "resnet50.a1_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "resnet18.a1_in1k",
)

# All were chosen on validation classes. Each temperature gave the lowest loss with one example a class.
_DRAWINGS = Settings(power=1.0, ridge=1000.0, temperature=44.0)
_PHOTOGRAPHS = Settings(power=0.7, ridge=0.1, temperature=14.0)
_OWN_PHOTOGRAPHS = _DRAWINGS._replace(temperature=9.0)  # for a MAML model that was trained in colour
_TEMPERATURES = {
    "mobilenetv3_large_100.ra_in1k": 13.0,
    "resnet18.a1_in1k": 11.0,
    "resnet50.a1_in1k": 12.0,
    "vit_small_patch14_dinov2.lvd142m": 17.0,
    "vit_small_patch16_224.augreg_in21k": 16.0,
}

_THUMBNAIL = 96  # pixels
_MAX_CONTEXT = 400  # examples
_MAX_ASPECT = 20  # a longer strip is cropped first, since timm would scale all of it up before it crops


class Seen(NamedTuple):
    """An image (channel, height, width) as a network takes it."""

    pixels: Tensor
    misread: bool = False  # it was read as a drawing, and looks like a photograph


class Photographs:
    """A frozen timm model, with its own resizing and cropping."""

    def __init__(self, model: backbones.TimmModel, device: torch.device):
        import timm

        self.model, self.device = model, device
        self.transform = timm.data.create_transform(**model.preprocessing, normalize=False)
        self.settings = _PHOTOGRAPHS._replace(temperature=_TEMPERATURES.get(model.name, _PHOTOGRAPHS.temperature))

    def read(self, source: Source) -> Seen:
        from torchvision.transforms.functional import center_crop

        image = pixels.on_white(pixels.load(source))
        longest = _MAX_ASPECT * min(image.size)
        if max(image.size) > longest:
            image = center_crop(image, [min(image.height, longest), min(image.width, longest)])
        return Seen(self.transform(image))

    def thumbnail(self, image: Source) -> Tensor:
        return user_images.read_photo(image, _THUMBNAIL).contiguous()

    def features(self, images: Tensor) -> Tensor:
        """(image, feature), from a stack of what `read` gives."""
        return backbones.extract(self.model.backbone(self.model.name), images, self.device)

    def stored(self) -> dict[str, Any]:
        return {"backbone": self.model.name, "preprocessing": self.model.preprocessing}


class Drawings:
    """A ProtoMAML model without its head. Its batch norm takes statistics from `context`: some of the examples.

    A model that was trained in colour reads photographs instead. It is small, and always runs on the CPU.
    """

    def __init__(self, weights: storage.Weights, context: Tensor | None = None):
        self.weights = weights
        self.model, self.recipe = maml.restore(*weights)
        self.context = context
        self.photo_size = self.recipe.size
        self.settings = _OWN_PHOTOGRAPHS if self.photo_size else _DRAWINGS

    def read(self, image: Source) -> Seen:
        if self.photo_size:
            return Seen(user_images.read_photo(image, self.photo_size).contiguous())
        ink = user_images.read_ink(image)
        return Seen(ink.drawing, ink.is_photograph)

    def thumbnail(self, image: Source) -> Tensor:
        return self.read(image).pixels

    def adapt(self, examples: Tensor) -> None:
        """Take an even sample of these (example, channel, height, width) as the context."""
        places = torch.linspace(0, len(examples) - 1, min(len(examples), _MAX_CONTEXT))
        self.context = examples[places.round().long()]

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        """(image, feature), from a stack of what `read` gives. One image's features do not depend on the others."""
        assert self.context is not None
        context, images = self.model.shared_features(*(maml.in_form(x, self.recipe) for x in (self.context, images)))
        return self.model.network(torch.cat([context, images]), len(context))[len(context) :]

    def stored(self) -> dict[str, Any]:
        assert self.context is not None
        preprocessing = {
            "reader": "square" if self.photo_size else "ink",
            "input_size": tuple(self.context.shape[1:]),
        }
        network = {"state": self.weights.state, "about": {"recipe": self.weights.about["recipe"]}}
        return {"backbone": None, "preprocessing": preprocessing, "maml": network, "context": self.context}


Encoder = Photographs | Drawings


def choose(
    backbone: str | None, weights: Path | str | None, examples: Sequence[Source], device: torch.device
) -> Encoder:
    """The encoder that `backbone` or `weights` names, or else the one that suits the examples."""
    if backbone and weights:
        raise ValueError("Give either a backbone, for photographs, or MAML weights, for drawings.")
    if backbone:
        return Photographs(backbones.find(backbone), device)
    if not weights and user_images.look_like_photographs(examples):
        return Photographs(_default_backbone(), device)
    path = Path(weights or SHIPPED_MODEL).expanduser()
    content = storage.load(path)
    if "classes" in content:
        raise ValueError(f"{path} is a saved classifier. Give it as --model, and not as --weights.")
    if not all(content.get("about", {}).get("recipe", {}).get(name) for name in ("prototypes", "inductive")):
        raise ValueError(f"{path} is not an inductive ProtoMAML model. Train one with `-p preset best`.")
    return Drawings(storage.Weights(content["state"], content["about"]))


def _default_backbone() -> backbones.TimmModel:
    for name in BACKBONES:
        model = backbones.find(name)
        with suppress(sources.NoNetwork):
            model.network.eval()  # this loads it
            print(f"The examples look like photographs, so the backbone is {name}. --backbone chooses another.")
            return model
    raise sources.NoNetwork(
        f"The examples look like photographs, which need a backbone such as {BACKBONES[0]}. None is on disk, and "
        "there is no network, or FSLKIT_OFFLINE is set. Run this once while online. "
        f"If they are drawings, add --weights {SHIPPED_MODEL}"
    )


def restore(stored: dict[str, Any], device: torch.device) -> Encoder:
    """The encoder of a saved classifier."""
    if stored["backbone"] is None:
        return Drawings(storage.Weights(**stored["maml"]), stored["context"])
    return Photographs(backbones.TimmModel(stored["backbone"], stored["preprocessing"]), device)
