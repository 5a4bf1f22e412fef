"""Backbones: pretrained networks that turn images into features. The features are computed once, and cached."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit import _files
from fslkit.datasets import downloads, sources, user_images

DEFAULT = "resnet18.a1_in1k"
Progress = Callable[[Iterable, str], Iterable]

_WEIGHTS_FILE = "model.safetensors"
_BATCH_SIZE = 20
_READER = "reader 2"  # part of the cache's key for files: change it whenever a file comes to give other pixels

# timm has the same weights as these repositories, and runs them at 518 pixels. Their own preprocessing is at 224.
_DINOV2 = {
    f"facebook/dinov2{theirs}-{size}": f"vit_{size}_patch14{timms}_dinov2.lvd142m"
    for size in ("small", "base", "large", "giant")
    for theirs, timms in [("", ""), ("-with-registers", "_reg4")]
}
_DINOV2_PREPROCESSING = {"input_size": (3, 224, 224), "crop_pct": 224 / 256}


class Backbone(NamedTuple):
    """A network from images (image, 3, height, size) between 0 and 1 to features (image, feature)."""

    name: str  # what a report calls it
    key: str  # differs between any two networks
    size: int  # the width of its input, in pixels
    load: Callable[[], nn.Module]  # not called if the features are in the cache
    height: int | None = None  # None for a square


@dataclasses.dataclass
class TimmModel:
    """A pretrained model of the timm library: its full name, and timm's description of its input."""

    name: str
    preprocessing: dict[str, Any]

    @cached_property
    def network(self) -> nn.Module:
        """The model without its classifier. The first use downloads its weights, if they are not on disk."""
        return _pretrained(self.name, dataclasses.replace(_config(self.name), **self.preprocessing))

    def backbone(self, title: str) -> Backbone:
        """`title` is what a report calls it."""
        _, height, width = self.preprocessing["input_size"]
        key = f"{self.name} {sorted(self.preprocessing.items())}"
        return Backbone(f"{title} at {width} pixels", key, width, lambda: self.network, height)


def from_timm(name: str = DEFAULT, size: int | None = None) -> Backbone:
    """A pretrained timm model, at its own input size unless `size` is given."""
    return find(name, size).backbone(name.removeprefix("timm/"))


def find(name: str, size: int | None = None) -> TimmModel:
    """The model with this name in timm or on the Hugging Face hub. It downloads nothing."""
    import timm

    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    name = f"facebook/{name}" if f"facebook/{name}" in _DINOV2 else name
    changes = _DINOV2_PREPROCESSING if name in _DINOV2 else {}
    name = _DINOV2.get(name, name)
    config = _config(name)
    preprocessing = timm.data.resolve_data_config(pretrained_cfg=config.to_dict()) | changes
    if size is not None and not config.fixed_input_size:
        preprocessing["input_size"] = (3, size, size)
    architecture = name.split(".")[0]
    return TimmModel(f"{architecture}.{config.tag}" if config.tag else architecture, preprocessing)


def _config(name: str) -> Any:
    """timm's description of a pretrained model. An unknown name raises a ValueError that suggests a known one."""
    import timm

    known = timm.list_pretrained()
    if name not in known and not (timm.is_model(name) and "." not in name):
        # Other libraries' names differ mostly in their owner and their hyphens.
        typed = name.rpartition("/")[2].lower().replace("-", "_")
        close = difflib.get_close_matches(typed, {*known, *(each.split(".")[0] for each in known)}, n=1)
        advice = f"Did you mean {close[0]}? Or try" if close else "Try"
        raise ValueError(f"timm has no pretrained model {name!r}. {advice} {DEFAULT}, or see timm.list_pretrained().")
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise ValueError(f"timm's {name} has no weights on the Hugging Face hub. Try {DEFAULT}.")
    return config


def from_module(name: str, network: nn.Module, size: int = 32) -> Backbone:
    """A network of your own."""
    return Backbone(name, sources.fingerprint(str(size), *network.state_dict().values()), size, lambda: network)


def extract(
    backbone: Backbone,
    images: Tensor | Sequence[Path],
    device: torch.device | str = "cpu",
    progress: Progress = lambda items, label: items,
) -> Tensor:
    """Features (image, feature) of files, or of uint8 images (image, 3, height, width). Cached by their content.

    A file is cropped to its middle square. A tensor is scaled whole.
    """
    shape = backbone.height or backbone.size, backbone.size

    @torch.no_grad()
    def compute() -> Tensor:
        network, found = backbone.load().eval().to(device), []
        for start in progress(range(0, len(images), _BATCH_SIZE), "features"):
            batch = images[start : start + _BATCH_SIZE]
            if not isinstance(batch, Tensor):
                batch = torch.stack([user_images.read_photo(path, backbone.size) for path in batch])
            batch = batch.to(device) / 255
            if batch.shape[2:] != shape:
                batch = F.interpolate(batch, shape, mode="bicubic")
            found.append(network(batch.contiguous(memory_format=torch.channels_last)).cpu())
        return torch.cat(found)

    if isinstance(images, Tensor):
        key = sources.fingerprint(backbone.key, images)
    else:
        contents = (sources.fingerprint(path.read_bytes()) for path in images)
        key = sources.fingerprint(backbone.key, _READER, "square", *contents)
    kind = torch.device(device).type  # so that choosing the CPU does not bring back what a GPU computed
    return sources.cached(f"features-{key}" if kind == "cpu" else f"features-{key}-{kind}", compute)


def _pretrained(name: str, config: Any) -> nn.Module:
    import timm
    from torchvision.transforms import Normalize

    # `custom_load` is for the checkpoints of a model's authors. The hub's copy is in timm's own layout.
    overlay = {"file": _weights_file(config.hf_hub_id), "custom_load": False, "input_size": config.input_size}
    network = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay)
    for module in list(network.modules()):  # some versions of timm give InceptionNeXt a head of no outputs, not none
        for child_name, child in module.named_children():
            if isinstance(child, nn.Linear) and child.out_features == 0:
                setattr(module, child_name, nn.Identity())
    return nn.Sequential(Normalize(config.mean, config.std), network.to(memory_format=torch.channels_last))


def _weights_file(repository: str) -> str:
    """The path of a model's weights, downloaded if need be: into FSLKIT_CACHE if that is set, or the hub's cache."""
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_CACHE

    chosen = _files._chosen_cache()
    folder = chosen / "huggingface" if chosen else Path(HF_HUB_CACHE)
    for cache_dir in (folder, HF_HUB_CACHE):
        with suppress(OSError):
            return hub.hf_hub_download(repository, _WEIGHTS_FILE, cache_dir=cache_dir, local_files_only=True)

    missing = f"The backbone {repository} is not on disk, and cannot be downloaded"
    if sources.offline():
        raise sources.NoNetwork(f"{missing}. Run once while online, without FSLKIT_OFFLINE.")
    url = hub.hf_hub_url(repository, _WEIGHTS_FILE)

    def download() -> str:
        return hub.hf_hub_download(repository, _WEIGHTS_FILE, cache_dir=folder, tqdm_class=downloads.ProgressBar)

    try:
        downloads.announce(f"the backbone {repository}", url, _size_on_hub(url))
        return downloads.with_retries(download)
    except sources.DataUnavailable as error:
        raise type(error)(f"{missing}: {error}. Try again.") from error
    except OSError as error:
        raise sources.DataUnavailable(
            f"{missing} into {folder}: {error.strerror}. FSLKIT_CACHE chooses another folder."
        ) from error


def _size_on_hub(url: str) -> int | None:
    """In bytes, or None if the hub does not say. With no network it raises, to spare the download's retries."""
    import huggingface_hub as hub

    try:
        return hub.get_hf_file_metadata(url).size
    except Exception as error:
        if isinstance(failure := downloads.explained(error), sources.NoNetwork):
            raise failure from error
        return None
