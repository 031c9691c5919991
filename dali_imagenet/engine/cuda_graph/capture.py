"""Recording a function as CUDA graphs, and recovering when the capture fails."""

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
import torch.distributed as dist

from dali_imagenet.distributed.graph_breaks import Action, handling_breaks
from dali_imagenet.utils.device import CAPTURE_LOCK
from dali_imagenet.utils.errors import first_line

Result = TypeVar("Result")


class _HostRandomnessError(Exception):
    """The step drew random numbers on the host, and every replay would reuse the same ones."""


@contextmanager
def capture_mode(device: torch.device) -> Iterator[None]:
    """The context for `capture`.

    Our loaders pause, and garbage collection is off because a finalizer may use the GPU.
    """
    gc_was_enabled = gc.isenabled()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with CAPTURE_LOCK.exclusive(), torch.cuda.device(device), torch.random.fork_rng(devices=[]):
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


class Recording:
    """CUDA graphs, and the actions of `outside_graph` between them. On one rank it is a single graph."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._parts: list[Action] = []
        self._open: torch.cuda.CUDAGraph | None = None

    def capture(self, work: Callable[[], Result]) -> Result:
        """Record `work`. Its Python code runs, but its kernels and its collectives do not."""
        with (
            torch.cuda.stream(_capture_stream(torch.cuda.current_device())),
            # Backward may end a graph, and only the thread that began a capture may end it.
            torch.autograd.set_multithreading_enabled(False),
            handling_breaks(self._break),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # between two collectives
            self._begin_graph()
            try:
                result = work()
            except BaseException:
                # The first error names the cause, so hide any that ending the capture adds.
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                    self._end_graph()
                raise
            self._end_graph()
        return result

    def replay(self) -> None:
        for part in self._parts:
            part()

    def _break(self, action: Action) -> None:
        self._end_graph()
        self._parts.append(action)
        self._begin_graph()

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # The default error mode would also forbid CUDA calls in NCCL's and DALI's threads.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph

    def _end_graph(self) -> None:
        graph, self._open = self._open, None
        if graph is None:
            return
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(self._pool)
            raise
        self._parts.append(graph.replay)


def run_and_count_collectives(work: Callable[[], Result]) -> tuple[Result, int]:
    """Run `work` eagerly. Also return the number of its collectives that a capture would record."""
    outside = 0

    def count(action: Action) -> None:
        nonlocal outside
        before = _collectives_so_far()
        action()
        outside += _collectives_so_far() - before

    before = _collectives_so_far()
    with handling_breaks(count):
        result = work()
    return result, _collectives_so_far() - before - outside


def _collectives_so_far() -> int:
    """On GPU tensors, in all process groups."""
    gpu = torch.device("cuda")
    backends: list[Any] = [
        group._get_backend(gpu) for group in dist.distributed_c10d._world.pg_map if gpu in group._device_types
    ]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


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
