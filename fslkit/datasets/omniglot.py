"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015): 1,623 characters of 20 drawings, and its fixed splits."""

import hashlib
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch

from fslkit.datasets import downloads, glyphs, photos, sources, user_images
from fslkit.datasets.episodes import Episodes
from fslkit.datasets.images import Classes, ClassFiles, decode, read_class_files

PARTS = {"images_background": 964, "images_evaluation": 659}
N_DRAWINGS = 20
N_TRAIN, N_VALIDATION, N_CHARACTERS = 1100, 100, 1623

_SIZE = 28  # pixels, after resizing from 105
_N_TRAIN_BY_ALPHABET = 827  # the background characters that train in the split "alphabets"
_N_RUNS = 20
_RUNS_URL = (
    "https://raw.githubusercontent.com/brendenlake/omniglot/057f034baf2ecb8530bc5710e5a23584d2a519cc"
    "/python/one-shot-classification/all_runs.zip"
)
_RUNS_SHA256 = "437c1eeab0af8484112e1b4cc0f3d541ec727f7c47b9b202da738af9dfd6c325"


class Splits(NamedTuple):
    """Three sets of classes with none in common."""

    train: Classes
    validation: Classes
    test: Classes


def load_characters(dataset: str = "auto", n_needed: int = 2) -> Classes:
    """Drawings as float (character, 20, 1, 28, 28), with ink 0 and paper 1. Names are "alphabet/character".

    `dataset` is "omniglot", or "glyphs" for characters generated from fonts. "auto" uses Omniglot, or the glyphs if
    there is no network to download it. Any other value names a folder that holds a folder for each class. Each class
    needs `n_needed` drawings, and all are cut to the size of the smallest.
    """
    if dataset == "auto":
        return sources.real_or_stand_in(_load_omniglot, glyphs.load_glyphs)
    if dataset == "omniglot":
        return _load_omniglot()
    if dataset == "glyphs":
        return glyphs.load_glyphs()
    return user_images.load_drawings(dataset, n_needed)


def _load_omniglot() -> Classes:
    files: ClassFiles = {}
    for part, n_characters in PARTS.items():
        source = _locate(part)
        found = read_class_files(source, depth=2)
        n_complete = sum(len(drawings) == N_DRAWINGS for drawings in found.values())
        if not len(found) == n_complete == n_characters:
            raise ValueError(
                f"{source} should hold {n_characters} characters of {N_DRAWINGS} drawings, but holds "
                f"{len(found)}, of which {n_complete} are complete. Delete or replace it."
            )
        files |= found
    drawings = decode(files, "L", _SIZE) / 255  # "L" is greyscale
    return Classes(drawings, tuple(files), "Omniglot")


def _locate(part: str) -> Path:
    """The archive or folder of one part, downloaded if need be."""

    def fetch(draft: Path) -> None:
        from torchvision.datasets import Omniglot

        url = f"{Omniglot.download_url_prefix}/{part}.zip"
        downloads.fetch(f"Omniglot's {part}.zip", url, draft, Omniglot.zips_md5[part], "md5")

    names = [f"{folder}{part}{suffix}" for folder in ("omniglot/", "omniglot-py/", "") for suffix in (".zip", "")]
    remedy = f"Put {part}.zip from github.com/brendenlake/omniglot in DIR/omniglot/ and set FSLKIT_DATA=DIR."
    return sources.find(*names) or sources.download(f"omniglot/{part}.zip", fetch, remedy)


def load_one_shot_runs() -> Episodes:
    """The authors' 20 runs as 20-way 1-shot episodes, with a query for each class. Drawings have ink 0 and paper 1."""

    def fetch(draft: Path) -> None:
        downloads.fetch("Omniglot's one-shot runs", _RUNS_URL, draft, _RUNS_SHA256)

    remedy = "Put all_runs.zip from github.com/brendenlake/omniglot in DIR/omniglot/ and set FSLKIT_DATA=DIR."
    path = sources.find("omniglot/all_runs.zip", "all_runs.zip") or sources.download(
        "omniglot/all_runs.zip", fetch, remedy
    )
    if hashlib.sha256(path.read_bytes()).hexdigest() != _RUNS_SHA256:
        raise ValueError(f"{path} is not the authors' file: its checksum differs. Delete or replace it.")

    files: ClassFiles = {}  # for each character of each run, its training drawing and then its test drawing
    with zipfile.ZipFile(path) as archive:
        for run in range(1, _N_RUNS + 1):
            for line in archive.read(f"run{run:02}/class_labels.txt").decode().splitlines():
                test, training = line.split()
                files[training] = {name: archive.read(name) for name in (training, test)}
    drawings = decode(dict(sorted(files.items())), "L", _SIZE) / 255
    support, query = drawings.unflatten(0, (_N_RUNS, -1)).unbind(2)
    labels = torch.arange(support.shape[1]).repeat(_N_RUNS, 1)
    return Episodes(support, labels, query, labels)


def split_characters(characters: Classes, split: str = "study") -> Splits:
    """Divide the characters in a fixed way. The glyphs are divided in the same proportions.

    study      in sorted order, background alphabets first: 1,100 for training, 100 for validation, 423 for testing
    paper      the same counts after one fixed shuffle, so that the three sets share alphabets
    rotated    the same as paper; a recipe also turns each class of each episode at random
    alphabets  background alphabets for training (827) and validation (137), evaluation alphabets for testing (659)
    """
    n = len(characters)
    order = sources.fixed_shuffle(characters.names) if split in ("paper", "rotated") else torch.arange(n)
    if split == "alphabets":
        train_end, validation_end = _N_TRAIN_BY_ALPHABET, PARTS["images_background"]
    else:
        train_end, validation_end = N_TRAIN, N_TRAIN + N_VALIDATION
    cuts = [round(end * n / N_CHARACTERS) for end in (train_end, validation_end)]
    train, validation, test = order.tensor_split(cuts)
    return Splits(characters.select(train), characters.select(validation), characters.select(test))


def split_own(classes: Classes, n_way: int) -> Splits:
    """Shuffle a user's classes. A tenth are for validation and a fifth for testing, but at least `n_way` each.

    Photographs that came in folders such as train/, val/ and test/ keep that division.
    """
    if given := photos.given_splits(classes):
        return Splits(*given)
    n = len(classes)
    if n < 3 * n_way:
        raise ValueError(
            f"Found {n} classes in {classes.source}, and n_way={n_way} needs {3 * n_way}: that many each to train, "
            "validate and test. Add classes, or lower n_way."
        )
    n_validation = max(n_way, n // 10)
    n_test = max(n_way, n // 5)
    n_train = n - n_validation - n_test
    train, validation, test = sources.fixed_shuffle(classes.names).split([n_train, n_validation, n_test])
    return Splits(classes.select(train), classes.select(validation), classes.select(test))
