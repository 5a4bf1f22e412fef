"""The stored formats of weights, scores and checkpoints. Each has a version, and loads without running code."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from fslkit import _files

FORMAT = 1  # of weights and of scores
CHECKPOINT_FORMAT = 3


class Damaged(ValueError):
    """A file cannot be read as tensors and plain data."""


class Weights(NamedTuple):
    """A model's `state_dict`, and plain data that says how it was made."""

    state: dict[str, Tensor]
    about: dict[str, Any]


def save(path: Path, content: dict[str, Any]) -> None:
    """Write tensors and plain data atomically."""
    with _files.atomic(path) as draft, draft.open("wb") as file:  # given a path, torch can miss a full disk
        torch.save({"format": FORMAT} | content, file)


def load(path: Path) -> dict[str, Any]:
    """Read what `save` wrote, onto the CPU."""
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except _files.UNREADABLE as error:
            raise Damaged(f"{path} is damaged, or holds more than tensors and plain data.") from error
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError(f"{path} was not written by fslkit.")
    newest = CHECKPOINT_FORMAT if "parts" in content else FORMAT
    if content["format"] not in range(1, newest + 1):
        raise ValueError(f"{path} has format {content['format']}, and this fslkit reads {newest}. Upgrade fslkit.")
    return content


def load_weights(path: Path | str) -> Weights:
    """Read a weights file of a run, or a shipped one."""
    content = load(Path(path))
    return Weights(content["state"], content["about"])


def shipped_weights(name: str) -> Weights | None:
    """The shipped weights with this name, such as "maml/study.5w5s", or None if there are none."""
    path = _files.WEIGHTS / f"{name}.pt"
    return load_weights(path) if path.exists() else None


def find_shipped(folder: str, **settings: Any) -> list[Weights]:
    """The shipped weights in a folder such as "moca/stream.study" that were made with these settings, in name order.

    `folder` may also name one file, without its suffix.
    """
    one_file = _files.WEIGHTS / f"{folder}.pt"
    paths = [one_file] if one_file.exists() else sorted((_files.WEIGHTS / folder).glob("*.pt"))
    return [weights for weights in map(load_weights, paths) if _holds(weights.about, settings)]


def _holds(stored: Any, wanted: Any) -> bool:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        return all(name in stored and _holds(stored[name], value) for name, value in wanted.items())
    return stored == wanted


def shipped_table(name: str) -> pd.DataFrame:
    """A stored table of a shipped run, such as "maml/study.5w5s/history_train"."""
    return pd.read_csv(_files.RESULTS / f"{name}.csv")
