"""How a loader's threads hand batches on a GPU to the training thread."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from dali_imagenet.utils.device import CAPTURE_LOCK

BATCHES_AHEAD = 2


def loader_threads(count: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    """A new thread starts on GPU 0, and would open a second context there."""
    return ThreadPoolExecutor(
        count, name, partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    )


@contextmanager
def on_own_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """For one thread at a time, and never while a CUDA graph is captured."""
    with CAPTURE_LOCK, torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()  # only this thread waits, and the next user finds the stream idle


def hand_over(*tensors: Tensor) -> None:
    """In the training thread. Without it, their memory would be used again while a step still reads it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
