"""The two collectives that reducers use."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from dali_imagenet.distributed.world import World

Wait = Callable[[], object]


class Channel:
    """With `is_silent`, or on one rank, nothing travels: what is left is the reducer's own work."""

    def __init__(self, is_silent: bool = False) -> None:
        self._is_silent = is_silent

    @property
    def size(self) -> int:
        return World.current().size

    def add_up(self, tensor: Tensor) -> Wait:
        """In place."""
        if self._is_silent or self.size == 1:
            return lambda: None
        return dist.all_reduce(tensor, async_op=True).wait

    def gather(self, tensor: Tensor) -> tuple[Tensor, Wait]:
        """A row for each rank."""
        if self._is_silent or self.size == 1:
            return tensor.expand(self.size, -1), lambda: None
        rows = tensor.new_empty(self.size, len(tensor))
        return rows, dist.all_gather(list(rows), tensor, async_op=True).wait
