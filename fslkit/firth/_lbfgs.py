"""L-BFGS for a batch of independent problems. torch's own would give the whole batch one curvature and one step."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

HISTORY = 8


def minimise(
    gradient_at: Callable[[Tensor], Tensor], start: Tensor, curvature: Tensor, tol: float, max_iter: int
) -> Tensor:
    """Go from `start` (..., a, b) until no entry of a problem's gradient exceeds `tol`.

    `curvature` guesses the Hessian's diagonal. Each iteration tries one step. A problem whose step overshoots stays
    where it is, keeps what it learned of its curvature, and tries half as far next time.
    """
    point, gradient = start, gradient_at(start)
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=HISTORY)
    reach = scale = torch.ones_like(_dot(start, start))
    for _ in range(max_iter):
        active = gradient.abs().amax((-2, -1), keepdim=True) > tol
        if not active.any():
            break
        direction, shares = -gradient, []
        for step, change, inverse in reversed(pairs):
            shares.append(inverse * _dot(step, direction))
            direction.addcmul_(change, shares[-1], value=-1)
        direction *= scale / curvature
        for step, change, inverse in pairs:
            direction.addcmul_(step, shares.pop() - inverse * _dot(change, direction))

        step = direction * (reach * active)
        change = gradient_at(point + step) - gradient
        bend = _dot(step, change)
        convex = bend > torch.finfo(bend.dtype).tiny ** 0.5
        pairs.append((step, change, torch.where(convex, 1 / bend, 0)))
        scale = torch.where(convex, bend / _dot(change, change / curvature), scale)
        taken = bend <= -1.8 * _dot(step, gradient)  # on a parabola, 1 lands on the bottom and 2 gains nothing
        point, gradient = point.addcmul(step, taken.to(step)), gradient.addcmul(change, taken.to(step))
        reach = torch.where(taken, 1, reach / 2)
    return point


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((-2, -1), keepdim=True)
