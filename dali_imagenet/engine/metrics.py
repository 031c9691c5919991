"""One pass over a loader, for training or validation, and its running figures."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.distributed.world import World
from dali_imagenet.engine.task import StepResult
from dali_imagenet.engine.timer import HOST, StepTimer, pool_shares

TIMINGS = ("images_per_s", "data_share", "compute_share", "communication_share", "host_share")
_WITH_LOSS = "samples with a loss"


class Phase:
    """`name` is "train" or "val". `batch` and `result` are the latest; `figures` is filled in at the end."""

    _result: StepResult

    def __init__(self, name: str, batches: int, device: torch.device, skips_overflows: bool = False) -> None:
        self.name = name
        self.batches = batches
        self.batches_done = 0
        self.samples = 0
        self.batch: Any = None
        self.figures: dict[str, float] = {}
        self.timer = StepTimer(device)
        self.shares: dict[str, float] = {}  # of this rank's time, by stage
        self.is_abandoned = False  # a hook's way to end validation early; at the end, true for all ranks
        self.uses_ema = False  # an epoch's second validation, of the moving average
        self._device, self._skips_overflows = device, skips_overflows
        self._sums: dict[str, Tensor] = {}
        self.is_result_borrowed = False  # from a CUDA graph, whose next replay overwrites it
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def result(self) -> StepResult:
        if self.is_result_borrowed:  # copied only if a hook asks, which may want to keep it
            self.result = self._result.cloned()
        return self._result

    @result.setter
    def result(self, result: StepResult) -> None:
        self._result, self.is_result_borrowed = result, False

    def add(self, batch: Any, result: StepResult) -> None:
        """Count a batch, on the host. `accumulate` is the device's part."""
        self.batch, self.result = batch, result
        self.batches_done += 1
        self.samples += result.samples

    def accumulate_in(self, sums: dict[str, Tensor]) -> None:
        """Keep the sums in an earlier phase's tensors, whose addresses a CUDA graph holds."""
        for total in sums.values():
            total.zero_()
        own, self._sums = self._sums, sums
        self._add_sums(own)

    def accumulate(self, result: StepResult) -> None:
        """The sums stay on the device, in float64: float32 would drift over a million images."""
        loss = result.loss.detach() * result.samples
        sums = {"loss": loss, **result.sums}
        if self._skips_overflows:  # or one such batch would make the epoch's loss NaN
            is_finite = loss.isfinite()
            sums |= {"loss": loss.where(is_finite, 0), _WITH_LOSS: is_finite * result.samples}
        self._add_sums(sums)

    def means(self) -> dict[str, float]:
        """This rank's means so far. It makes the host wait for the device."""
        return _means(self.totals())

    def totals(self) -> dict[str, float]:
        """This rank's sums so far. It makes the host wait for the device."""
        sums = {name: total.item() for name, total in self._sums.items()}
        return {**sums, _WITH_LOSS: sums.get(_WITH_LOSS, self.samples), "samples": self.samples}

    def resume(self, batches_done: int, seconds: float, totals: Iterable[Mapping[str, float]]) -> None:
        self.batches_done = batches_done
        self._started -= seconds
        sums = _pooled(totals)
        self.samples = int(sums.pop("samples", 0))
        if not self._skips_overflows:
            sums.pop(_WITH_LOSS, None)
        self._add_sums(
            {
                name: torch.tensor(total, dtype=torch.float64, device=self._device)
                for name, total in sums.items()
            }
        )

    def finish(self, world: World) -> None:
        """Pool the sums of all ranks, including any that had no batch."""
        self.shares = ({HOST: 0.0} if self._device.type == "cuda" else {}) | self.timer.finish()
        totals, seconds, shares, abandoned = zip(
            *world.gather((self.totals(), self.seconds, self.shares, self.is_abandoned)), strict=True
        )
        pooled = _pooled(totals)
        self.is_abandoned = any(abandoned)
        self.figures = {
            **_means(pooled),
            "samples": pooled["samples"],
            "images_per_s": pooled["samples"] / max(seconds),
            **pool_shares(shares),
        }
        self.batch = None

    def _add_sums(self, sums: Mapping[str, Tensor]) -> None:
        for name, value in sums.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros((), dtype=torch.float64, device=value.device)
            self._sums[name] += value.detach()


def _pooled(totals: Iterable[Mapping[str, float]]) -> dict[str, float]:
    pooled: dict[str, float] = {}
    for one_ranks in totals:
        for name, total in one_ranks.items():
            pooled[name] = pooled.get(name, 0) + total
    return pooled


def _means(totals: Mapping[str, float]) -> dict[str, float]:
    counts = {name: totals[_WITH_LOSS if name == "loss" else "samples"] for name in totals}
    names = [name for name in totals if name not in (_WITH_LOSS, "samples")]
    return {name: totals[name] / counts[name] if counts[name] else math.nan for name in names}
