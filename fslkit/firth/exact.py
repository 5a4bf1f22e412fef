"""The exact form: the log-likelihood plus ½ log det F, and its maximum, free or with one coefficient held.

Inputs are (row, input), with independent columns, and counts are (row, class). The first class's logit is pinned to 0,
so the parameters are the weights (class - 1, input) of the others, flattened.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

HISTORY = 10  # curvature pairs that L-BFGS remembers
_LONGEST_STEP = 5.0  # in any weight; the inputs have mean square 1
_SUFFICIENT_GAIN = 1e-4  # Armijo's share of the gain that the slope promises
_ROUNDING = 1e-12  # a relative loss this small is no loss
_MAX_HALVINGS = 30


class Point(NamedTuple):
    """The penalised log-likelihood at some parameters."""

    parameters: NDArray  # (parameter,)
    value: float
    score: NDArray  # its gradient (parameter,)
    covariance: NDArray  # F⁻¹ (parameter, parameter)


class Maximum(NamedTuple):
    point: Point
    n_iter: int
    converged: bool


def evaluate(parameters: NDArray, inputs: NDArray, counts: NDArray) -> Point:
    """The value is -∞ where the probabilities are so extreme that F is singular in floating point."""
    n_rows, n_inputs = inputs.shape
    totals = counts.sum(1, keepdims=True)
    logits = np.zeros(counts.shape)
    logits[:, 1:] = inputs @ parameters.reshape(-1, n_inputs).T
    log_p = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    p = np.exp(log_p[:, 1:])

    # F = Σ_i n_i (diag p_i - p_i p_iᵀ) ⊗ x_i x_iᵀ
    x = np.sqrt(totals) * inputs
    p_x = (p[:, :, None] * x[:, None]).reshape(n_rows, -1)
    blocks = [slice(start, start + n_inputs) for start in range(0, len(parameters), n_inputs)]
    information = -(p_x.T @ p_x)
    for block in blocks:
        information[block, block] += x.T @ p_x[:, block]
    factor, singular = lapack.dpotrf(information.T, lower=True, overwrite_a=True)
    if singular:
        return Point(parameters, -np.inf, np.zeros_like(parameters), np.zeros_like(information))
    half_log_det = np.log(factor.diagonal()).sum()
    lower_half, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
    covariance = lower_half + np.tril(lower_half, -1).T

    # With Q_i[a, b] = n_i x_iᵀ F⁻¹[a, b] x_i, the penalty's slope in p_i is ½ diag Q_i - Q_i p_i.
    diagonal_of_q = np.stack([np.einsum("ij,ij->i", x @ covariance[block, block], x) for block in blocks], 1)
    q_p = np.einsum("iaj,ij->ia", (p_x @ covariance).reshape(n_rows, -1, n_inputs), x)
    slope = diagonal_of_q / 2 - q_p
    penalty_gradient = p * (slope - (p * slope).sum(1, keepdims=True))  # through the softmax, to the logits

    score = (counts[:, 1:] - totals * p + penalty_gradient).T @ inputs
    return Point(parameters, (counts * log_p).sum() + half_log_det, score.ravel(), covariance)


def maximise(
    start: NDArray, inputs: NDArray, counts: NDArray, tol: float, max_iter: int, held: NDArray | None = None
) -> Maximum:
    """Climb from `start` until no entry of the score exceeds `tol` for each observation.

    Given `held` (parameter,), the product `held @ parameters` stays as it starts. The method is Fisher scoring, with
    L-BFGS to learn the penalty's own curvature, which F leaves out.
    """
    point = evaluate(start, inputs, counts)
    if point.value == -np.inf:
        return Maximum(point, 0, converged=False)
    history: deque[tuple[NDArray, NDArray]] = deque(maxlen=HISTORY)

    def free_part(score: NDArray) -> NDArray:
        return score if held is None else score - held * (held @ score) / (held @ held)

    for n_iter in range(max_iter + 1):
        score = free_part(point.score)
        if np.abs(score).max() <= tol * counts.sum():
            return Maximum(point, n_iter, converged=True)
        if n_iter == max_iter:
            break
        direction = free_part(_direction(score, _given(point.covariance, held), history))
        higher = _line_search(point, direction, inputs, counts)
        if higher is None:
            break
        s, y = higher.parameters - point.parameters, score - free_part(higher.score)
        if s @ y > 0:
            history.append((s, y))
        else:  # the penalty is not concave everywhere
            history.clear()
        point = higher
    return Maximum(point, n_iter, converged=False)


def _given(covariance: NDArray, held: NDArray | None) -> NDArray:
    """The covariance of the parameters, given `held @ parameters`."""
    if held is None:
        return covariance
    along = covariance @ held
    return covariance - np.outer(along, along) / (held @ along)


def _direction(score: NDArray, covariance: NDArray, history: Sequence[tuple[NDArray, NDArray]]) -> NDArray:
    """L-BFGS's two-loop recursion, from a multiple of F⁻¹. Each pair is a step s, and the fall y of the score."""
    alphas = []
    for s, y in reversed(history):
        alphas.append(s @ score / (s @ y))
        score = score - alphas[-1] * y
    direction = covariance @ score
    if history:
        s, y = history[-1]
        direction *= s @ y / (y @ covariance @ y)
    for (s, y), alpha in zip(history, reversed(alphas), strict=True):
        direction += s * (alpha - y @ direction / (s @ y))
    return direction


def _line_search(point: Point, direction: NDArray, inputs: NDArray, counts: NDArray) -> Point | None:
    """Halve the step until it gains enough."""
    step = direction * _LONGEST_STEP / max(_LONGEST_STEP, np.abs(direction).max())
    for _ in range(_MAX_HALVINGS):
        tried = evaluate(point.parameters + step, inputs, counts)
        if tried.value - point.value >= _SUFFICIENT_GAIN * (point.score @ step) - _ROUNDING * abs(point.value):
            return tried
        step = step / 2
    return None
