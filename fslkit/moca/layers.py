"""What the learners are built from: a stack of layers, a check of shapes, and a module that saves its settings."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers of these widths, with ReLU between them and none after the last."""
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(widths):
        layers += [nn.Linear(n_in, n_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def with_width(points: Tensor, width: int, what: str, setting: str) -> Tensor:
    """The points of a batch of streams as (stream, width). A lone number needs no axis of its own."""
    columns = points[:, None] if points.ndim == 1 else points
    if columns.shape[1:] != (width,):
        raise ValueError(
            f"Each point's {what} must have the shape ({width},), since {setting}={width}. "
            f"Got {tuple(points.shape[1:])}."
        )
    return columns


class ModuleWithSettings(nn.Module):
    """A module whose `state_dict` also holds the numbers named in `settings`, since they change its answers.

    Loading a state sets them. If the state has none, the module keeps those that it was built with.
    """

    settings: tuple[str, ...] = ()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._plain_settings():
            destination[prefix + name] = torch.tensor(getattr(self, name), dtype=torch.float64)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._plain_settings():
            if prefix + name in state_dict:
                value = state_dict.pop(prefix + name).item()  # torch hands over a copy of the caller's dict
                setattr(self, name, int(value) if value.is_integer() else value)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _plain_settings(self) -> list[str]:
        """A setting that the user has replaced by a parameter is already saved as one."""
        return [name for name in self.settings if not isinstance(getattr(self, name), Tensor)]
