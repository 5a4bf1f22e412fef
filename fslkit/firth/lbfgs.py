"""L-BFGS for a batch of independent problems. torch's own would give the whole batch one curvature and one step."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

HISTORY = 8  # curvature pairs that are remembered

# The line search accepts a step s if sᵀy ≤ this times -sᵀg. On a parabola, 1 lands on the minimum and 2 gains nothing.
_LARGEST_OVERSHOOT = 1.8


class _CurvaturePair(NamedTuple):
    s: Tensor  # a step
    y: Tensor  # the change in the gradient over that step
    rho: Tensor  # 1 / sᵀy, or 0 where the pair is to be ignored


def minimise(
    gradient_at: Callable[[Tensor], Tensor], start: Tensor, curvature: Tensor, tol: float, max_iter: int
) -> Tensor:
    """Go from `start` (..., a, b) until no entry of a problem's gradient exceeds `tol`.

    `curvature` estimates the Hessian's diagonal, and serves as a preconditioner. The backtracking line search tries one
    step in each iteration. A problem whose step overshoots stays where it is, keeps the curvature pair, and halves its
    step size. If any problem is unfinished after `max_iter` iterations, it warns once.
    """
    point = start
    gradient = gradient_at(start)
    history: deque[_CurvaturePair] = deque(maxlen=HISTORY)
    step_size = torch.ones_like(_dot(start, start))  # each problem has its own
    gamma = step_size  # scales the first estimate of the inverse Hessian, γ / curvature

    for _ in range(max_iter):
        unconverged = gradient.abs().amax((-2, -1), keepdim=True) > tol
        if not unconverged.any():
            return point

        # Try a step.
        direction = _search_direction(gradient, history, gamma / curvature)
        s = direction * (step_size * unconverged)
        y = gradient_at(point + s) - gradient

        # Learn from it, wherever the curvature condition sᵀy > 0 holds.
        s_dot_y = _dot(s, y)
        convex = s_dot_y > torch.finfo(s_dot_y.dtype).tiny ** 0.5
        history.append(_CurvaturePair(s, y, rho=torch.where(convex, 1 / s_dot_y, 0)))
        gamma = torch.where(convex, s_dot_y / _dot(y, y / curvature), gamma)

        # Take it, or backtrack.
        accepted = s_dot_y <= -_LARGEST_OVERSHOOT * _dot(s, gradient)
        point = point.addcmul(s, accepted.to(s))
        gradient = gradient.addcmul(y, accepted.to(s))
        step_size = torch.where(accepted, 1, step_size / 2)

    unfinished = ~(gradient.abs().amax((-2, -1)) <= tol)
    if unfinished.any():
        message = (
            f"{int(unfinished.sum()):,} of {unfinished.numel():,} fits had not converged after {max_iter} iterations."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return point


def _search_direction(gradient: Tensor, history: Sequence[_CurvaturePair], inverse_diagonal: Tensor) -> Tensor:
    """-H⁻¹g by the two-loop recursion, where H is the Hessian that the pairs imply."""
    direction = -gradient
    alphas = []
    for s, y, rho in reversed(history):
        alpha = rho * _dot(s, direction)
        direction.addcmul_(y, alpha, value=-1)
        alphas.append(alpha)
    direction *= inverse_diagonal
    for (s, y, rho), alpha in zip(history, reversed(alphas), strict=True):
        beta = rho * _dot(y, direction)
        direction.addcmul_(s, alpha - beta)
    return direction


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """Each problem's inner product: (..., a, b) to (..., 1, 1)."""
    return (left * right).sum((-2, -1), keepdim=True)
