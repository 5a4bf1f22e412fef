"""Find data that is already on disk, download what is not, and cache what was slow to compute."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from fslkit import _files

T = TypeVar("T")


class DataUnavailable(OSError):
    """The data is not on disk and could not be downloaded."""


class NoNetwork(DataUnavailable):
    """FSLKIT_OFFLINE is set, or no connection could be made. Only this failure allows a stand-in for the data."""


def offline() -> bool:
    """Whether FSLKIT_OFFLINE forbids downloads."""
    return os.environ.get("FSLKIT_OFFLINE", "").lower() not in ("", "0", "false", "no")


def given_folder() -> Path | None:
    """The folder that FSLKIT_DATA names. A relative path starts at the working folder, or else at the checkout."""
    name = os.environ.get("FSLKIT_DATA")
    if not name:
        return None
    path = Path(name).expanduser()
    for candidate in (path, _files.HOME / path):  # JupyterLab starts its kernels in notebooks/
        if candidate.is_dir():
            return candidate.resolve()
    raise FileNotFoundError(f"FSLKIT_DATA is {name!r}, which is not a folder. Correct it, or unset it to download.")


def find(*names: str) -> Path | None:
    """The first of these relative paths that exists in FSLKIT_DATA, or else in the kit's cache folder."""
    roots = [root for root in (given_folder(), _files.cache_folder()) if root]
    candidates = (root / name for root in roots for name in names)
    return next(filter(os.path.exists, candidates), None)  # unlike Path.exists, it skips a folder that it may not read


def download(name: str, fetch: Callable[[Path], object], remedy: str) -> Path:
    """Have `fetch` fill a scratch path, which becomes `name` in the kit's cache folder only if it succeeds."""
    if offline():
        raise NoNetwork(f"{name} is not on disk, and FSLKIT_OFFLINE forbids downloading it. {remedy}")
    target = _files.cache_folder() / name
    try:
        with _files.atomic(target) as draft:
            fetch(draft)
    except DataUnavailable as error:
        raise type(error)(f"Downloading {name} failed, and nothing was kept: {error}. Try again. {remedy}") from error
    except OSError as error:
        if not target.exists():  # it does if another run finished the same download first
            raise DataUnavailable(f"{name} is not on disk, and cannot be downloaded. {error}") from error
    return target


def real_or_stand_in(real: Callable[[], T], stand_in: Callable[[], T]) -> T:
    """What dataset="auto" does: it takes the real data, or generated data if there is no network to fetch it."""
    try:
        return real()
    except NoNetwork as error:
        print(
            f"{error}\nUSING A STAND-IN: the data is generated, so the results cannot be compared with published ones."
        )
        return stand_in()
    except DataUnavailable as error:
        raise DataUnavailable(f"{error} To use generated data instead, set FSLKIT_OFFLINE=1.") from error


def fingerprint(*parts: Tensor | bytes | str) -> str:
    """A short hash of the content of some tensors, bytes and strings."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{tuple(part.shape)} {part.dtype}".encode())
            part = part.detach().cpu().numpy().tobytes()
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:16]


def fixed_shuffle(names: Sequence[str]) -> Tensor:
    """An order of these names. Sorting by a hash gives the same one in every version of every library."""
    order = sorted(range(len(names)), key=lambda row: fingerprint(names[row]))
    return torch.tensor(order)


def cached(name: str, compute: Callable[[], Tensor]) -> Tensor:
    """Compute a tensor once. `name` must hold a fingerprint of everything that the tensor depends on.

    If the cache cannot be written, it says so and goes on.
    """
    path = _files.cache_folder() / "cache" / f"{name}.pt"
    with suppress(*_files.UNREADABLE):
        return torch.load(path, weights_only=True)
    tensor = compute()
    try:
        with _files.atomic(path) as draft, draft.open("wb") as file:
            torch.save(tensor, file)  # given a path, torch 2.6 misses a failure of its last write
    except OSError as error:
        print(f"Going on without the cache. {error}")
    return tensor
