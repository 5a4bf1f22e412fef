"""Build a model of every timm family as `--backbone` does, from random weights, and check what it returns.

    python tools/check_backbones.py [NAME...]

The models live on torch's meta device, which follows shapes and computes nothing. One that fails there is tried on
the CPU. From each family it takes one small model for every kind of loader, input shape and head.
"""

import logging
import sys
import warnings
from unittest import mock

import timm
import torch
from PIL import Image

from fslkit.apply.predict import encoders
from fslkit.datasets import backbones

SMALL = ("atto", "tiny", "xxs", "nano", "small", "_s", "18", "b0", "base")  # words in the names of small models


def representatives():
    def cost(name):
        return next((rank for rank, word in enumerate(SMALL) if word in name.split(".")[0]), len(SMALL))

    found = {}
    for family in timm.list_modules():
        for name in sorted(timm.list_models(module=family, pretrained=True), key=cost):
            config = timm.get_pretrained_cfg(name)
            _, height, width = config.input_size
            if config.hf_hub_id:
                found.setdefault((family, bool(config.custom_load), height == width, config.num_classes == 0), name)
    return list(found.values())


def check(name, device, size=None):
    model = backbones.find(name, size)
    pixels = encoders.Photographs(model, torch.device(device)).read(Image.new("RGB", (64, 48))).pixels
    with torch.device(device):
        weights = timm.create_model(model.name).state_dict()
        with (
            mock.patch.object(backbones, "_weights_file", return_value="model.safetensors"),
            mock.patch("timm.models._builder.load_state_dict", return_value=weights),
        ):
            network = model.network.eval().to(device)
    images = torch.rand(2, *pixels.shape, device=device).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        shape = network[1:](images).shape  # the first layer, which normalises, reads values
    if len(shape) != 2 or shape[0] != 2 or shape[1] < 2:
        raise ValueError(f"it returns {tuple(shape)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    names, n_failed = sys.argv[1:] or representatives(), 0
    for name in names:
        try:
            try:
                check(name, "meta")
            except (RuntimeError, NotImplementedError):
                check(name, "cpu", size=192)
        except Exception as error:
            n_failed += 1
            print(f"{name}: {type(error).__name__}: {str(error)[:150]}", flush=True)
    print(f"timm {timm.__version__}: {len(names) - n_failed} of {len(names)} models work")
    sys.exit(n_failed > 0)
