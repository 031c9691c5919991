"""Entering an epoch part-way, with one of our loaders or with any sized iterable."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from dali_imagenet.pipelines.loaders import TrainLoader


def place_in_epoch(loader: Any, position: int) -> tuple[int, int]:
    """The position, within a dataset that may have shrunk, and how many batches count as done there."""
    if not isinstance(loader, TrainLoader):
        return position, position
    position = min(position, len(loader.index))
    return position, len(loader) - loader.steps_left(position) * len(loader.loss_weights)


def batches_from(loader: Any, epoch: int, position: int = 0) -> Iterable[Any]:
    """Ours start at a sample. Others make the batches before `position` again, and those are dropped."""
    if isinstance(loader, TrainLoader):
        return loader.epoch(epoch, position)
    return islice(loader.epoch(epoch) if hasattr(loader, "epoch") else loader, position, None)


def step_length(loader: Any, batches_in_a_step: int) -> int:
    return loader.global_batch if isinstance(loader, TrainLoader) else batches_in_a_step
