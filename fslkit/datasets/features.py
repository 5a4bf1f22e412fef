"""Frozen features of validation and test classes: CIFAR-FS through a pretrained backbone, or a stand-in."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.datasets import cifar_fs, glyphs, sources
from fslkit.datasets.images import Classes

BACKBONE = "resnet18.a1_in1k"
Progress = Callable[[Iterable, str], Iterable]


class Features(NamedTuple):
    """Features (class, example, feature) of 16 validation and 20 test classes, and the test classes' images."""

    validation: Classes
    test: Classes
    test_images: Classes


def load_features(
    dataset: str = "auto",
    n_images: int = 100,
    size: int = 128,
    device: torch.device | str = "cpu",
    progress: Progress = lambda items, label: items,
) -> Features:
    """Load "cifar-fs" at `size` pixels, "glyphs" for the embedded stand-in, or "auto" for the first that can be had."""
    real, stand_in = partial(_cifar_fs, n_images, size, device, progress), partial(_glyphs, n_images)
    if dataset == "auto":
        return sources.real_or_stand_in(real, stand_in)
    return {"cifar-fs": real, "glyphs": stand_in}[dataset]()


def _cifar_fs(n_images: int, size: int, device: torch.device | str, progress: Progress) -> Features:
    backbone = cache(_pretrained)  # loaded only if some features are not cached

    @torch.no_grad()
    def extract(images: Tensor) -> Tensor:
        network, mean, deviation = backbone()
        network = network.to(device).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        features = []
        for batch in progress(images.flatten(0, 1).split(20), "features"):
            batch = ((batch / 255 - mean) / deviation).to(device, memory_format=torch.channels_last)
            features.append(network(F.interpolate(batch, size, mode="bicubic")).cpu())
        return torch.cat(features).unflatten(0, images.shape[:2])

    def features_of(images: Classes) -> Classes:
        name = f"features-{BACKBONE}-{size}-{sources.fingerprint(images.examples)}"
        features = sources.cached(name, partial(extract, images.examples))
        return replace(images, examples=features, source=f"CIFAR-FS through {BACKBONE} at {size} pixels")

    validation, test = (cifar_fs.load_cifar_fs(split, n_images) for split in ("val", "novel"))
    return Features(features_of(validation), features_of(test), test)


def _pretrained() -> tuple[nn.Module, Tensor, Tensor]:
    """The backbone in evaluation mode, and the mean and deviation (3, 1, 1) that it expects of its input."""
    import timm
    from huggingface_hub import hf_hub_download

    try:
        file = hf_hub_download(f"timm/{BACKBONE}", "model.safetensors", local_files_only=sources.offline())
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise sources.DataUnavailable(
            f"timm/{BACKBONE} is not in the Hugging Face cache and could not be downloaded ({type(error).__name__}). "
            "Run once while online, without FSLKIT_OFFLINE."
        ) from error
    network = timm.create_model(BACKBONE, pretrained=True, num_classes=0, pretrained_cfg_overlay={"file": file})
    config = timm.data.resolve_model_data_config(network)
    mean, deviation = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    return network.eval(), mean, deviation


def _glyphs(n_images: int) -> Features:
    """Noisy glyphs through a small network that was trained briefly on 64 other glyphs."""
    generator = torch.Generator().manual_seed(0)
    images = glyphs.load_glyphs(n_images, n_glyphs=100)
    noisy = images.examples + 0.5 * torch.randn(images.examples.shape, generator=generator)
    images = replace(images, examples=noisy.clamp(0, 1), source="stand-in: font glyphs through a small network")
    base, validation, test = (
        images.select(rows) for rows in torch.randperm(100, generator=generator).split([64, 16, 20])
    )

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = [(nn.Conv2d(n_in, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for n_in in (1, 32, 32)]
        body = nn.Sequential(*(layer for block in layers for layer in block), nn.Flatten())
        classifier = nn.Sequential(body, nn.Linear(512, len(base)))
    optimiser = torch.optim.Adam(classifier.parameters(), 3e-3)
    for _ in range(100):
        rows = torch.randint(n_images, (len(base),), generator=generator)
        labels = torch.arange(len(base))
        optimiser.zero_grad()
        F.cross_entropy(classifier(base.examples[labels, rows]), labels).backward()
        optimiser.step()

    def features_of(classes: Classes) -> Classes:
        return replace(classes, examples=torch.stack([body.eval()(row).detach() for row in classes.examples]))

    return Features(features_of(validation), features_of(test), test)
