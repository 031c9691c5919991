"""What every loader backend shares: the output format, the Executor protocol, and CUDA stream helpers."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import Positions, ValPlan
from dali_imagenet.utils.device import CAPTURE_LOCK, upload
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.limits import MAX_SIDE
from dali_imagenet.utils.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    INTERPOLATIONS,
    PIXEL_MEAN,
    PIXEL_STD,
)

Batch = tuple[Tensor, Tensor, Tensor]
"""Normalized channels-last images (N x 3 x H x W) and labels, on the device; image ids, on the host."""

BATCHES_AHEAD = 2


@dataclass(frozen=True)
class OutputSpec:
    crop: int
    interpolation: str = "bilinear"
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS:
            raise UserError(
                f"Unknown interpolation {self.interpolation!r}. Use one of {', '.join(INTERPOLATIONS)}."
            )
        if self.crop < 1:
            raise UserError(f"The crop size must be at least 1, not {self.crop}.")
        if self.crop > MAX_SIDE:
            raise UserError(f"The crop size must be at most {MAX_SIDE:,}, not {self.crop}.")

    @property
    def half(self) -> bool:
        return self.dtype == torch.float16

    def as_pixels(self) -> Self:
        """The same output, but as uint8 pixels that are not normalized."""
        return replace(self, mean=PIXEL_MEAN, std=PIXEL_STD, dtype=torch.uint8)

    def gain_and_bias(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Per-channel constants, such that `uint8 pixel * gain + bias` is the normalized value."""
        mean, std = (np.broadcast_to(values, 3) for values in (self.mean, self.std))
        return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)


def normalized(pixels: Tensor, output: OutputSpec) -> Tensor:
    """Turn pixels of 0 to 255 into the channels-last images that `output` describes."""
    if output.dtype == torch.uint8:
        return pixels.to(torch.uint8, memory_format=torch.channels_last)
    gain, bias = upload(np.stack(output.gain_and_bias()), pixels.device)[..., None, None]
    images = torch.empty_like(pixels, dtype=output.dtype, memory_format=torch.channels_last)
    return torch.addcmul(bias, pixels, gain, out=images)


class Executor(Protocol):
    """A loader backend: it turns positions in an epoch into batches."""

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]: ...


class ProgressiveResize:
    """Makes a new executor whenever an epoch's crop size differs from the previous one."""

    def __init__(self, make: Callable[[int], Executor], size_in_epoch: Callable[[int], int]) -> None:
        self._make, self._size_in_epoch = make, size_in_epoch
        self._current = {size_in_epoch(0): make(size_in_epoch(0))}

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        size = self._size_in_epoch(epoch)
        if size not in self._current:
            self._current.clear()  # free the old executor's GPU memory before making the new one
            self._current[size] = self._make(size)
        return self._current[size].run(epoch, batches)


class Bordered:
    """Fills the part of each crop that lies beyond its image with the mean colour, as timm does."""

    def __init__(self, source: Executor, plan: ValPlan, output: OutputSpec) -> None:
        self._source, self._plan = source, plan
        gain, bias = output.gain_and_bias()
        self._fill = np.rint(255 * np.broadcast_to(output.mean, 3)) * gain + bias

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        for images, labels, ids in self._source.run(epoch, batches):
            resized, offset = self._plan.placement(ids.numpy())
            pixels = offset[..., None] + np.arange(self._plan.crop)
            columns, rows = upload((pixels >= 0) & (pixels < resized[..., None]), images.device).unbind(1)
            fill = upload(self._fill.astype(np.float32), images.device).to(images.dtype)[:, None, None]
            filled = torch.where(rows[:, None, :, None] & columns[:, None, None, :], images, fill)
            yield filled.contiguous(memory_format=torch.channels_last), labels, ids


class Tagged:
    """Gives the batches of a multi-label split their labels: N x classes, each 0.0 or 1.0."""

    def __init__(self, source: Executor, index: DatasetIndex) -> None:
        self._source, self._index = source, index

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        for images, _, ids in self._source.run(epoch, batches):
            yield images, upload(self._index.multi_hot(ids.numpy()), images.device).float(), ids


def loader_pool(count: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    """A thread pool bound to `device`. A new thread would otherwise create a CUDA context on GPU 0."""
    initializer = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    return ThreadPoolExecutor(count, name, initializer)


@contextmanager
def on_own_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run on a CUDA stream that only this thread uses, and never during a CUDA graph capture."""
    with CAPTURE_LOCK.shared(), torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()  # only this thread waits, and the next user finds the stream idle


def record_stream(*tensors: Tensor) -> None:
    """Call this in the training thread, so that the tensors' memory is not reused while a step reads it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
