"""Which statistics each batch or instance norm uses inside a MAML model. The user's layers are left as they were.

Running statistics that go on changing would carry one episode into the next. So a norm either holds still at what it
has stored, or uses only the examples at hand.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase as Norm

_STORED = ("running_mean", "running_var", "num_batches_tracked")


class Statistics:
    """For each norm of a model that has running statistics, whether they are kept and used.

    They are if the norm has gathered some, and is frozen or in evaluation mode when the model is built. The model's
    `state_dict` holds only those that are kept, so loading one restores the choice.
    """

    def __init__(self, model: nn.Module):
        self.kept: dict[nn.Module, bool] = dict(_norms(model))
        model.register_state_dict_post_hook(_leave_out_unused)
        model.register_load_state_dict_pre_hook(_follow_the_state)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Inside this context, each norm behaves as was chosen, whatever its mode."""
        before = [(layer, layer.training, dict(layer._buffers)) for layer in self.kept]
        for layer, kept in self.kept.items():
            layer.training = not kept
            if not kept:
                layer._buffers.update(dict.fromkeys(_STORED))
        try:
            yield
        finally:
            for layer, training, buffers in before:
                layer.training = training
                layer._buffers.update(buffers)


def _norms(module: nn.Module, frozen: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """Each norm with running statistics, and whether to keep them. One without weights is frozen if its parent is."""
    if weights := list(module.parameters()):
        frozen = not any(weight.requires_grad for weight in weights)
    if any(map(nn.parameter.is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
        raise ValueError(f"{type(module).__name__} is lazy, and has no weights yet. Call the network once first.")
    if isinstance(module, Norm) and module.running_mean is not None and module.running_var is not None:
        has_gathered = bool(module.running_mean.any() or (module.running_var != 1).any())
        yield module, has_gathered and (frozen or not module.training)
    for child in module.children():
        yield from _norms(child, frozen)


def _keys(model: Any, prefix: str) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each norm, with the keys of its statistics in a `state_dict`."""
    for path, layer in model.named_modules(remove_duplicate=False):
        if layer in model.statistics.kept:
            yield layer, [f"{prefix}{path}.{name}" for name in _STORED]


def _leave_out_unused(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for layer, keys in _keys(model, prefix):
        if not model.statistics.kept[layer]:
            for key in keys:
                del state[key]


def _follow_the_state(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if f"{prefix}log_rates" not in state:  # only a part of the model is being loaded
        return
    for layer, keys in _keys(model, prefix):
        model.statistics.kept[layer] = keys[0] in state
        for key, name in zip(keys, _STORED, strict=True):
            state.setdefault(key, getattr(layer, name))
