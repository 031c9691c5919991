"""Running statistics under a loss scale. Skipping a step protects the weights, but not these."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

_STATISTICS = ("running_mean", "running_var")


class StatisticsGuard:
    """Takes back a step's updates if any made a statistic infinite or NaN. The host reads nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [m for m in model.modules() if isinstance(m, _NormBase) and m.running_mean is not None]
        self._live: list[Tensor] = []
        self._views: list[Tensor] = []

    @torch.no_grad()
    def remember(self) -> None:
        self._live = [getattr(layer, name) for layer in self._layers for name in _STATISTICS]
        if not self._live:
            return
        if not self._views:
            self._before = torch.cat(self._live)
            self._views = list(self._before.split([len(tensor) for tensor in self._live]))
        torch.cat(self._live, out=self._before)

    @torch.no_grad()
    def undo_overflow(self) -> None:
        if self._live:
            now = torch.cat(self._live)
            torch.where(now.isfinite().all(), now, self._before, out=self._before)
            torch._foreach_copy_(self._live, self._views)
