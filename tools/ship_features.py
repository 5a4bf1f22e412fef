"""Write the features that the kit ships into data/features/.

python tools/ship_features.py               extracts those of CIFAR-FS
python tools/ship_features.py --mini OUT    packs those that mini_imagenet_features.py wrote to OUT
"""

import argparse
from pathlib import Path

import numpy as np

from fslkit import firth
from fslkit.datasets import backbones, features, mini_features, shipped_features
from fslkit.runs import storage


def shipped_s2m2():
    state, about = storage.shipped_weights("firth/s2m2")
    model = firth.S2M2(**about["shape"])
    model.load_state_dict(state)
    return backbones.from_module("s2m2", model)


def write(path, arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)
    print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB")


def ship_cifar_fs():
    resnet = backbones.from_timm(backbones.DEFAULT, shipped_features.IMAGE_SIZE)
    for name, backbone in {backbones.DEFAULT: resnet, "s2m2": shipped_s2m2()}.items():
        found = features.from_cifar_fs(backbone, shipped_features.N_IMAGES)
        splits = {"novel": found.test.examples, "val": found.validation().examples}
        if name == "s2m2":
            splits["base"] = np.stack(found.base())
        write(shipped_features.file_of(name), {split: np.asarray(rows, np.float16) for split, rows in splits.items()})


def by_class(path):
    """A feature file's rows, which are in class order, as (class, example, feature)."""
    with np.load(path) as file:
        return np.stack(np.split(file["features"], len(np.unique(file["labels"]))))


def ship_mini_imagenet(folder):
    for extraction, kept in {"authors": ("val", "novel"), "proper": ("base", "val", "novel")}.items():
        splits = {split: by_class(folder / extraction / f"{split}.npz") for split in kept}
        write(mini_features.file_of(extraction), mini_features.packed(splits))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mini", type=Path, metavar="OUT", help="the folder that holds authors/ and proper/")
    options = parser.parse_args()
    if options.mini:
        ship_mini_imagenet(options.mini)
    else:
        ship_cifar_fs()
