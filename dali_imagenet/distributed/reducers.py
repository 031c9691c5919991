"""Reducers: how one bucket is averaged over the ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dali_imagenet.distributed.buckets import Bucket
from dali_imagenet.distributed.world import World

Wait = Callable[[], object]


class Channel:
    """With `is_silent`, or on one rank, nothing travels: what is left is the reducer's own work."""

    def __init__(self, is_silent: bool = False) -> None:
        self._is_silent = is_silent

    @property
    def size(self) -> int:
        return World.current().size

    def all_reduce(self, tensor: Tensor) -> Wait:
        """In place."""
        if self._is_silent or self.size == 1:
            return lambda: None
        return dist.all_reduce(tensor, async_op=True).wait

    def all_gather(self, tensor: Tensor) -> tuple[Tensor, Wait]:
        """A row for each rank."""
        if self._is_silent or self.size == 1:
            return tensor.expand(self.size, -1), lambda: None
        rows = tensor.new_empty(self.size, len(tensor))
        return rows, dist.all_gather(list(rows), tensor, async_op=True).wait


class Reducer:
    has_memory = False  # then it changes the result, and so runs on one rank too
    rounds = 1  # of messages, for each bucket

    def __init__(self) -> None:
        self.channel = Channel()
        self.loss_scale: Tensor | None = None  # if there is one, a step that overflows is skipped
        self.progress = 0.0  # in epochs

    def start(self, bucket: Bucket) -> Wait:
        """Begin to replace `bucket.flat` with its mean over the ranks. Return what completes that.

        A value that is not finite on one rank must leave every rank with one: it is how they all learn
        of an overflow.
        """
        raise NotImplementedError

    def end_step(self, buckets: Sequence[Bucket]) -> None:
        """After all buckets are complete."""

    def traffic(self, parameter: Tensor, density: float | None) -> tuple[float, float]:
        """The bytes that it adds to a bucket's all-reduce, and to its all-gather."""
        return parameter.nbytes, 0

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        return {}

    def load(
        self, parameters: Mapping[str, Tensor], states: Sequence[Mapping[str, Any]], first: Mapping[str, Any]
    ) -> None:
        """`states` are those of the saved ranks that this one stands for, and `first` is rank 0's."""


class Dense(Reducer):
    def start(self, bucket: Bucket) -> Wait:
        bucket.flat.div_(self.channel.size)  # first, so that a half-precision sum cannot overflow
        return self.channel.all_reduce(bucket.flat)


class CastReducer(Reducer):
    """Gradients travel as fp16 or bf16."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def start(self, bucket: Bucket) -> Wait:
        flat = bucket.flat.div_(self.channel.size)
        message = flat.to(self._dtype) if flat.element_size() > 2 else flat
        wait = self.channel.all_reduce(message)
        return lambda: (wait(), flat.copy_(message))

    def traffic(self, parameter: Tensor, density: float | None) -> tuple[float, float]:
        return 2 * parameter.numel(), 0
