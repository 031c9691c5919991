"""One pass over a loader, for training or validation, and its running figures."""

import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.parallel.world import World
from dali_imagenet.stages import Stages, pool_shares
from dali_imagenet.task import StepResult

TIMINGS = ("images_per_s", "data_share", "compute_share", "communication_share")


class Phase:
    """`name` is "train" or "val". `batch` and `result` are the latest; `figures` is filled in at the end."""

    result: StepResult

    def __init__(self, name: str, batches: int, device: torch.device) -> None:
        self.name = name
        self.batches = batches
        self.batches_done = 0
        self.samples = 0
        self.batch: Any = None
        self.figures: dict[str, float] = {}
        self.stages = Stages(device)
        self._sums: dict[str, Tensor] = {}
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def add(self, batch: Any, result: StepResult) -> None:
        """The sums stay on the device, in float64: float32 would drift over a million images."""
        self.batch, self.result = batch, result
        self.batches_done += 1
        self.samples += result.samples
        for name, value in {"loss": result.loss.detach() * result.samples, **result.sums}.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros((), dtype=torch.float64, device=value.device)
            self._sums[name] += value.detach()

    def means(self) -> dict[str, float]:
        """This rank's means so far. It makes the host wait for the device."""
        return {name: total.item() / self.samples for name, total in self._sums.items()}

    def finish(self, world: World) -> None:
        """Pool the sums of all ranks, including any that had no batch."""
        sums = {name: total.item() for name, total in self._sums.items()}
        counts, seconds, shares, rank_sums = zip(
            *world.gather((self.samples, self.seconds, self.stages.finish(), sums)), strict=True
        )
        pooled: Counter[str] = Counter()
        for one_ranks_sums in rank_sums:
            pooled.update(one_ranks_sums)
        samples = sum(counts)
        self.figures = {
            **{name: total / samples for name, total in pooled.items()},
            "samples": samples,
            "images_per_s": samples / max(seconds),
            **pool_shares(shares),
        }
        self.batch = None
