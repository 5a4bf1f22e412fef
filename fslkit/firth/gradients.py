"""The gradient at the logits of any loss(logits, labels, lam), for a batch of heads. The heads need no more of a loss.

The loss is written for one head: logits (row, class), labels (row,) and λ, a tensor of no axes, give a mean over rows.
Every gradient here is that of the sum over rows.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Self

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fslkit.firth.loss import firth_loss

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
_aten = torch.ops.aten


class LogitGradient:
    """Traces the gradient of `loss` once for each shape, since autograd would take longer than the rest of a step."""

    def __init__(self, loss: Loss):
        self._of_one_head = partial(of_one_head, loss)
        self._gradients: dict[Hashable, fx.GraphModule] = {}
        self._targets: dict[Hashable, fx.GraphModule | None] = {}

    @classmethod
    def of(cls, loss: "Loss | Self") -> Self:
        """The fits take either a loss, or an instance whose traces they then share."""
        return loss if isinstance(loss, cls) else cls(loss)

    def __call__(self, logits: Tensor, labels: Tensor, lams: Tensor) -> Tensor:
        """At logits (episode, λ, row, class), for labels (episode, row) and lams (λ,). It has the logits' shape."""
        logits = logits.contiguous()
        key = logits.shape, logits.dtype, logits.device
        if key not in self._gradients:
            of_each_lam = torch.vmap(self._of_one_head, in_dims=(0, None, 0))
            of_each_episode = torch.vmap(of_each_lam, in_dims=(0, 0, None))
            self._gradients[key] = _traced(of_each_episode, logits, labels, lams)
        return self._gradients[key](logits, labels, lams)

    def soft_targets(self, labels: Tensor, lams: Tensor, n_way: int) -> Tensor | None:
        """A shortcut for a loss that is -Σ_j t_j log p_j in each row, as Firth's is. None for any other loss.

        It returns the targets t (batch, λ, row, class) for labels (batch, row). They do not depend on the logits, so
        they can be computed ahead of the fit. The gradient is then p Σ_j t_j - t.
        """
        shape = labels.shape[1], n_way
        labels, cpu_lams = labels.cpu(), lams.cpu()
        key = shape, lams.dtype
        if key not in self._targets:
            gradient = _traced(self._of_one_head, cpu_lams.new_zeros(shape), labels[0], cpu_lams[0])
            self._targets[key] = _cut_at_log_softmax(gradient)
        at_log_p = self._targets[key]
        if at_log_p is None:
            return None
        of_each_lam = torch.vmap(partial(at_log_p, None), in_dims=(None, 0))
        return -torch.vmap(of_each_lam, in_dims=(0, None))(labels, cpu_lams).to(lams.device)


def of_one_head(loss: Loss, logits: Tensor, labels: Tensor, lam: Tensor) -> Tensor:
    """The gradient (row, class), by autograd."""
    mean, backward, *_ = torch.func.vjp(lambda logits: loss(logits, labels, lam), logits)
    (gradient,) = backward(torch.full((), len(labels), dtype=mean.dtype, device=mean.device))
    return gradient


def _traced(function: Callable[..., Tensor], *examples: Tensor) -> fx.GraphModule:
    """The tensor operations that lead to a function's result."""
    try:
        traced = make_fx(lambda logits, labels, lam: function(logits, labels, lam))(*examples)
    except (RuntimeError, TypeError) as error:
        error.add_note(
            "The loss runs for many heads at once, so logits, labels and lam are all tensors. It must return one "
            "number, and cannot turn a tensor into a Python number or test it with `if`. Use torch.where for that."
        )
        raise
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def _cut_at_log_softmax(gradient: fx.GraphModule) -> fx.GraphModule | None:
    """Turn a traced gradient at the logits into that at log p, if the latter does not depend on the logits."""
    logits, *_, output = gradient.graph.nodes
    (last,) = output.all_input_nodes
    if last.target != _aten._log_softmax_backward_data.default:
        return None
    at_log_p, log_p, axis, _ = last.args
    if axis not in (1, -1) or log_p.args[:1] != (logits,):
        return None

    output.replace_input_with(last, at_log_p)
    gradient.graph.eliminate_dead_code()
    gradient.recompile()
    is_linear_in_log_p = not logits.users
    return gradient if is_linear_in_log_p else None


FIRTH = LogitGradient(firth_loss)  # the fits' default, which keeps its traces from call to call
