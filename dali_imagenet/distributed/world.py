"""The ranks of a job, and the small host-side messages between them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch.distributed as dist

from dali_imagenet.utils.errors import UserError

T = TypeVar("T")


class SharedError(UserError):
    """A user error that every rank has raised at the same point."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    group: Any = None  # carries this class's messages; None is the default group

    @classmethod
    def current(cls) -> Self:
        grouped = dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if grouped else cls()

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def looks_at_its_disk(self) -> bool:
        """One rank of each node does, and the leader always."""
        return self.local_rank == 0 or self.is_leader

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return self._exchange(value, None)

    def gather_at(self, value: T, wants: bool) -> list[T]:
        """For large values: the ranks that do not want them get none."""
        gathered: list[Any] = [value]
        for rank, is_wanted in enumerate(self.gather(wants)):
            if is_wanted and self.size > 1:
                received: Any = [None] * self.size if rank == self.rank else None
                dist.gather_object(value, received, dst=rank, group=self.group)
                gathered = received or gathered
        return gathered if wants else []

    def barrier(self) -> None:
        self.gather(None)

    def from_leader(self, produce: Callable[[], T]) -> T:
        """Run `produce` on rank 0 alone and give every rank its result."""
        return self.from_rank(0, produce)

    def from_rank(self, rank: int, produce: Callable[[], T]) -> T:
        result: list[Any] = [produce() if self.rank == rank else None]
        if self.size > 1:
            self.barrier()
            dist.broadcast_object_list(result, src=rank, group=self.group)
        return result[0]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A UserError on any rank becomes a SharedError on all. Inside, talk only through this object.

        Every message carries an error slot, so a failed rank's report meets whichever one its peers are in.
        """
        try:
            yield
        except UserError as error:
            if isinstance(error, SharedError) or self.size == 1:
                raise
            self._exchange(None, str(error))
        self.barrier()

    def _exchange(self, value: Any, error: str | None) -> list[Any]:
        if self.size == 1:
            return [value]
        messages: list[Any] = [None] * self.size
        dist.all_gather_object(messages, (value, error), group=self.group)
        for rank, (_, reported) in enumerate(messages):
            if reported is not None:
                raise SharedError(f"On rank {rank}: {reported}" if rank else reported)
        return [sent for sent, _ in messages]
