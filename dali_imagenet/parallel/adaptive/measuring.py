"""What the link and a reducer cost. Every rank must make the same calls."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dali_imagenet.distributed.buckets import Bucket
from dali_imagenet.distributed.planner import Line, Link, Way
from dali_imagenet.distributed.reducers import Reducer
from dali_imagenet.parallel.channel import Channel, Wait

_SMALL_MESSAGES = 24
_FIRST_BYTES, _MOST_BYTES = 2**18, 2**26
_LONG_ENOUGH_SECONDS = 0.25  # also to use up the burst that a shaped link allows
_REPEATS = 3


def measure_link(device: torch.device) -> Link:
    channel = Channel()
    reduce, reduce_load = _fit(channel.add_up, device, _MOST_BYTES)
    gather, gather_load = _fit(lambda tensor: channel.gather(tensor)[1], device, _MOST_BYTES // channel.size)
    return Link(channel.size, reduce, gather, reduce_load, gather_load)


def measure_way(make: Callable[[], Reducer], layers: Sequence[Tensor], density: float | None) -> Way:
    """On stand-ins for the layers, with a reducer of its own, so that no residual is touched."""
    smallest, elements = min(layers, key=Tensor.numel), sum(map(Tensor.numel, layers))
    fixed, whole = (_work(make(), some, density) for some in ([smallest], layers))
    reducer = make()
    reduced, gathered = np.array([reducer.traffic(layer, density) for layer in layers], np.float64).T
    work = Line(fixed, max(whole - fixed, 0) / elements)
    return Way(density, work, reduced + gathered, bool(gathered.any()), reducer.rounds)


def _fit(send: Callable[[Tensor], Wait], device: torch.device, most_bytes: int) -> tuple[Line, Line]:
    """A queued message's time, and its processor time, from a tiny size and a large one."""

    def timed(size: int, count: int) -> np.ndarray:
        messages = [torch.zeros(size // 4, device=device) for _ in range(count)]
        _largest_of_all(0, device)  # to start together
        started = _clocks(device)
        for wait in list(map(send, messages)):
            wait()
        return (_clocks(device) - started) / count

    fixed = np.median([timed(64, _SMALL_MESSAGES) for _ in range(1 + _REPEATS)][1:], axis=0)
    size = _FIRST_BYTES
    while size < most_bytes and _largest_of_all(timed(size, 1)[0], device) < _LONG_ENOUGH_SECONDS:
        size *= 2
    slope = np.maximum(np.median([timed(size, 1) for _ in range(_REPEATS)], axis=0) - fixed, 1e-6) / size
    wall, processor = Line(fixed[0], slope[0]), Line(min(fixed), min(slope))
    return wall, processor if device.type == "cpu" else Line()


@torch.no_grad()
def _work(reducer: Reducer, layers: Sequence[Tensor], density: float | None) -> float:
    reducer.channel, reducer.progress, device = Channel(is_silent=True), float("inf"), layers[0].device
    random, seconds = torch.Generator(device).manual_seed(0), []
    bucket = Bucket([layer.detach() for layer in layers], density)
    for stand_in in bucket.parameters:
        stand_in.grad = torch.empty_like(stand_in).normal_(generator=random)
    for _ in range(1 + _REPEATS):
        started = _clocks(device)[0]
        bucket.collect()
        reducer.start(bucket)()
        seconds.append(_clocks(device)[0] - started)
    return median(seconds[1:])


def _largest_of_all(value: float, device: torch.device) -> float:
    dist.all_reduce(tensor := torch.tensor([value], dtype=torch.float32, device=device), dist.ReduceOp.MAX)
    return tensor.item()


def _clocks(device: torch.device) -> np.ndarray:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return np.array([time.perf_counter(), time.process_time()])
