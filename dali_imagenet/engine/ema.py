"""An exponential moving average (EMA) of a model's weights and buffers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from dali_imagenet.precision.modes import Precision


class ModelEma:
    """An fp32 EMA, updated once in `every` steps.

    The first update, and every update before epoch `start`, copies the weights instead of averaging.
    """

    def __init__(self, decay: float, every: int = 1, start: float = 0.0) -> None:
        self._decay, self._every, self._start = decay, every, start
        self.weights: dict[str, Tensor] = {}

    def attach(self, precision: Precision) -> None:
        self._precision = precision
        self.weights = _copy(precision.weights())

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for key, tensor in self.weights.items():
            tensor.copy_(weights[key])

    def update(self, step: int, progress: float, blend: Callable[[bool], None] | None = None) -> None:
        """Call after each optimizer step, counted from 1. A given `blend` replaces `self.blend`."""
        if (step - 1) % self._every == 0:
            blend = blend or self.blend
            blend(step == 1 or progress < self._start)

    @torch.no_grad()
    def blend(self, copy_only: bool) -> None:
        """Move the EMA towards the model's weights. With `copy_only`, set it equal to them."""
        current = self._precision.weights()
        floating = [key for key, tensor in self.weights.items() if tensor.is_floating_point()]
        averaged = [] if copy_only else floating
        if copied := list(self.weights.keys() - averaged):
            torch._foreach_copy_([self.weights[key] for key in copied], [current[key] for key in copied])
        if averaged:
            averages = [self.weights[key] for key in averaged]
            # Not lerp, which would turn an attention mask's infinities into NaN.
            torch._foreach_mul_(averages, self._decay)
            torch._foreach_add_(averages, [current[key] for key in averaged], alpha=1 - self._decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the EMA weights for the duration of the block."""
        original = _copy(self._precision.weights())
        self._precision.load_weights(self.weights)
        try:
            yield
        finally:
            self._precision.load_weights(original)


def _copy(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.detach().clone() for key, tensor in weights.items()}
