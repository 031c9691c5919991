"""Moving tensors between the host and a GPU, and waiting for the GPU."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class _CaptureLock:
    """Any number of threads may share it, or one may hold it. One that waits to hold it goes first."""

    def __init__(self) -> None:
        self._door, self._changed, self._sharers = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: not self._sharers)
            yield

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._door, self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify()


CAPTURE_LOCK = _CaptureLock()
"""Held while a CUDA graph is captured. Loaders' threads share it while they use the GPU through torch."""


def open_device(name: str) -> torch.device:
    """Make a GPU the current one, and wait for it, so that one that refuses this process says so now."""
    device = torch.device(name)
    if device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    return device


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished its work. A CPU always has."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def upload(values: NDArray, device: torch.device) -> Tensor:
    """Copy an array to the device through pinned memory, so that the host does not wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def host_copy(value: Any) -> Any:
    """Copy a tensor, or nested dicts, lists and tuples of tensors, to the CPU."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if isinstance(value, dict):
        return {key: host_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(host_copy, value))
    return copy.copy(value)
