"""The two ways from an image to its features: a timm backbone for photographs, and a MAML model for drawings."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fslkit import _files, maml
from fslkit.apply.predict.discriminant import Settings
from fslkit.datasets import backbones, user_images
from fslkit.datasets._pixels import Source
from fslkit.runs import machine, storage

# All chosen on validation classes. A temperature is the one of least loss with one example a class.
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
_MAX_CONTEXT = 400


class Seen(NamedTuple):
    """An image (channel, height, width) as a network takes it."""

    pixels: Tensor
    needs_backbone: bool = False  # it was read as a drawing, and looks like a photograph


class Photographs:
    """A frozen timm model, behind its own preprocessing."""

    def __init__(self, model: backbones._Timm):
        self.model = model
        self.settings = _PHOTOGRAPHS._replace(temperature=_TEMPERATURES.get(model.name, _PHOTOGRAPHS.temperature))

    def read(self, image: Source) -> Seen:
        return Seen(self.model.read(image))

    def thumbnail(self, image: Source) -> Tensor:
        return user_images.read_photo(image, _THUMBNAIL).contiguous()

    def features(self, pixels: Tensor) -> Tensor:
        """(image, feature), from a stack of what `read` gives."""
        return backbones.extract(self.model.backbone(self.model.name), pixels, machine.choose_device())

    def stored(self) -> dict[str, Any]:
        return {"backbone": self.model.name, "preprocessing": self.model.preprocessing}


class Drawings:
    """The body of a ProtoMAML model, whose batch norm takes its statistics from `context`: some of the examples.

    A model that was trained in colour reads photographs instead.
    """

    def __init__(self, weights: storage.Weights, context: Tensor | None = None):
        self.weights = weights
        self.model, self.recipe = maml.restore(*weights)
        self.context = context
        self.photo_size = self.recipe.size if isinstance(self.recipe, maml.PhotoRecipe) else None
        self.settings = _OWN_PHOTOGRAPHS if self.photo_size else _DRAWINGS

    def read(self, image: Source) -> Seen:
        if self.photo_size:
            return Seen(user_images.read_photo(image, self.photo_size).contiguous())
        ink = user_images._read_ink(image)
        return Seen(ink.drawing, ink.is_photograph)

    def thumbnail(self, image: Source) -> Tensor:
        return self.read(image).pixels

    def adapt(self, examples: Tensor) -> None:
        """Take the context from these (example, channel, height, width), evenly."""
        places = torch.linspace(0, len(examples) - 1, min(len(examples), _MAX_CONTEXT))
        self.context = examples[places.round().long()]

    @torch.no_grad()
    def features(self, pixels: Tensor) -> Tensor:
        """(image, feature), from a stack of what `read` gives. No image has a say in another's."""
        assert self.context is not None
        context, images = self.model._shared_features(*(maml.in_form(x, self.recipe) for x in (self.context, pixels)))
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


def choose(backbone: str | None, weights: Path | str | None) -> Encoder:
    """The encoder that these options name. It downloads nothing yet."""
    if backbone and weights:
        raise ValueError("Give either a backbone, for photographs, or MAML weights, for drawings.")
    if backbone:
        return Photographs(backbones._find(backbone))
    path = Path(weights).expanduser() if weights else _files.WEIGHTS / "maml" / "alphabets.pt"
    content = storage.load(path)
    if "classes" in content:
        raise ValueError(f"{path} is a saved classifier. Give it as --model, and not as --weights.")
    if not all(content.get("about", {}).get("recipe", {}).get(name) for name in ("prototypes", "inductive")):
        raise ValueError(f"{path} is no inductive MAML model with a prototype head. Train one with `-p preset best`.")
    return Drawings(storage.Weights(content["state"], content["about"]))


def restore(stored: dict[str, Any]) -> Encoder:
    """From a dictionary that holds what `stored` returned."""
    if stored["backbone"] is None:
        return Drawings(storage.Weights(**stored["maml"]), stored["context"])
    return Photographs(backbones._Timm(stored["backbone"], stored["preprocessing"]))
