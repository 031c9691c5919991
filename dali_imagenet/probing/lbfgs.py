"""L-BFGS for a convex objective whose every evaluation reads a whole dataset.

`torch.optim.LBFGS` takes no preconditioner, spends several evaluations on growing its first step, and has one
tolerance for both the loss and the step, which stops it early on a sum over many images.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY = 10
_MAX_SHORTENINGS = 8  # then rounding hides any further gain
_SUFFICIENT_DECREASE = 1e-4  # Armijo's condition
_TOLERANCE = 1e-5  # it ends when a step promises less than this share of the objective

Objective = Callable[[Tensor], tuple[float, Tensor, Tensor]]
"""From a point to the value, the gradient, and an estimate of the Hessian's diagonal."""


def minimize(objective: Objective, point: Tensor, max_iterations: int) -> Tensor:
    value, gradient, diagonal = objective(point)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_HISTORY)  # steps, and their changes of the gradient
    for _ in range(max_iterations):
        step = -_times_inverse_hessian(gradient, diagonal, history)
        if not -_dot(step, gradient) > _TOLERANCE * value:
            break
        for _ in range(_MAX_SHORTENINGS):
            new_value, new_gradient, diagonal = objective(point + step)
            slope = _dot(step, gradient)
            if new_value <= value + _SUFFICIENT_DECREASE * slope:
                break
            step *= max(0.1, -slope / (2 * (new_value - value - slope)))  # to the lowest point of a parabola
        else:
            break
        if _dot(step, new_gradient - gradient) > 0:
            history.append((step, new_gradient - gradient))
        point, value, gradient = point + step, new_value, new_gradient
    return point


def _times_inverse_hessian(vector: Tensor, diagonal: Tensor, history: deque[tuple[Tensor, Tensor]]) -> Tensor:
    """The two-loop recursion (Nocedal, 1980)."""
    vector, factors = vector.clone(), []
    for step, change in reversed(history):
        factors.append(_dot(step, vector) / _dot(step, change))
        vector.sub_(change, alpha=factors[-1])
    vector /= diagonal
    if history:
        step, change = history[-1]
        vector *= _dot(step, change) / _dot(change, change / diagonal)
    for (step, change), factor in zip(history, reversed(factors), strict=True):
        vector.add_(step, alpha=factor - _dot(change, vector) / _dot(step, change))
    return vector


def _dot(first: Tensor, second: Tensor) -> float:
    return torch.dot(first.flatten(), second.flatten()).item()
