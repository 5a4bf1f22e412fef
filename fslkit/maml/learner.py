"""The inner loop: adapt a network to one episode's support set, differentiably.

Each inner step is θ ← θ - α ∇ L_support(θ), from the meta-learned starting weights. The new weights are tensors
computed from the old ones, so the query loss can be differentiated through every step.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import grad

from fslkit.datasets.episodes import Episodes
from fslkit.maml.autodiff.calls import run
from fslkit.maml.autodiff.statistics import Statistics

Weights = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]
Method = Callable[[Any, Weights, Episodes, int], tuple[Tensor, Tensor]]  # see `MAML.using`

# Where ProtoMAML's two learned temperatures start.
_TEMPERATURE = 10.0
_INNER_TEMPERATURE = 5.0


class Scores(NamedTuple):
    """Losses, and accuracies in percent. An accuracy is NaN for regression, and where any output is NaN.

    The support's scores are those that the last inner step saw.
    """

    query_loss: Tensor
    query_accuracy: Tensor
    support_loss: Tensor
    support_accuracy: Tensor


class MAML(nn.Module):
    """Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017) around any module that returns a tensor.

    network      the layers that the inner loop adapts; parameters that do not require a gradient stay fixed
    shared       layers before those, which only the outer loop trains; sharing all but the head gives ANIL
    first_order  treat each inner gradient as a constant
    learn_rates  learn one inner learning rate for each parameter tensor, starting from `inner_lr`
    inductive    normalise by the support set's statistics, so that queries cannot inform each other; a module
                 whose own `forward` has a second argument is then called as `module(support_then_query, n_support)`
    loss         a scalar function of (outputs, targets), for both loops, such as `F.mse_loss` for regression

    A frozen batch or instance norm uses the statistics that it has stored. Any other uses the examples at hand.
    To change the method, give a function to `using`, or override `inner_update` or `inner_loss`.
    """

    def __init__(
        self,
        network: nn.Module,
        inner_lr: float,
        shared: nn.Module | None = None,
        first_order: bool = False,
        learn_rates: bool = False,
        inductive: bool = False,
        loss: Loss = F.cross_entropy,
    ):
        super().__init__()
        self.network = network
        self.shared = shared
        self.first_order = first_order
        self.inductive = inductive
        self.loss = loss
        self.method: Method | None = None
        self.statistics = Statistics(self)
        self.adapted = [name for name, weight in network.named_parameters() if weight.requires_grad]
        in_double = any(weight.dtype == torch.float64 for weight in self.parameters())
        rates = torch.full([len(self._weight_names())], inner_lr, dtype=torch.float64 if in_double else None)
        self.log_rates = nn.Parameter(rates.log(), requires_grad=learn_rates)

    def using(self, method: Method | None) -> Self:
        """From now on, train, score and predict with this function in place of the built-in inner loop.

        `method(model, weights, episode, n_steps)` gets the starting weights by name, and one episode that has already
        passed through the shared layers. It returns the loss for the outer loop, and the query outputs (example, ...).
        It runs the network by `model.support_outputs` and `model.query_outputs`, and takes `model.rates()`.
        """
        self.method = method
        return self

    def leave_to_outer_loop(self, names: Collection[str]) -> None:
        """Keep the inner loop from adapting these parameters of `network`. Call it before making an optimiser."""
        is_kept = [name not in names for name in self._weight_names()]
        self.log_rates = nn.Parameter(self.log_rates.detach()[is_kept], self.log_rates.requires_grad)
        self.adapted = [name for name in self.adapted if name not in names]

    def rates(self) -> Weights:
        """α, the inner learning rate of each adapted tensor, by name."""
        return dict(zip(self._weight_names(), self.log_rates.exp(), strict=True))

    def support_outputs(self, weights: Weights, episode: Episodes) -> Tensor:
        """The network's outputs (example, ...) for one episode's support set, with these weights."""
        return self._run_network(weights, episode.support)

    def query_outputs(self, weights: Weights, episode: Episodes) -> Tensor:
        """The network's outputs (example, ...) for one episode's query set, with these weights."""
        if not self.inductive:
            return self._run_network(weights, episode.query)
        n_support = len(episode.support)
        return self._run_network(weights, torch.cat([episode.support, episode.query]), n_support)[n_support:]

    def inner_update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        """One inner step, θ - α ∇θ, from the adapted tensors and their gradients by name. `step` counts from 1.

        An override returns new tensors, and changes none in place. Any further entries that it returns, such as a
        momentum, come back in `weights` at the episode's next step.
        """
        rates = self.rates()
        return {name: weights[name] - rates[name] * gradients[name] for name in gradients}

    def inner_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The scalar that the inner steps descend, from the support's outputs (example, ...): by default `loss`."""
        return guarded(self.loss, outputs, targets)

    def forward(self, episode: Episodes, inner_steps: Sequence[int], n_way: int, loss: Loss | None = None) -> Scores:
        """Score one episode after each of these numbers of inner steps, ascending. Fields are (len(inner_steps),).

        The losses are measured by `loss` if that is given, whatever loss the model learns from.
        """
        outcomes: Iterator[tuple[Tensor | None, Tensor, Tensor]]
        if self.method is None:
            outcomes = ((None, *outputs) for outputs in self.predict(*episode[:3], inner_steps, n_way))
        else:
            outcomes = self._run_method(self.method, episode, inner_steps, n_way)

        scores = []
        for query_loss, support_outputs, query_outputs in outcomes:
            if query_loss is None or loss is not None:
                query_loss = guarded(loss or self.loss, query_outputs, episode.query_labels)
            query_accuracy = _accuracy(query_outputs, episode.query_labels)
            support_accuracy = _accuracy(support_outputs, episode.support_labels)
            if self.method is None or loss is not None or _are_logits(support_outputs, episode.support_labels):
                support_loss = guarded(loss or self.loss, support_outputs, episode.support_labels)
            else:  # only the function knows its support loss
                support_loss = torch.full_like(query_loss, torch.nan)
            scores.append(Scores(query_loss, query_accuracy, support_loss, support_accuracy))
        return Scores(*(torch.stack(field) for field in zip(*scores, strict=True)))

    def predict(
        self, support: Tensor, labels: Tensor, query: Tensor, inner_steps: Sequence[int], n_way: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield support and query outputs (example, ...) after each of these numbers of inner steps, ascending.

        `support` and `query` are one episode's (example, ...), and `labels` are the support's classes or targets.
        `n_way` is 0 for regression. As in any module's call, dropout is on until `eval()` turns it off.
        """
        placeholders = labels[:1].expand(len(query), *labels.shape[1:])  # the queries' labels are unknown
        episode = Episodes(support, labels, query, placeholders)
        if self.method is None:
            return self._inner_loop(episode, inner_steps, n_way)
        return (outcome[1:] for outcome in self._run_method(self.method, episode, inner_steps, n_way))

    def shared_features(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Both sets after the layers that the inner loop leaves alone, which therefore run only once."""
        if self.shared is None:
            return support, query
        with self.statistics.in_force():
            if not self.inductive:
                return run(self.shared, {}, support), run(self.shared, {}, query)
            features = run(self.shared, {}, torch.cat([support, query]), len(support))
        return features.split([len(support), len(query)])

    def _inner_loop(self, episode: Episodes, inner_steps: Sequence[int], n_way: int) -> Iterator[tuple[Tensor, Tensor]]:
        weights, episode = self._start(episode, inner_steps, n_way)

        def support_loss(weights: Weights) -> tuple[Tensor, Tensor]:
            outputs = self.support_outputs(weights, episode)
            return self.inner_loss(outputs, episode.support_labels), outputs

        if 0 in inner_steps:
            yield self.support_outputs(weights, episode), self.query_outputs(weights, episode)
        carried = weights  # and whatever else `inner_update` hands on to its next step
        for step in range(1, max(inner_steps) + 1):
            gradients, support_outputs = grad(support_loss, has_aux=True)(weights)
            if self.first_order:
                gradients = {name: gradient.detach() for name, gradient in gradients.items()}
            carried = self.inner_update(carried, gradients, step)
            weights = {name: carried[name] for name in weights}
            if step in inner_steps:
                yield support_outputs, self.query_outputs(weights, episode)

    def _run_method(
        self, method: Method, episode: Episodes, inner_steps: Sequence[int], n_way: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The function's loss, and the support and query outputs, from one call for each number of steps."""
        weights, episode = self._start(episode, inner_steps, n_way)
        name = getattr(method, "__name__", "Your function")
        for n_steps in inner_steps:
            watched = _Watched(self)
            result = method(watched, dict(weights), episode, n_steps)
            if isinstance(result, Tensor) or len(result) != 2 or result[0].ndim > 0:
                raise ValueError(f"{name} must return two things: the loss as one number, and the query outputs.")
            if n_steps > 0 and (ignored := [each for each in self._own_choices() if each not in watched.used]):
                raise ValueError(
                    f"This {type(self).__name__} has its own `{ignored[0]}`, which {name} never uses. Write that "
                    f"change into {name}, or leave out .using({name}) to run the class's own inner loop."
                )
            seen = self.support_outputs(weights, episode) if watched.seen is None else watched.seen
            yield result[0], seen, result[1]

    def _own_choices(self) -> list[str]:
        """What sets this model's inner loop apart from the plain one, and so must not be passed over."""
        methods = ("inner_update", "inner_loss", "predict")
        overridden = [name for name in methods if getattr(type(self), name) is not getattr(MAML, name)]
        return overridden + ["first_order"] * self.first_order + ["loss"] * (self.loss is not F.cross_entropy)

    def _start(self, episode: Episodes, inner_steps: Sequence[int], n_way: int) -> tuple[Weights, Episodes]:
        """The starting weights, and the episode as the adapted layers get it."""
        if max(inner_steps) > 0 and not self._weight_names():
            raise ValueError(
                f"{type(self.network).__name__} has nothing to adapt: it has no parameters, or all are frozen. "
                "Call requires_grad_() on at least its last layer, before building MAML."
            )
        support, query = self.shared_features(episode.support, episode.query)
        episode = episode._replace(support=support, query=query)
        return self._starting_weights(episode, n_way), episode

    def _weight_names(self) -> list[str]:
        return self.adapted

    def _starting_weights(self, episode: Episodes, n_way: int) -> Weights:
        """θ, the tensors that the inner loop starts from."""
        parameters = dict(self.network.named_parameters())
        return {name: parameters[name] for name in self.adapted}

    def _run_network(self, weights: Weights, examples: Tensor, n_support: int | None = None) -> Tensor:
        with self.statistics.in_force():
            outputs = run(self.network, {name: weights[name] for name in self.adapted}, examples, n_support)
        return outputs.to(torch.promote_types(outputs.dtype, self.log_rates.dtype))  # full precision, after bfloat16


class ProtoMAML(MAML):
    """MAML whose head starts each episode at the class prototypes (Triantafillou et al., 2020).

    `network` returns features, and a logit is a learned temperature times the cosine between a feature and a row of
    the head. The head has no meta-learned weights, so one model serves any number of ways and shots.

    The support's logits have a lower temperature of their own. At the query's, prototypes fit their support set so
    well that its gradient vanishes, and the inner loop would do nothing.
    """

    def __init__(self, network: nn.Module, inner_lr: float, **options: Any):
        super().__init__(network, inner_lr, **options)
        self.log_temperature = nn.Parameter(torch.tensor(_TEMPERATURE).log())
        self.log_inner_temperature = nn.Parameter(torch.tensor(_INNER_TEMPERATURE).log())

    def support_outputs(self, weights: Weights, episode: Episodes) -> Tensor:
        features = super().support_outputs(weights, episode)
        return self.log_inner_temperature.exp() * _cosines(features, weights["head"])

    def query_outputs(self, weights: Weights, episode: Episodes) -> Tensor:
        features = super().query_outputs(weights, episode)
        return self.log_temperature.exp() * _cosines(features, weights["head"])

    def _weight_names(self) -> list[str]:
        return [*self.adapted, "head"]

    def _starting_weights(self, episode: Episodes, n_way: int) -> Weights:
        """The backbone's weights, and a head (n_way, feature) whose rows are the prototypes at unit length."""
        labels = episode.support_labels
        if labels.is_floating_point():
            raise ValueError("ProtoMAML needs class labels for its prototypes. Use MAML for regression.")
        weights = super()._starting_weights(episode, n_way)
        features = F.normalize(super().support_outputs(weights, episode))
        classes = torch.arange(n_way, device=labels.device)
        one_hot = (labels == classes[:, None]).to(features)  # (n_way, image)
        class_sums = (one_hot @ features).to(features)
        return weights | {"head": F.normalize(class_sums)}


class _Watched:
    """A model as a method function gets it. It notes what the function asks for, and its latest support outputs."""

    def __init__(self, model: MAML):
        self._model = model
        self.used: set[str] = set()
        self.seen: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        self.used.add(name)
        return getattr(self._model, name)

    def support_outputs(self, weights: Weights, episode: Episodes) -> Tensor:
        outputs = self._model.support_outputs(weights, episode)
        self.seen = outputs.detach()  # a tensor that outlives torch.func.grad becomes an ordinary one
        return outputs


def guarded(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """`loss(outputs, targets)`, with the mistakes that torch lets pass mended or refused."""
    if targets.is_floating_point():
        one_class = isinstance(loss, nn.CrossEntropyLoss) and outputs.shape[1:] == (1,)
        if loss is F.cross_entropy or one_class:
            raise ValueError(
                "The targets are floats, and the loss is the cross-entropy of class labels. For regression, pass "
                "MAML a loss such as loss=F.mse_loss. For class probabilities, pass loss=nn.CrossEntropyLoss()."
            )
        from_torch = getattr(loss, "__module__", "").startswith("torch.nn.")
        if from_torch and outputs.numel() == targets.numel() and outputs.squeeze().shape == targets.squeeze().shape:
            targets = targets.reshape(outputs.shape)  # torch would broadcast (n, 1) against (n,)
    value = loss(outputs, targets)
    if value.ndim > 0:
        raise ValueError(f"The loss must return one number, and returned {tuple(value.shape)}. Take its mean.")
    return value


def _cosines(features: Tensor, head: Tensor) -> Tensor:
    """(example, n_way), from features (example, feature) and a head (n_way, feature)."""
    return (F.normalize(features) @ F.normalize(head).T).to(features)


def _are_logits(outputs: Tensor, labels: Tensor) -> bool:
    """Whether these are logits (example, n_way, ...) and classes (example, ...)."""
    one_logit_a_class = outputs.ndim > 1 and labels.shape == outputs.shape[:1] + outputs.shape[2:]
    return one_logit_a_class and not labels.is_floating_point()


def _accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    """The percentage right. `argmax` would take a NaN for the largest logit, and so score a broken model at chance."""
    if not _are_logits(outputs, labels):
        return torch.full((), torch.nan, device=outputs.device)
    correct = outputs.argmax(1) == labels
    return torch.where(outputs.isnan().any(), torch.nan, 100 * correct.float().mean())
