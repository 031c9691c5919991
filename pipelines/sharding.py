"""Which positions of an epoch a rank takes, and in which batches."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Shard:
    """One rank's view of an epoch of `total` positions."""

    total: int
    batch_size: int
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {self.batch_size}.")
        if not 0 <= self.rank < self.world_size:
            raise UserError(f"Rank {self.rank} does not exist in a world of size {self.world_size}.")

    def _slice_of(self, start: int, count: int) -> Positions:
        first, end = (count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return np.arange(start + first, start + end)

    def _in_batches(self, positions: Positions) -> list[Positions]:
        return [positions[i : i + self.batch_size] for i in range(0, len(positions), self.batch_size)]


@dataclass(frozen=True)
class TrainShard(Shard):
    """Global batch k is a run of consecutive positions. A rank takes its slice, in `accumulate` batches."""

    accumulate: int = 1
    held_global_batch: int | None = None  # then `batch_size` is only the most that a rank takes at once

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accumulate < 1:
            raise UserError(f"accumulate must be at least 1, not {self.accumulate}.")
        if self.held_global_batch is not None and self.held_global_batch < 1:
            raise UserError(f"The global batch size must be at least 1, not {self.held_global_batch}.")
        if self.total < self.world_size:
            raise UserError(
                f"There are fewer training images ({self.total}) than ranks ({self.world_size}). "
                "Start fewer ranks, or add images."
            )

    @property
    def requested_global_batch(self) -> int:
        if self.held_global_batch:
            return max(self.held_global_batch, self.world_size)
        return self.batch_size * self.accumulate * self.world_size

    @property
    def global_batch(self) -> int:
        return min(self.requested_global_batch, self.total)

    def warn_if_short(self) -> None:
        if self.total < self.requested_global_batch and self.rank == 0:
            log.warning(
                "The training set (%d images) is smaller than the global batch (%d): each epoch is one step.",
                self.total,
                self.requested_global_batch,
            )

    def _in_batches(self, positions: Positions) -> list[Positions]:
        """A held batch is split evenly, and as often on every rank: BatchNorm dislikes a small remainder."""
        if not self.held_global_batch:
            return super()._in_batches(positions)
        count = max(self.accumulate, -(-self.global_batch // (self.batch_size * self.world_size)))
        return np.array_split(positions, min(count, len(positions)))

    def step_batch_sizes(self) -> list[int]:
        """The sizes of this rank's batches within one optimizer step."""
        return [len(batch) for batch in self._in_batches(self._slice_of(0, self.global_batch))]

    def __len__(self) -> int:
        return self.total // self.global_batch * len(self.step_batch_sizes())

    def batches(self, start: int = 0) -> Iterator[Positions]:
        for first in range(start, self.total - self.global_batch + 1, self.global_batch):
            yield from self._in_batches(self._slice_of(first, self.global_batch))

    def one_pass(self) -> Positions:
        """Exactly total // world_size positions: the whole batches, then an even share of the rest."""
        usable = self.total - self.total % self.world_size
        step = self.requested_global_batch
        return np.concatenate([self._slice_of(i, min(step, usable - i)) for i in range(0, usable, step)])


@dataclass(frozen=True)
class ValShard(Shard):
    """Every position belongs to exactly one rank. A rank's last batch may be short, or it may have none."""

    def __len__(self) -> int:
        return len(self._in_batches(self.one_pass()))

    def batches(self, start: int = 0) -> Iterator[Positions]:
        yield from self._in_batches(self._slice_of(start, self.total - start))

    def one_pass(self) -> Positions:
        return self._slice_of(0, self.total)
