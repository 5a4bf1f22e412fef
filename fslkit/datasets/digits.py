"""Handwritten digits: MNIST (LeCun, Cortes and Burges, 1998), and scikit-learn's (Alpaydin and Kaynak, 1998)."""

import gzip
import hashlib
import zlib
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit.datasets import downloads, sources
from fslkit.datasets.images import Classes

_DIGITS = tuple("0123456789")
_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"  # where torchvision gets it
_MNIST_MD5 = {  # of each file's unpacked content
    "train-images-idx3-ubyte.gz": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte.gz": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte.gz": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte.gz": "27ae3e4e09519cfbb04c329615203637",
}
_IMAGES_HEADER, _LABELS_HEADER = 16, 8  # bytes

_DARKEST = 16
_PER_CLASS = 170  # the rarest digit has 174
_SIZE, _MARGIN = 20, 4  # pixels


def load_digits() -> Classes:
    """scikit-learn's 8×8 digits, enlarged to blurred strokes: float (10, 170, 1, 28, 28), with ink 0 and paper 1."""
    from sklearn import datasets

    digits = datasets.load_digits()
    ink = torch.stack([torch.from_numpy(digits.images[digits.target == k][:_PER_CLASS]) for k in range(10)])
    enlarged = F.interpolate(ink.float() / _DARKEST, _SIZE, mode="bilinear")
    framed = F.pad(enlarged, [_MARGIN] * 4)
    return Classes(1 - framed[:, :, None], _DIGITS, "scikit-learn's digits")


def load_mnist() -> tuple[Classes, Classes]:
    """The training and the test digits as uint8 (10, example, 1, 28, 28), white on black. All are cut to the rarest."""

    def load(part: str) -> Classes:
        images = _read(f"{part}-images-idx3-ubyte.gz")[_IMAGES_HEADER:].view(-1, 1, 28, 28)
        labels = _read(f"{part}-labels-idx1-ubyte.gz")[_LABELS_HEADER:]
        n_examples = labels.bincount().min()
        return Classes(torch.stack([images[labels == digit][:n_examples] for digit in range(10)]), _DIGITS, "MNIST")

    return load("train"), load("t10k")


def mnist_stand_in() -> tuple[Classes, Classes]:
    """scikit-learn's digits, in the form that `load_mnist` returns."""
    small = replace(load_digits(), source="stand-in for MNIST (scikit-learn's digits)", stand_in=True)
    train, test = (255 - 255 * small.examples).round().byte().chunk(2, dim=1)
    return replace(small, examples=train), replace(small, examples=test)


def _read(name: str) -> Tensor:
    """The unpacked bytes of one of MNIST's files, which is downloaded if need be."""

    def fetch(draft: Path) -> None:
        from torchvision.datasets import MNIST

        downloads.fetch(f"MNIST's {name}", _MNIST_URL + name, draft, dict(MNIST.resources)[name], "md5")

    remedy = "Put MNIST's four .gz files in DIR/mnist/ and set FSLKIT_DATA=DIR."
    path = sources.find(f"mnist/{name}", f"MNIST/raw/{name}") or sources.download(f"mnist/{name}", fetch, remedy)
    damaged = ValueError(f"{path} is damaged, or is not MNIST's file. Delete or replace it.")
    try:
        content = gzip.decompress(path.read_bytes())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise damaged from error
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != _MNIST_MD5[name]:
        raise damaged
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
