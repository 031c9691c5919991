"""Recording a function as a CUDA graph, and recovering when the capture fails."""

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
    """The step drew random numbers on the host, and every replay would reuse the same ones."""


@contextmanager
def capture_mode(device: torch.device) -> Iterator[None]:
    """The context for `capture_graph`.

    Our loaders pause, and garbage collection is off because a finalizer may use the GPU.
    """
    gc_was_enabled = gc.isenabled()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with CAPTURE_LOCK, torch.cuda.device(device), torch.random.fork_rng(devices=[]):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph has its own pool, and cannot use what eager steps have cached
        gc.disable()
        try:
            before = _host_rng_states()
            yield
            torch.cuda.synchronize()  # torch initializes a graph's random state on the capture stream
            if _host_rng_states() != before:
                raise _HostRandomnessError
        except BaseException:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            raise
        finally:
            if gc_was_enabled:
                gc.enable()


def capture_graph(work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Record `work` as a graph. Its Python code runs, but its kernels do not."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        # The default error mode would also forbid CUDA calls in NCCL's and DALI's threads.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            # The first error names the cause, so hide any that ending the capture adds.
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)
    return graph, result


def describe_failure(error: Exception) -> str:
    if isinstance(error, _HostRandomnessError):
        return "the step draws random numbers on the host"
    if isinstance(error, torch.OutOfMemoryError):
        return "the capture ran out of GPU memory"
    frames = traceback.extract_tb(error.__traceback__)
    caller = next(frame for frame in reversed(frames) if not frame.filename.startswith(torch.__path__[0]))
    is_wait = "not permitted when stream is capturing" in str(error) or "between CPU and CUDA" in str(error)
    cause = "the step waits for the GPU" if is_wait else f"the capture failed ({first_line(error)})"
    return f"{cause} at {caller.filename}:{caller.lineno}"


def _host_rng_states() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), rest


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _recover(pool)
        raise


def _recover(pool: Any) -> None:
    """Reset torch's allocator and random generator, which can stay in capture mode after a failed capture."""
    device = torch.cuda.current_device()
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    generator = torch.cuda.default_generators[device]
    generator.graphsafe_set_state(torch.Generator(generator.device).manual_seed(generator.initial_seed()))


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One stream for all captures on a device, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
