"""The host's time for a step on a GPU: what it takes to issue the work, without any wait for its result."""

import time
from statistics import median

import torch

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer


class HostClock(Hook):
    """The GPU is drained after each step and before each read, and the clock stands still meanwhile."""

    def __init__(self) -> None:
        self._steps: list[float] = []
        self._started = time.perf_counter()

    def drain(self) -> None:
        stopped = time.perf_counter()
        torch.cuda.synchronize()
        self._started += time.perf_counter() - stopped

    def end_step(self) -> None:
        self._steps.append(time.perf_counter() - self._started)
        torch.cuda.synchronize()
        self._started = time.perf_counter()

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        self.end_step()

    def milliseconds(self) -> float:
        return 1000 * median(self._steps)
