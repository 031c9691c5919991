"""Weibull fits to the largest distances of many classes at once, as libMR's `fit_high` makes them."""

from typing import NamedTuple

import torch
from torch import Tensor

_TRANSLATION = 10_000.0  # libMR moves a tail so that it starts here
_LOG_SHAPES, _BISECTIONS = (-5.0, 45.0), 60
_SAME = 1e-6  # distances that differ by less than this share are taken as equal


class Weibulls(NamedTuple):
    """One for each class. A shape of infinity is a step at `smallest`, and a class with no tail has NaN."""

    smallest: Tensor
    shape: Tensor
    log_scale: Tensor  # of the translated distances, over the translation

    def cdf(self, classes: Tensor, distances: Tensor) -> Tensor:
        smallest, shape, log_scale = (values[classes] for values in self)
        smooth = -torch.expm1(-torch.exp(shape * (_logs(distances, smallest) - log_scale)))
        step = distances > smallest + _SAME * (1 + smallest)
        return torch.where(shape.isinf(), step, smooth).nan_to_num(0)


def fit_high(tails: Tensor) -> Weibulls:
    """By maximum likelihood. A row holds a class's distances in float64, filled up with -inf."""
    is_there = tails.isfinite()
    count, largest = is_there.sum(1), tails.amax(1)
    smallest = tails.where(is_there, torch.inf).amin(1).where(count > 0, torch.nan)
    highest = _logs(largest, smallest)
    # From the largest down, so that no power overflows: libMR's translation makes shapes of thousands.
    logs = (_logs(tails, smallest[:, None]) - highest[:, None]).where(is_there, 0)
    low, high = (torch.full_like(smallest, bound) for bound in _LOG_SHAPES)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        shape = middle.exp()
        powers = (shape[:, None] * logs).exp() * is_there
        is_too_steep = (powers * logs).sum(1) / powers.sum(1) - logs.sum(1) / count > 1 / shape
        low, high = low.where(is_too_steep, middle), middle.where(is_too_steep, high)
    log_scale = highest + (powers.sum(1) / count).log() / shape
    is_step = largest - smallest <= _SAME * (1 + smallest)
    return Weibulls(smallest, shape.masked_fill(is_step, torch.inf).where(count > 0, torch.nan), log_scale)


def _logs(distances: Tensor, smallest: Tensor) -> Tensor:
    return ((distances - smallest) / _TRANSLATION).clamp(min=-1).log1p()
