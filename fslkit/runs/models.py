"""Trained models, with whose they are and how they were made."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fslkit.runs import storage

M = TypeVar("M", bound=nn.Module)

YOURS, SHIPPED, RELEASED = "yours", "shipped", "released"


@dataclass
class Trained:
    """One kind of model, trained from one or more seeds."""

    owner: str  # "yours" if this run trained it, "shipped" if it is the kit's, and "released" if it is a study's
    name: str
    seeds: Sequence[nn.Module]
    about: dict[str, Any]  # how it was made, as its weights file records it
    edited: bool = False  # whether the reader's code trained it, or will score it
    files: Sequence[str] = ()  # the names of its weights in the run's folder
    digest: str = field(init=False)  # of its weights, when it was trained or loaded

    def __post_init__(self) -> None:
        self.digest = self.digest_now()

    @property
    def model(self) -> Any:
        """The first seed's."""
        return self.seeds[0]

    @property
    def label(self) -> str:
        """What tables and legends call it."""
        return f"{self.name} ({self.owner}{', with your edit' * self.edited})"

    def digest_now(self) -> str:
        """A digest of every seed's weights."""
        return digest(value for model in self.seeds for value in model.state_dict().values())


def digest(tensors: Iterable[Tensor]) -> str:
    """Twelve hexadecimal digits that depend on these tensors' values alone."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(torch.as_tensor(tensor).detach().cpu().double().contiguous().numpy().tobytes())
    return hashed.hexdigest()[:12]


def loaded(weights: storage.Weights, build: Callable[[dict[str, Any]], M], device: torch.device) -> M:
    """The model of a weights file. `build` makes a fresh one from the file's `about`, and draws no random numbers."""
    with torch.random.fork_rng(devices=[]):
        model = build(weights.about)
    model.load_state_dict(weights.state)
    return model.to(device)
