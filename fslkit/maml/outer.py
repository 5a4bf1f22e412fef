"""The outer loop's two needs: the gradient of the query loss through adaptation, and scores without a gradient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.func import grad, vmap

from fslkit.datasets.episodes import Episodes, EpisodeSampler
from fslkit.maml import checks, chunks
from fslkit.maml.autodiff import compiling
from fslkit.maml.autodiff.calls import call_with
from fslkit.maml.autodiff.convolutions import QuickConvolutions
from fslkit.maml.autodiff.norms import PlainNorms
from fslkit.maml.autodiff.patches import PatchConvolutions
from fslkit.maml.autodiff.randomness import keeping_generators, same_noise
from fslkit.maml.learner import MAML, Loss, Method, Scores, Weights

_EVALUATION_BATCH = 32  # episodes that `evaluate_fresh` draws at a time
_CHECKED_STEPS = 2  # the second is the first whose weights differ between episodes
_CHECKED_EPISODES = 2  # enough for `vmap`

_evaluated: WeakKeyDictionary[MAML, Method | None] = WeakKeyDictionary()  # what `evaluate` has checked


class MetaGradient:
    """Call it on a batch of episodes to set each parameter's `.grad` to the gradient of the summed query loss.

    chunk_size  episodes that `vmap` takes at once; 1 is a plain loop. None takes the fastest size that works for
                this model, these episodes and their device
    bfloat16    multiply in bfloat16, while weights, inner updates and gradients stay in float32
    compiled    trace and compile the whole episode on first sight of its shape, which takes about a minute
    check       try the model on its first episode, and raise a ValueError if its meta-gradient would be wrong
    traced      trace without compiling, which takes a few seconds and gains part of that speed
    """

    def __init__(
        self,
        model: MAML,
        inner_steps: int,
        chunk_size: int | None = None,
        bfloat16: bool = False,
        compiled: bool = False,
        check: bool = True,
        traced: bool = False,
    ):
        self.model = model
        self.inner_steps = inner_steps
        self.chunk_size = chunk_size
        self.bfloat16 = bfloat16
        self.compiled = compiled
        self.check = check
        self.traced = traced or compiled
        self._fitted: int | None = None  # the chunk size, once a larger one has failed
        self._checked: set[tuple] = set()
        self._programs: dict[tuple, tuple[Callable[..., Any], list[Any]]] = {}  # each with the values that it froze

    def __call__(self, episodes: Episodes) -> Scores:
        """Returns each episode's scores after the last inner step: fields are (episode,), without a graph."""
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        if not trained:
            raise ValueError(
                "Every parameter is frozen. Call requires_grad_() on the layers to train, before building MAML."
            )
        weights = {name: weight.detach() for name, weight in trained.items()}
        work = partial(self._sum_over_chunks, weights, episodes.n_way)
        if self.chunk_size:
            gradients, scores = work(chunks.split(episodes, self.chunk_size))
        else:
            size = self._fitted or chunks.fastest_size(self.model, episodes)
            (gradients, scores), fitted = chunks.in_largest_that_works(work, episodes, size)
            if fitted < size:
                self._fitted = fitted
        checks.refuse_non_finite(gradients, scores.query_loss, weights, episodes)
        for weight, gradient in zip(trained.values(), gradients, strict=True):
            weight.grad = gradient
        return scores

    def _sum_over_chunks(self, weights: Weights, n_way: int, parts: list[Episodes]) -> tuple[list[Tensor], Scores]:
        modes = [layer.training for layer in self.model.modules()]
        is_batched = len(parts[0].support) > 1
        form = (self.model.method, *weights, *modes, is_batched)  # what a check or a program holds for
        is_new = self.check and form not in self._checked
        if is_new:
            first, may_loop = parts[0].unbind()[0], is_batched and not self.chunk_size and parts[0].support.is_cpu
            n_steps = min(self.inner_steps, 1)
            is_repeatable = checks.check_behaviour(self.model, first, n_steps, n_way, self.traced or may_loop)
            if may_loop and not is_repeatable:
                raise RuntimeError("Under vmap, the episodes of a chunk would share the model's noise.")
            if self.traced and not is_repeatable:
                self._stop_tracing("the model draws noise from outside torch's global generator")

        totals = [torch.zeros_like(weight) for weight in weights.values()]
        scores = []
        # torch.func.grad still differentiates; no_grad keeps autograd from recording beside it.
        with checks.explaining_failures(), torch.no_grad():
            for chunk in parts:
                gradient_function = self._program(form, weights, chunk, n_way)
                gradients, chunk_scores = gradient_function(weights, *chunk)
                torch._foreach_add_(totals, gradients)
                scores.append(chunk_scores)

        if is_new:
            self._check_derivatives(parts[0], n_way)
            self._checked.add(form)
        return totals, Scores(*torch.cat(scores, 1)[..., 0])

    def _gradient(self, n_way: int, weights: Weights, *chunk: Tensor) -> tuple[list[Tensor], Tensor]:
        """The meta-gradient for each weight, and what `_score` returns. `chunk` holds the fields of `Episodes`."""

        def query_loss(weights: Weights) -> tuple[Tensor, Tensor]:
            with torch.autocast(chunk[0].device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False):
                scores = _score(self.model, weights, Episodes(*chunk), [self.inner_steps], n_way)
            query_losses = scores[0]
            return query_losses.sum(), scores

        gradients, scores = grad(query_loss, has_aux=True)(weights)
        return list(gradients.values()), scores

    def _check_derivatives(self, chunk: Episodes, n_way: int) -> None:
        if self.model.first_order:  # which leaves out part of the derivative on purpose
            return
        inner_steps = [min(self.inner_steps, _CHECKED_STEPS)]

        def query_loss(model: MAML, weights: Weights, chunk: Episodes) -> Tensor:
            return _score(model, weights, chunk, inner_steps, n_way)[0].sum()

        checks.check_derivatives(self.model, Episodes(*(part[:_CHECKED_EPISODES] for part in chunk)), query_loss)

    def _program(self, form: tuple, weights: Weights, chunk: Episodes, n_way: int) -> Callable[..., Any]:
        """`_gradient`, traced or compiled for this chunk's shapes if that was asked for."""
        plain = partial(self._gradient, n_way)
        if not self.traced:
            return plain
        key = (form, self.inner_steps, n_way, *(part.shape for part in chunk))
        values = compiling.python_values(self.model)
        if key not in self._programs:
            on_cpu = QuickConvolutions() if len(chunk.support) == 1 else PatchConvolutions()
            context = on_cpu if chunk.support.is_cpu else nullcontext()
            with keeping_generators(chunk.support.device):  # so that a resumed run draws what an unbroken one does
                self._programs[key] = compiling.trace(plain, context, (weights, *chunk), self.compiled), values
        program, frozen = self._programs[key]
        if values != frozen:
            self._stop_tracing("a Python value that the model reads has changed")
            return plain
        return program

    def _stop_tracing(self, reason: str) -> None:
        compiling.warn_uncompiled(f"{reason}, and a graph would not follow that.")
        self.traced = False


def evaluate(
    model: MAML, episodes: Episodes, inner_steps: Sequence[int], chunk_size: int | None = None, loss: Loss | None = None
) -> Scores:
    """Score a batch after each number of inner steps, ascending. Fields are (episode, len(inner_steps)).

    The losses are measured by `loss` if that is given, whatever loss the model learns from. Dropout is off, so the
    same episodes always get the same scores. Each layer is left in the mode that it was in.
    """
    n_way = episodes.n_way

    def score(parts: list[Episodes]) -> list[Tensor]:
        with checks.explaining_failures(), torch.no_grad():
            return [_score(model, {}, chunk, inner_steps, n_way, loss) for chunk in parts]

    with _evaluation_mode(model), same_noise(episodes.support.device):
        if model not in _evaluated or _evaluated[model] is not model.method:
            first = Episodes(*(part[0] for part in episodes))
            checks.check_behaviour(model, first, min(max(inner_steps), 1), n_way)
            _evaluated[model] = model.method
        if chunk_size:
            scores = score(chunks.split(episodes, chunk_size))
        else:
            scores, _ = chunks.in_largest_that_works(score, episodes, chunks.fastest_size(model, episodes))
    return Scores(*torch.cat(scores, 1))


def evaluate_fresh(
    model: MAML,
    sampler: EpisodeSampler,
    n_episodes: int,
    inner_steps: Sequence[int],
    generator: torch.Generator,
    chunk_size: int | None = None,
    progress: Callable[[list[int]], Iterable[int]] = iter,
) -> Scores:
    """`evaluate` on newly drawn episodes, 32 at a time so that memory stays flat. The scores come back on the CPU."""
    sizes = [min(_EVALUATION_BATCH, n_episodes - start) for start in range(0, n_episodes, _EVALUATION_BATCH)]
    scores = []
    for size in progress(sizes):
        episodes = sampler.sample(size, generator).to(model.log_rates.device)
        scores.append(evaluate(model, episodes, inner_steps, chunk_size))
    return Scores(*(torch.cat(field).cpu() for field in zip(*scores, strict=True)))


def _score(
    model: MAML, weights: Weights, chunk: Episodes, inner_steps: Sequence[int], n_way: int, loss: Loss | None = None
) -> Tensor:
    """The fields of `Scores` as (field, episode, len(inner_steps)). A lone episode needs no `vmap`."""

    def score_episode(episode: Episodes) -> Tensor:
        return torch.stack(call_with(model, weights, episode, inner_steps, n_way, loss))

    if len(chunk.support) == 1:
        return score_episode(chunk.unbind()[0])[:, None]
    with PlainNorms():
        return vmap(score_episode, out_dims=1, randomness="different")(chunk)


@contextmanager
def _evaluation_mode(model: MAML) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
