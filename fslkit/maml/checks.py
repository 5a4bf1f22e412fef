"""Try a model on its first episode, so that a meta-gradient that would be wrong in silence is refused.

The checks know no list of layers. They run on a copy of the model, and leave every generator as it was.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fslkit import devices
from fslkit.datasets.episodes import Episodes
from fslkit.maml.autodiff.calls import call_with, run
from fslkit.maml.autodiff.differences import DoublePrecision, WithoutDetach, has_wrong_gradient, to_double
from fslkit.maml.autodiff.randomness import keeping_generators, same_noise
from fslkit.maml.learner import MAML, ProtoMAML, Weights, guarded

_MAX_QUERIES = 8  # that a check takes from an episode
_PROBE_LR = 0.1  # the inner learning rate when a network is tried alone

# The relative distance between outputs that rounding can explain, if they come from:
_SAME_ARITHMETIC = 1e-5
_OTHER_ARITHMETIC = 1e-2  # even with a GPU's TF32 products


@torch.inference_mode(False)
def check_behaviour(model: MAML, episode: Episodes, n_steps: int, n_way: int, twice: bool = False) -> bool:
    """Refuse a model whose outputs are not a function of its weights and of the examples that it may see.

    With `twice`, returns whether torch's seed alone makes two calls give the same outputs. Otherwise returns True.
    """
    twin = _copy(model)
    if twin is None:
        return True
    episode = Episodes(*(part.clone() for part in episode))  # a layer may work in place
    episode = episode._replace(query=episode.query[:_MAX_QUERIES], query_labels=episode.query_labels[:_MAX_QUERIES])

    def answers(query: Tensor, n_steps: int = n_steps) -> Tensor:
        with same_noise(query.device):
            return next(twin.predict(episode.support.clone(), episode.support_labels, query.clone(), [n_steps], n_way))[
                1
            ]

    with keeping_generators(episode.support.device), explaining_failures():
        if twin.inductive:
            _refuse_other_second_argument(twin, episode)
        _refuse_bypassed_weights(model, twin, episode, n_way)
        with torch.no_grad():
            with _refusing_changes(twin):
                outputs = answers(episode.query, n_steps=0)
            if twin.method is None:
                _refuse_broadcasting(twin, outputs, episode.query_labels)
            if twin.inductive:
                _refuse_leaks(answers, episode)
            return not twice or _close(answers(episode.query), answers(episode.query))


def check_derivatives(model: MAML, chunk: Episodes, query_loss: Callable[[MAML, Weights, Episodes], Tensor]) -> None:
    """Refuse a model if finite differences of `query_loss` contradict its gradient, unless that is on purpose."""
    twin = _copy(model)
    if twin is None:
        return
    noise_device, device = chunk.support.device, devices.for_linear_algebra(chunk.support.device)
    twin, chunk = twin.to(device).double(), to_double(chunk.to(device))
    chunk = chunk._replace(query=chunk.query[:, :_MAX_QUERIES], query_labels=chunk.query_labels[:, :_MAX_QUERIES])

    def is_wrong(model: MAML, context: Callable[[], AbstractContextManager] = nullcontext) -> bool:
        def loss(weights: Weights) -> Tensor:
            with same_noise(device), context():  # dropout drops the same units each time
                return query_loss(model, weights, chunk)

        trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
        return has_wrong_gradient(loss, trained)

    with keeping_generators(noise_device), DoublePrecision():
        try:
            if not is_wrong(twin):
                return
        except Exception as error:  # the episode itself has run, so the check is what does not suit this network
            warnings.warn(f"The meta-gradient is unchecked, since a trial in float64 failed: {error}", stacklevel=5)
            return
        cause = None
        with suppress(RuntimeError):
            if not is_wrong(twin, WithoutDetach):
                cause = "a detach() stops part of it"
        if cause is None and (twin.method is not None or type(twin) not in (MAML, ProtoMAML)):
            network_alone = MAML(twin.network, _PROBE_LR, twin.shared, inductive=twin.inductive, loss=_curved)
            network_alone.statistics = twin.statistics
            if not is_wrong(network_alone.to(device)):
                cause = "your inner loop treats something as a constant"
    if cause is None:
        raise ValueError(
            "Finite differences contradict the meta-gradient, so a layer or the loss has a wrong first or second "
            "derivative. Write it in plain tensor operations, move the layer to `shared`, or try chunk_size=1 or "
            "first_order=True. If it replaces a gradient on purpose, pass check=False to MetaGradient."
        )
    warnings.warn(f"The meta-gradient differs from finite differences, since {cause}. Training goes on.", stacklevel=5)


def refuse_non_finite(gradients: list[Tensor], losses: Tensor, weights: Weights, episodes: Episodes) -> None:
    """Keep a NaN or infinite meta-gradient from the optimiser, and say where it comes from."""

    def finite(tensors: Iterator[Tensor] | list[Tensor]) -> bool:
        return bool(torch.cat([tensor.flatten() for tensor in tensors]).isfinite().all())

    if finite(gradients):
        return
    if not finite(list(episodes)):
        cause = "the episodes hold NaN or infinite values"
    elif not finite(list(weights.values())):
        cause = "the model's weights already are. Lower the outer learning rate"
    elif not finite([losses]):
        cause = "the query loss is too. The inner steps diverge, so lower inner_lr, or they divide by 0"
    else:
        cause = (
            "an operation has no derivative where it was used, though the loss is finite. The usual one is the square "
            "root of a gradient that is 0, as in Adam's update. Add a constant inside the root: (v + 1e-12).sqrt()"
        )
    raise ValueError(f"The meta-gradient is NaN or infinite, because {cause}.")


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Add the way out to the errors of torch's transforms. Other errors pass."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if text.startswith("vmap") or "Batching rule" in text:
            way_out = "vmap cannot batch this model. Pass chunk_size=1"
        elif "derivative for" in text:
            way_out = "A layer has no second derivative. Move it to `shared`, or pass first_order=True"
        elif "functorch" in text or "torch.func" in text:
            way_out = "torch.func cannot run a layer. Write it in plain operations, with no backward hook or checkpoint"
        else:
            raise
        raise ValueError(f"{way_out}. torch says: {text}") from error


def _refuse_bypassed_weights(model: MAML, twin: MAML, episode: Episodes, n_way: int) -> None:
    """MAML swaps each parameter for another tensor. So no hook or gradient may depend on the parameter itself."""
    if isinstance(model.network, torch.jit.ScriptModule | nn.DataParallel):
        raise ValueError(f"{type(model.network).__name__} cannot take adapted weights. Pass the module that it wraps.")
    trained = [(name, weight) for root in (twin, model) for name, weight in root.named_parameters()]
    trained = [(name, weight) for name, weight in trained if weight.requires_grad]
    for name, weight in trained:
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise ValueError(
                f"{name!r} has a hook on its gradient, which would never run. Change inner gradients in the inner "
                "update, and outer ones in `.grad` before the optimiser's step."
            )

    constants = {name: weight.detach() for name, weight in twin.named_parameters()}
    with torch.enable_grad():
        loss = call_with(twin, constants, episode, [0], n_way).query_loss.sum()
        if not (trained and loss.requires_grad):
            return
        gradients = torch.autograd.grad(loss, [weight for _, weight in trained], allow_unused=True)
    for (name, _), gradient in zip(trained, gradients, strict=True):
        if gradient is not None:
            raise ValueError(
                f"{name!r} is also used through a list, a closure or a view, where it cannot adapt. Read it from its "
                "layer in each call, or assign the same Parameter to both layers."
            )


@contextmanager
def _refusing_changes(twin: MAML) -> Iterator[None]:
    """No call may change a buffer or a weight. The first call is already past, so a layer may have filled a cache."""

    def state() -> dict[str, Tensor]:
        return dict(twin.named_buffers()) | dict(twin.named_parameters())

    before = {name: (tensor.clone(), tensor._version) for name, tensor in state().items()}
    yield
    after = state()
    for name, (value, version) in before.items():
        now = after[name]
        if now._version > version or now.shape != value.shape or not now.isclose(value, 0, 0, equal_nan=True).all():
            raise ValueError(
                f"{name!r} changes whenever its layer runs, which would carry one episode into the next. Call .eval() "
                "on that layer if this holds it still, or use one without state: weight_norm in place of "
                "spectral_norm, or F.normalize in place of an embedding's max_norm."
            )


def _refuse_leaks(answers: Callable[[Tensor], Tensor], episode: Episodes) -> None:
    """In an inductive model, no other answer changes with the first query, or with the last."""
    usual = answers(episode.query)
    for row, others in [(0, slice(1, None)), (-1, slice(-1))]:
        changed = episode.query.clone()
        changed[row] = episode.support[0]
        if not _close(answers(changed)[others], usual[others]):
            raise ValueError(
                "The queries inform each other, so the model is not inductive. Keep examples apart along the first "
                "axis, as batch_first=True does, or pass inductive=False."
            )


def _refuse_other_second_argument(twin: MAML, episode: Episodes) -> None:
    """If all examples are support, saying so changes nothing, unless the number is taken for something else."""
    support = twin.shared_features(episode.support, episode.query)[0].detach()

    def outputs(n_support: int | None) -> Tensor:
        with same_noise(support.device), twin.statistics.in_force():
            return run(twin.network, {}, support.clone(), n_support)

    untold = outputs(None)
    with suppress(TypeError, AttributeError, IndexError, RuntimeError):
        if _close(outputs(len(support)), untold, _OTHER_ARITHMETIC):
            return
    raise ValueError(
        f"{type(twin.network).__name__} gets the number of support examples as its second argument, since the model "
        "is inductive, and takes it for something else. Make that argument keyword-only."
    )


def _refuse_broadcasting(twin: MAML, outputs: Tensor, targets: Tensor) -> None:
    """A loss that sets outputs (n, 1) against targets (n,) pairs each with all, and so ignores their order."""
    same_count = outputs.numel() == targets.numel() > 1
    if not targets.is_floating_point() or not same_count or outputs.shape == targets.shape:
        return
    rising = torch.linspace(0.1, 0.9, targets.numel(), dtype=outputs.dtype, device=outputs.device)

    def ignores_order(target_shape: torch.Size) -> bool:
        in_order = guarded(twin.loss, rising.view(outputs.shape), rising.view(target_shape))
        in_reverse = guarded(twin.loss, rising.view(outputs.shape), rising.flip(0).view(target_shape))
        return bool(torch.isclose(in_order, in_reverse))

    if ignores_order(targets.shape) and not ignores_order(outputs.shape):
        raise ValueError(
            f"The loss broadcasts outputs {tuple(outputs.shape)} against targets {tuple(targets.shape)}, and so "
            "compares each output with every target. Give them the same shape."
        )


def _curved(outputs: Tensor, targets: Tensor) -> Tensor:
    """A loss that suits outputs of any shape, and has a second derivative."""
    return outputs.sin().mean()


def _close(found: Tensor, expected: Tensor, tolerance: float = _SAME_ARITHMETIC) -> bool:
    if found.shape != expected.shape:
        return False
    distance = (found - expected).float().norm()
    return not distance > tolerance * expected.float().norm()  # NaN proves nothing


def _copy(model: MAML) -> MAML | None:
    """A deep copy, or a warning. deepcopy refuses a tensor with a graph, such as the weight of a pruned layer."""
    attributes = tree_leaves([vars(layer) for layer in model.modules()])
    derived = {id(value): value for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    try:
        return copy.deepcopy(model, derived)
    except Exception as error:
        warnings.warn(f"The network is unchecked, since it cannot be copied: {error}", stacklevel=4)
        return None
