"""Controls: fits that ask whether a gain comes from less bias, or from something that Firth's penalty also changes."""

from dataclasses import replace

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from fslkit.datasets.episodes import Episodes
from fslkit.firth.converged import converged_accuracies, nearest_mean_accuracies
from fslkit.firth.gradients import FIRTH, LogitGradient, Loss
from fslkit.firth.heads import Fit, Head, accuracies

# At λ = 1, Firth's penalty doubles the size of SGD's steps.
_FROM_RANDOM = {
    "no penalty": Fit(),
    "Firth": Fit(lam=1),
    "no penalty, learning rate × 2": Fit(lr_factor=2),
    "Firth, learning rate / 2": Fit(lam=1, lr_factor=0.5),
}
_FROM_ZERO = {"zero start": Fit(), "zero start, Firth": Fit(lam=1)}
_WITHOUT_SGD = ["converged linear", "converged linear, Firth", "LogisticRegression", "nearest class mean"]


def control_names(head: Head) -> list[str]:
    """The columns of `control_accuracies`. The first is the head with no penalty."""
    return [*_FROM_RANDOM, *([] if head.cosine else _FROM_ZERO), *_WITHOUT_SGD]


def control_accuracies(
    head: Head, episodes: Episodes, generator: torch.Generator, loss: Loss | LogitGradient = FIRTH
) -> Tensor:
    """Query accuracy in percent as (episode, control), on the CPU."""
    seed = int(torch.randint(2**62, (), generator=generator))  # both starts get the same batches

    def by_sgd(head: Head, fits: dict[str, Fit]) -> Tensor:
        return accuracies(head, episodes, list(fits.values()), torch.Generator().manual_seed(seed), loss)

    columns = [by_sgd(head, _FROM_RANDOM)]
    if not head.cosine:  # a cosine has no value at zero
        columns.append(by_sgd(replace(head, zero_start=True), _FROM_ZERO))
    columns += [
        converged_accuracies(episodes, [0, 1], loss),
        _scikit_learn(episodes),
        nearest_mean_accuracies(episodes),
    ]
    return torch.column_stack([column.cpu() for column in columns])


def _scikit_learn(episodes: Episodes) -> Tensor:
    shares = [
        LogisticRegression(max_iter=1000).fit(support, support_labels).score(query, query_labels)
        for support, support_labels, query, query_labels in episodes.to("cpu").unbind()
    ]
    return 100 * torch.tensor(shares)
