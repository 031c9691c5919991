"""Decisions that all ranks must take at the same step, reached behind the loop's back."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dali_imagenet.distributed.world import World

_SECONDS_BETWEEN_VOTES = 0.1
_MOST_STEPS_BETWEEN_VOTES = 20


class Ballot:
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
        result = self.settle()
        if result is not None:
            self._stride = -result.pop()
        cast = torch.tensor([*votes, -max(1, min(int(stride), _MOST_STEPS_BETWEEN_VOTES))])
        self._under_way = cast, dist.all_reduce(cast, dist.ReduceOp.MAX, self._world.group, async_op=True)
        self._steps_left, self._last_vote = self._stride, now
        return result

    def settle(self) -> list[int] | None:
        """Wait for the vote that is under way, and withdraw it."""
        if self._under_way is None:
            return None
        (cast, work), self._under_way = self._under_way, None
        work.wait()
        return cast.tolist()
