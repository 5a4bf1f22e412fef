"""CIFAR-FS (Bertinetto et al., 2019): the classes of CIFAR-100 (Krizhevsky, 2009), divided for few-shot learning."""

from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit import _files
from fslkit.datasets import downloads, sources
from fslkit.datasets.images import Classes, decode, read_class_files

CLASSES = {
    "base": """apple aquarium_fish bear bee bottle bowl boy bridge bus can castle caterpillar chair clock cloud
        cockroach couch cup dinosaur dolphin elephant forest girl hamster house kangaroo keyboard lawn_mower lion lizard
        lobster mountain mouse mushroom oak_tree orange orchid palm_tree pear pine_tree plate porcupine possum rabbit
        raccoon ray road seal shrew skunk skyscraper snake spider squirrel streetcar sunflower tank tiger train trout
        tulip turtle willow_tree wolf""".split(),
    "val": """beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea shark
        television tractor""".split(),
    "novel": """baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper
        table telephone wardrobe whale woman worm""".split(),
}
FOLDER = "cifar-100-python"

_SIZE = 32  # pixels
_MAX_SHIFT = 4  # pixels, in the random crop

# CIFAR-100's own host is slow, so a copy on the Hugging Face hub is tried first. It is a third party's upload, and is
# opened only if it is the official archive byte for byte.
_URLS = (
    "https://huggingface.co/datasets/nakroy/cifar100-python/resolve/main/cifar-100-python.tar.gz",
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
)
_ARCHIVE = f"{FOLDER}.tar.gz"
_SHA256 = "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"


def load_cifar_fs(split: str, n_images: int = 600) -> Classes:
    """The first images of each class of "base", "val" or "novel", as uint8 (class, n_images, 3, 32, 32)."""
    names = CLASSES[split]
    source = sources.find(f"cifar-fs/{split}.zip", f"cifar-fs/{split}")
    if source is None:
        return Classes(_from_cifar_100(names, n_images), tuple(names), "CIFAR-FS")

    files = read_class_files(source, depth=1)
    counts = {name: len(files.get(name, {})) for name in names}
    if split == "base":  # a copy may hold only a part of these, which is still enough to train on
        n_images = max(2, min(n_images, *counts.values()))
    for name, count in counts.items():
        if count < n_images:
            raise ValueError(f"{source} holds {count} images of {name}, and {n_images} are needed.")
    chosen = {name: dict(islice(files[name].items(), n_images)) for name in names}
    return Classes(decode(chosen, "RGB", _SIZE), tuple(names), "CIFAR-FS")


def is_on_disk() -> bool:
    """Whether the test classes can be loaded with no download."""
    return sources.find("cifar-fs/novel.zip", "cifar-fs/novel", FOLDER, _ARCHIVE) is not None


def random_batch(classes: Classes, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Images (size, 3, 32, 32) from 0 to 1, augmented by a random crop and horizontal flip, and their labels."""
    n_classes, n_examples = classes.examples.shape[:2]
    labels = torch.randint(n_classes, [size], generator=generator)
    examples = torch.randint(n_examples, [size], generator=generator)
    padded = F.pad(classes.examples[labels, examples] / 255, [_MAX_SHIFT] * 4, mode="reflect")

    # Each image's crop, as the rows and columns (image, 32) that it keeps. Reversed columns are a flip.
    top, left = torch.randint(2 * _MAX_SHIFT + 1, (2, size, 1), generator=generator)
    rows = top + torch.arange(_SIZE)
    columns = left + torch.arange(_SIZE)
    unflipped = torch.rand(size, 1, generator=generator) < 0.5
    columns = torch.where(unflipped, columns, columns.flip(1))

    cropped = padded.take_along_dim(rows[:, None, :, None], dim=2)
    cropped = cropped.take_along_dim(columns[:, None, None, :], dim=3)
    return cropped, labels


def _from_cifar_100(names: list[str], n_images: int) -> Tensor:
    """The first images of these classes, from CIFAR-100's training and test sets joined."""
    from torchvision.datasets import CIFAR100

    folder = sources.find(FOLDER) or _unpack() or _download()
    try:
        train = CIFAR100(folder.parent, train=True)  # it checks MD5 sums before it unpickles
        test = CIFAR100(folder.parent, train=False)
    except RuntimeError as error:
        raise ValueError(f"{folder} is damaged or incomplete. Delete or replace it.") from error
    images = torch.cat([torch.from_numpy(train.data), torch.from_numpy(test.data)])
    images = images.permute(0, 3, 1, 2)  # channels first
    labels = torch.tensor(train.targets + test.targets)
    return torch.stack([images[labels == train.class_to_idx[name]][:n_images] for name in names])


def _unpack() -> Path | None:
    """The folder unpacked from an archive that the user supplied, if there is one."""
    from torchvision.datasets import CIFAR100, utils

    archive = sources.find(_ARCHIVE)
    if archive is None:
        return None
    if not utils.check_integrity(archive, CIFAR100.tgz_md5):
        raise ValueError(f"{archive} is damaged or incomplete. Delete or replace it.")
    folder = _files.cache_folder() / FOLDER
    with _files.atomic(folder) as draft:
        utils.extract_archive(archive, draft.parent)
    return folder


def _download() -> Path:
    from torchvision.datasets import utils

    def fetch(draft: Path) -> None:
        archive = draft.with_name(_ARCHIVE)
        failures = []
        for url in _URLS:
            try:
                downloads.fetch("CIFAR-100", url, archive, _SHA256)
                utils.extract_archive(archive, draft.parent)
                return
            except sources.DataUnavailable as error:
                print(f"{url} could not be used: {error}.")
                failures.append(error)
        answered = [error for error in failures if not isinstance(error, sources.NoNetwork)]
        raise (answered or failures)[-1]  # if one server answered, there is a network

    remedy = f"Put {_ARCHIVE} from cs.toronto.edu/~kriz/cifar.html in DIR and set FSLKIT_DATA=DIR."
    return sources.download(FOLDER, fetch, remedy)
