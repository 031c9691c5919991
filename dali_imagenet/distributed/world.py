"""The ranks of a job, and the small host-side messages between them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from dali_imagenet.utils.errors import UserError

T = TypeVar("T")

_SECONDS_BETWEEN_VOTES = 0.1
_MOST_STEPS_BETWEEN_VOTES = 20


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
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_local_main(self) -> bool:
        """One rank of each node does, and the leader always."""
        return self.local_rank == 0 or self.is_main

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

    def from_main(self, produce: Callable[[], T]) -> T:
        """Run `produce` on rank 0 alone and give every rank its result."""
        return self.from_rank(0, produce)

    def from_rank(self, rank: int, produce: Callable[[], T]) -> T:
        result: list[Any] = [produce() if self.rank == rank else None]
        if self.size > 1:
            self.barrier()
            dist.broadcast_object_list(result, src=rank, group=self.group)
        return result[0]

    @contextmanager
    def share_errors(self) -> Iterator[None]:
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


class StopFlags:
    """Votes travel between hosts while the next steps run, so no GPU waits for them.

    With fast steps, few take part: the ranks also agree on how many steps to leave between votes.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._under_way: tuple[torch.Tensor, Any] | None = None
        self._stride = self._steps_left = 1
        self._last_vote = time.monotonic()

    def step(self, votes: Sequence[int]) -> list[int] | None:
        """Call at every step, on every rank. Now and then, returns each question's highest earlier vote."""
        if self._world.size == 1:
            return list(votes)
        self._steps_left -= 1
        if self._steps_left:
            return None
        now = time.monotonic()
        stride = _SECONDS_BETWEEN_VOTES * self._stride / max(now - self._last_vote, 1e-6)
        result = self.flush()
        if result is not None:
            self._stride = -result.pop()
        cast = torch.tensor([*votes, -max(1, min(int(stride), _MOST_STEPS_BETWEEN_VOTES))])
        self._under_way = cast, dist.all_reduce(cast, dist.ReduceOp.MAX, self._world.group, async_op=True)
        self._steps_left, self._last_vote = self._stride, now
        return result

    def flush(self) -> list[int] | None:
        """Wait for the vote that is under way, and withdraw it."""
        if self._under_way is None:
            return None
        (cast, work), self._under_way = self._under_way, None
        work.wait()
        return cast.tolist()
