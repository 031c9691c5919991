"""What turns positions of the sample plan into batches."""

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from dali_imagenet.pipelines.sharding import Positions

Batch = tuple[Tensor, Tensor, Tensor]
"""Normalised channels-last images (N x 3 x H x W) and labels, on the device; image ids, on the host."""


class Executor(Protocol):
    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]: ...


class Resizing:
    """Makes a new executor for an epoch that has another crop size than the last."""

    def __init__(self, make: Callable[[int], Executor], size_in_epoch: Callable[[int], int]) -> None:
        self._make, self._size_in_epoch = make, size_in_epoch
        self._current = {size_in_epoch(0): make(size_in_epoch(0))}

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        size = self._size_in_epoch(epoch)
        if size not in self._current:
            self._current.clear()  # first, so that two never hold a GPU's memory at once
            self._current[size] = self._make(size)
        return self._current[size].run(epoch, batches)
