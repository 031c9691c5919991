"""Reducers: how one bucket is averaged over the ranks."""

from collections.abc import Callable
from typing import Protocol

import torch.distributed as dist

from dali_imagenet.parallel.buckets import Bucket


class Reducer(Protocol):
    def start(self, bucket: Bucket) -> Callable[[], object]:
        """Begin to replace `bucket.flat` with its mean over the ranks. Return what completes that.

        A value that is not finite on one rank must leave every rank with one: it is how they all learn
        of an overflow.
        """
        ...


class Dense:
    def start(self, bucket: Bucket) -> Callable[[], object]:
        bucket.flat.div_(dist.get_world_size())  # first, so that a half-precision sum cannot overflow
        return dist.all_reduce(bucket.flat, async_op=True).wait
