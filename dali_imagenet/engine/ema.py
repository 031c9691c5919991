"""An exponential moving average of a model's weights and statistics."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from dali_imagenet.precision.modes import Precision


class ModelEma:
    """Kept in fp32. It equals the weights up to its first update, and until the epoch `start`."""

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
        """After the optimizer's step number `step`, from 1. `blend` stands in for the method of that name."""
        if (step - 1) % self._every == 0:
            (blend or self.blend)(step == 1 or progress < self._start)

    @torch.no_grad()
    def blend(self, follows: bool) -> None:
        """Move towards the weights, or with `follows`, all the way."""
        current = self._precision.weights()
        averaged = [key for key, tensor in self.weights.items() if tensor.is_floating_point() and not follows]
        if copied := list(self.weights.keys() - averaged):
            torch._foreach_copy_([self.weights[key] for key in copied], [current[key] for key in copied])
        if averaged:
            own = [self.weights[key] for key in averaged]
            # Not lerp, which would turn an attention mask's infinities into NaN.
            torch._foreach_mul_(own, self._decay)
            torch._foreach_add_(own, [current[key] for key in averaged], alpha=1 - self._decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        own = _copy(self._precision.weights())
        self._precision.load_weights(self.weights)
        try:
            yield
        finally:
            self._precision.load_weights(own)


def _copy(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.detach().clone() for key, tensor in weights.items()}
