"""Loss scaling for loops that call `backward` themselves, as those written for apex's amp do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.precision.fp16_optimizer import FP16_Optimizer
from dali_imagenet.precision.loss_scaler import LossScaler


class AmpOptimizer(FP16_Optimizer):
    """After a plain `loss.backward()` the gradients carry no scale, and must not be divided by one."""

    def __init__(self, optimizer: torch.optim.Optimizer, static_loss_scale: float | None) -> None:
        super().__init__(optimizer, static_loss_scale or 1.0, static_loss_scale is None, verbose=False)
        self.scaler = self.loss_scaler
        self.loss_scaler = self._unit = LossScaler(self.scaler.scale.device, False, 1.0)

    def scaled(self, loss: Tensor) -> Tensor:
        self.loss_scaler = self.scaler
        return super().scaled(loss)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        try:
            return super().step(closure)
        finally:
            self.loss_scaler = self._unit


@contextmanager
def scale_loss(loss: Tensor, optimizer: Any, loss_id: int = 0) -> Iterator[Tensor]:
    """Call `backward` on what this yields. Without a loss scale, that is the loss itself."""
    if not isinstance(optimizer, FP16_Optimizer):
        yield loss
        return
    yield optimizer.scaled(loss)
    optimizer.update_master_grads()
