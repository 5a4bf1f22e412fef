"""Where `firth_features` gets its features: files, a folder of images, CIFAR-FS or the stand-in."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from fslkit import firth
from fslkit.datasets import backbones, cifar_fs, feature_files, features, shipped_features, sources, user_images
from fslkit.datasets.features import Features
from fslkit.datasets.images import Classes
from fslkit.firth._stand_in import glyph_features
from fslkit.protocols import _shared
from fslkit.runs import storage
from fslkit.runs.checkpoints import progress
from fslkit.runs.opening import Plan
from fslkit.runs.run import Run

DATASETS = ("auto", "cifar-fs", "glyphs")
N_SHOWN = 12  # examples of a class in the first picture


class Inputs(NamedTuple):
    """What is known of the data before any backbone has run."""

    kind: str  # "files", "folder", "cifar-fs", "glyphs", or "mini" if mini-ImageNet is all the data
    n_test_classes: int
    fingerprints: list[str]
    pictures: Classes | None = None  # a few images of a few classes
    ready: Features | None = None  # for the kinds that need no backbone
    shipped: bool = False  # whether the kit holds the features of every backbone of this run


def has_shipped_features(plan: Plan) -> bool:
    """Whether this run would extract the very features that the kit ships."""
    return (
        plan.dataset in ("auto", "cifar-fs")
        and not (plan.features or plan.backbone_steps)
        and plan.backbone in (None, *shipped_features.BACKBONES)
        and plan.image_size == shipped_features.IMAGE_SIZE
        and plan.n_images <= shipped_features.N_IMAGES
        and not (plan.backbone == backbones.DEFAULT and "dc" in plan.heads)  # its base classes are not shipped
    )


def shipped_inputs(n_images: int) -> Inputs:
    """These need no download, so the images are shown only if they are on disk."""
    ready = shipped_features.load(backbones.DEFAULT, n_images)
    pictures = _few(cifar_fs.load_cifar_fs("novel", N_SHOWN)) if cifar_fs.is_on_disk() else None
    return Inputs("cifar-fs", len(ready.test), [shipped_features.fingerprint()], pictures, ready, shipped=True)


def find_inputs(dataset: str, files: str | None, n_images: int, n_needed: int, needs_base: bool) -> Inputs:
    """Read and check the data. Every class must hold `n_needed` examples."""
    if files:
        ready = features.from_files(files, n_needed)
        return Inputs("files", len(ready.test), _digests(list(feature_files.find_splits(files).values())), ready=ready)
    if dataset not in DATASETS:
        return _folder(dataset, n_needed)
    real, stand_in = partial(_cifar_fs, n_images, needs_base), partial(_glyphs, n_images)
    return {"cifar-fs": real, "glyphs": stand_in, "auto": partial(sources.real_or_stand_in, real, stand_in)}[dataset]()


def backbone_name(chosen: str | None, kind: str, head: str) -> str | None:
    """The network whose features a head gets, if the data needs one."""
    if kind in ("files", "glyphs", "mini"):
        return None
    return chosen or ("s2m2" if head in ("cosine", "dc") and kind == "cifar-fs" else backbones.DEFAULT)


def extract(run: Run, plan: Plan, inputs: Inputs, name: str | None, s2m2: storage.Weights | None) -> Features:
    """The features of the backbone with this name, recorded as data of the run."""
    earlier_data = run._earlier["data"].values() if run._earlier else []
    if inputs.shipped and all(each in inputs.fingerprints for each in earlier_data):  # or it began on extracted ones
        found = shipped_features.load(str(name), plan.n_images)
        run.uses(found.test.source, inputs.fingerprints[0])
        return found
    if inputs.ready and not inputs.shipped:
        found = inputs.ready
    elif inputs.kind == "folder":
        found = features.from_folder(plan.dataset, _backbone(plan, name, s2m2), plan.n_needed, run.device, progress)
    else:
        real = partial(features.from_cifar_fs, _backbone(plan, name, s2m2), plan.n_images, run.device, progress)
        stand_in = partial(glyph_features, plan.n_images)  # the images may be at hand, and the backbone not
        found = sources.real_or_stand_in(real, stand_in) if plan.dataset == "auto" else real()
    held = [found.pictures] if found.pictures else [found.validation(), found.test]
    run.uses(found.test.source, sources.fingerprint(*(each.examples for each in held)), found.test.stand_in)
    return found


def _backbone(plan: Plan, name: str | None, s2m2: storage.Weights | None) -> backbones.Backbone:
    if name != "s2m2":
        return backbones.from_timm(str(name), plan.image_size)
    state, about = s2m2 or _shared.shipped("firth/s2m2")
    model = firth.S2M2(**about["shape"])
    model.load_state_dict(state)
    return backbones.from_module("S2M2-R (WRN-{depth}-{width})".format(**about["shape"]), model)


def _cifar_fs(n_images: int, needs_base: bool) -> Inputs:
    splits = [cifar_fs.load_cifar_fs(split, n_images) for split in ["novel", "val", *["base"] * needs_base]]
    return Inputs("cifar-fs", len(splits[0]), [sources.fingerprint(each.examples) for each in splits], _few(splits[0]))


def _glyphs(n_images: int) -> Inputs:
    ready = glyph_features(n_images)
    return Inputs("glyphs", len(ready.test), [], ready.pictures and _few(ready.pictures), ready)


def _folder(folder: str, n_needed: int) -> Inputs:
    files = features.class_files(folder, n_needed)
    names, count = list(files)[:5], min(N_SHOWN, *map(len, files.values()))
    images = [torch.stack([user_images.read_photo(path, 64) for path in files[name][:count]]) for name in names]
    pictures = Classes(torch.stack(images), tuple(names), Path(folder).resolve().name)
    return Inputs(
        "folder", (len(files) + 1) // 2, _digests([path for each in files.values() for path in each]), pictures
    )


def _few(classes: Classes) -> Classes:
    return Classes(classes.examples[::4, :N_SHOWN], classes.names[::4], classes.source)


def _digests(paths: Sequence[Path]) -> list[str]:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(f"{path.parent.name}/{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}")
    return digests
