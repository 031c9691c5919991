"""A run that starts on small images: each epoch's crop size, and how much of the run's compute is spent.

A run is a series of stages, each with one size. An epoch's compute is taken to be its number of pixels. The
stages come from one of two rules:

- FFCV's progressive resizing (--start-crop-size) grows the size in steps of 32 px during a span of the run.
- EfficientTrain++ (--early-crop-sizes; Wang et al., 2024) gives every listed size the same compute, so a
  stage at half the size has four times as many epochs. Its learning rate and RandAugment's magnitude follow
  the compute that is spent, and not the epoch.

Everything is a function of the settings and the epoch, so there is no state to save.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple, Self

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.schedules import progressive_size


class Stage(NamedTuple):
    size: int
    epochs: range  # counted from 0


class Curriculum:
    def __init__(
        self,
        epochs: int,
        crop_size: int,
        start_crop_size: int | None,
        resize_span: Sequence[float],
        early_crop_sizes: Sequence[int],
    ) -> None:
        flags = {
            "--start-crop-size": start_crop_size or 0,
            "--early-crop-sizes": max(early_crop_sizes or [0]),
        }
        for flag, size in flags.items():
            if size > crop_size:
                raise UserError(f"{flag} ({size}) must be at most --crop-size ({crop_size}).")
        if start_crop_size:
            ends = _progressive_ends(epochs, start_crop_size, crop_size, resize_span)
        else:
            ends = _equal_compute_ends(epochs, [*early_crop_sizes, crop_size])
        self.crop_size, self.epochs = crop_size, epochs
        self.stages = _stages(ends)

    @classmethod
    def of(cls, config: Any, crop_size: int | None = None) -> Self:
        """`crop_size` is for a Config that does not have its own yet."""
        last = crop_size or config.crop_size
        return cls(config.epochs, last, config.start_crop_size, config.resize_span, config.early_crop_sizes)

    @property
    def sizes(self) -> set[int]:
        """Every size that the model must take. Validation has the crop size, even if no stage has."""
        return {self.crop_size, *(stage.size for stage in self.stages)}

    def size(self, epoch: int) -> int:
        return next((stage.size for stage in self.stages if epoch in stage.epochs), self.crop_size)

    def compute(self, progress: float) -> float:
        """What the run has cost after `progress` epochs, in epochs at the full crop size."""
        return sum(
            min(max(progress - epochs.start, 0), len(epochs)) * (size / self.crop_size) ** 2
            for size, epochs in self.stages
        )

    def magnitude(self, first: float, last: float, epoch: int) -> float:
        """RandAugment's. It goes from `first` to `last` in steps of about 1, each with the same compute."""
        steps = math.ceil(abs(last - first))
        if steps == 0 or epoch >= self.epochs - 1:
            return last
        spent = self.compute(epoch + 0.5) / self.compute(self.epochs)
        return first + (last - first) * math.floor(spent * (steps + 1)) / steps


def _progressive_ends(epochs: int, first: int, last: int, span: Sequence[float]) -> list[tuple[int, int]]:
    """Each size, with the number of epochs that are finished when it ends."""
    start, end = (round(fraction * epochs) for fraction in span)
    size_in = progressive_size(first, last, start, end)
    ends, finished = [], 0
    while finished < epochs:
        size = size_in(finished)
        finished = bisect_right(range(epochs), size, key=size_in)
        ends.append((size, finished))
    return ends


def _equal_compute_ends(epochs: int, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The same for the other rule. It rounds down, so that the last size has at least one epoch."""
    lengths = list(accumulate(Fraction(1, size**2) for size in sizes))
    return [(size, epochs * length // lengths[-1]) for size, length in zip(sizes, lengths, strict=True)]


def _stages(ends: Sequence[tuple[int, int]]) -> list[Stage]:
    """Neighbours of one size become one stage. A size that a short run has no epoch for is left out."""
    stages: list[Stage] = []
    start = 0
    for size, end in ends:
        if stages and stages[-1].size == size:
            start = stages.pop().epochs.start
        if end > start:
            stages.append(Stage(size, range(start, end)))
        start = end
    return stages
