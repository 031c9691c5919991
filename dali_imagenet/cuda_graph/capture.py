"""Capturing one CUDA graph, so that a failure leaves the process able to train eagerly."""

import gc
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from dali_imagenet.utils.device import CAPTURE_LOCK
from dali_imagenet.utils.errors import first_line

Result = TypeVar("Result")


class _HostRandomnessError(Exception):
    """A replay would repeat whatever was drawn."""


@contextmanager
def capturing(device: torch.device) -> Iterator[None]:
    """For `capture`. Our loaders pause, and no garbage is collected, since a finaliser may use the GPU."""
    collects, python_state, numpy_state = gc.isenabled(), random.getstate(), np.random.get_state()
    with CAPTURE_LOCK, torch.cuda.device(device), torch.random.fork_rng(devices=[]):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph has its own pool, and cannot use what eager steps have cached
        gc.disable()
        try:
            before = _host_generators()
            yield
            torch.cuda.synchronize()  # torch sets a graph's random state up on the capture's stream
            if _host_generators() != before:
                raise _HostRandomnessError
        except BaseException:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            raise
        finally:
            if collects:
                gc.enable()


def capture(work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Python runs, but no kernel does."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        # By default, CUDA would also forbid what NCCL's and DALI's own threads do meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with (
                suppress(RuntimeError),
                warnings.catch_warnings(action="ignore"),
            ):  # the first names the cause
                _end(graph, pool)
            raise
        _end(graph, pool)
    return graph, result


def why_it_failed(error: Exception) -> str:
    if isinstance(error, _HostRandomnessError):
        return "the step draws random numbers on the host"
    if isinstance(error, torch.OutOfMemoryError):
        return "the capture ran out of GPU memory"
    frames = traceback.extract_tb(error.__traceback__)
    place = next(frame for frame in reversed(frames) if not frame.filename.startswith(torch.__path__[0]))
    is_wait = "not permitted when stream is capturing" in str(error) or "between CPU and CUDA" in str(error)
    cause = "the step waits for the GPU" if is_wait else f"the capture failed ({first_line(error)})"
    return f"{cause} at {place.filename}:{place.lineno}"


def _host_generators() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), rest


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _recover(pool)
        raise


def _recover(pool: Any) -> None:
    """After a void capture, torch's allocator and random generator may both believe that it goes on."""
    device = torch.cuda.current_device()
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    generator = torch.cuda.default_generators[device]
    generator.graphsafe_set_state(torch.Generator(generator.device).manual_seed(generator.initial_seed()))


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
