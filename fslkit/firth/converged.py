"""Linear heads that are fitted to convergence, and so have no learning rate, for many episodes as one batch."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fslkit import devices
from fslkit.datasets.episodes import Episodes
from fslkit.firth import lbfgs
from fslkit.firth.gradients import FIRTH, LogitGradient, Loss, of_one_head
from fslkit.firth.heads import percent_correct
from fslkit.firth.loss import firth_loss, log_det_information

CHUNK = {"cpu": 2_000_000, "cuda": 200_000_000}  # numbers in the support sets that are fitted at once
_MAX_ITERATIONS = 1000
_MAX_SMALL_ITERATIONS = 60


def fit_converged(
    features: Tensor, labels: Tensor, lams: Sequence[float], tol: float = 1e-5, loss: Loss | LogitGradient = FIRTH
) -> tuple[Tensor, Tensor]:
    """Minimise the loss + |W|²/2n for features (episode, n, feature). λ = 0 is scikit-learn's default.

    Returns weights (episode, λ, class, feature), and biases (episode, λ, class, 1), which are not penalised. It works
    along the principal axes of the rows, of which there are at most n, and where the Hessian is nearly diagonal.
    """
    n_rows = features.shape[1]
    centre = features.mean(1, keepdim=True)
    x, axes = _principal_axes((features - centre).to(devices.for_linear_algebra(features.device)))
    x, axes = x.to(features.device), axes.to(features.device)

    # The bias is the weight of one more input, which is always 1 and has no L2 penalty.
    ridge = F.pad(x.new_ones(x.shape[2]), (0, 1))
    x = F.pad(x, (0, 1), value=1.0)

    lam, n_way = x.new_tensor(lams), int(labels.max()) + 1
    gradient_at = _at_logits(LogitGradient.of(loss), labels, lam, n_way)

    def gradient(weights: Tensor) -> Tensor:
        logit_gradient = gradient_at(_times(weights, x.mT))
        return _times(logit_gradient, x).addcmul_(weights, ridge) / n_rows

    start = x.new_zeros(len(x), len(lams), n_way, x.shape[2])
    sum_of_squares = x.square().sum(1)[:, None, None]
    hessian_diagonal = ((1 + lam[:, None, None]) / n_way * sum_of_squares + ridge) / n_rows  # roughly, at the start
    solution = lbfgs.minimise(gradient, start, hessian_diagonal, tol, _MAX_ITERATIONS)

    # Back from the centred principal axes to the features.
    weights = _times(solution[..., :-1], axes)
    biases = solution[..., -1:] - _times(weights, centre.mT)
    return weights, biases


def _at_logits(gradient: LogitGradient, labels: Tensor, lams: Tensor, n_way: int) -> Callable[[Tensor], Tensor]:
    """A function from logits (episode, λ, class, row) to the loss's gradient there."""
    targets = gradient.soft_targets(labels, lams, n_way)
    if targets is None:
        return lambda logits: gradient(logits.mT, labels, lams).mT
    targets = targets.mT.contiguous()
    total = targets.sum(2, keepdim=True)
    return lambda logits: logits.softmax(2).mul_(total).sub_(targets)


def converged_accuracies(episodes: Episodes, lams: Sequence[float], loss: Loss | LogitGradient = FIRTH) -> Tensor:
    """The query accuracy of `fit_converged` in percent, as (episode, λ)."""
    chunk_size = max(1, devices.chunk_limit(CHUNK, episodes.support.device) // episodes.support[0].numel())
    gradient, accuracies = LogitGradient.of(loss), []
    for chunk in in_chunks(episodes, chunk_size):
        weights, biases = fit_converged(chunk.support, chunk.support_labels, lams, loss=gradient)
        logits = _times(weights, chunk.query.mT) + biases  # (episode, λ, class, query)
        accuracies.append(percent_correct(logits.permute(0, 3, 1, 2), chunk.query_labels))
    return torch.cat(accuracies)


def nearest_mean_accuracies(episodes: Episodes) -> Tensor:
    """The query accuracy (episode,) in percent of choosing the class whose support mean is nearest."""
    one_hot = F.one_hot(episodes.support_labels).to(episodes.support).mT  # (episode, class, row)
    prototypes = one_hot @ episodes.support / one_hot.sum(2, keepdim=True)
    distances = torch.cdist(episodes.query, prototypes)
    correct = distances.argmin(2) == episodes.query_labels
    return 100 * correct.float().mean(1)


def fit_small(x: Tensor, labels: Tensor, n_way: int, lam: float | str, loss: Loss = firth_loss) -> Tensor:
    """Fit many small problems, with no L2 and no bias: inputs (trial, row, input) give weights (trial, class, input).

    `lam` is the short form's λ, or "exact" for -½ log det F. At 0, a separable trial has no optimum, and stops where
    its gradient has all but vanished. The weights of the classes sum to zero.
    """
    device = devices.for_linear_algebra(x.device)
    if isinstance(lam, str) and device != x.device:  # every iteration takes a determinant
        return fit_small(x.to(device), labels.to(device), n_way, lam, loss).to(x.device)

    lam_tensor = x.new_tensor(0 if lam == "exact" else lam)

    def of_one_trial(logits: Tensor, x: Tensor, labels: Tensor) -> Tensor:
        """The gradient at the logits. The exact form adds its penalty to the loss at λ = 0."""
        of_loss = of_one_head(loss, logits, labels, lam_tensor)
        if lam != "exact":
            return of_loss
        of_log_det = torch.func.grad(log_det_information)(logits, x, x.new_ones(len(x)))
        return of_loss - of_log_det / 2

    def gradient(weights: Tensor) -> Tensor:
        return torch.vmap(of_one_trial)(x @ weights.mT, x, labels).mT @ x

    start = x.new_zeros(len(x), n_way, x.shape[2])
    hessian_diagonal = x.square().sum(1, keepdim=True) / n_way  # roughly, at the start
    return lbfgs.minimise(gradient, start, hessian_diagonal, tol=1e-5, max_iter=_MAX_SMALL_ITERATIONS)


def in_chunks(episodes: Episodes, chunk_size: int) -> list[Episodes]:
    """A batch of episodes as smaller batches."""
    fields = (field.split(chunk_size) for field in episodes)
    return [Episodes(*chunk) for chunk in zip(*fields, strict=True)]


def _times(left: Tensor, right: Tensor) -> Tensor:
    """(episode, λ, a, b) by (episode, b, c), without a copy of the second for each λ."""
    return torch.bmm(left.flatten(1, 2), right).unflatten(1, left.shape[1:3])


def _principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' coordinates (episode, row, axis), and orthonormal axes (episode, axis, feature) that span the rows."""
    n_rows, n_features = x.shape[1:]
    if n_rows < n_features:  # first move to a basis of the rows' span, where the Gram matrix is small
        basis, coordinates = torch.linalg.qr(x.mT)
        x, axes = _principal_axes(coordinates.mT)
        return x, axes @ basis.mT
    gram = x.mT @ x
    axes = torch.linalg.eigh(gram).eigenvectors
    return x @ axes, axes.mT
