"""Timing contenders in turns, so that a drifting machine treats them alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from tqdm import trange

Candidate = Callable[[], int]
"""Does one round's work, and returns the number of images."""

_IDLE_SECONDS = 0.01


class Throughput(NamedTuple):
    per_cpu_second: float
    per_second: float


def time_interleaved(candidates: Mapping[str, Candidate], rounds: int) -> dict[str, list[Throughput]]:
    """One round to warm up, then `rounds` that count. The order alternates."""
    throughputs: dict[str, list[Throughput]] = {name: [] for name in candidates}
    for number in trange(rounds + 1, desc="measuring", unit="round", leave=False, disable=None):
        for name in reversed(list(candidates)) if number % 2 else candidates:
            throughputs[name].append(_measure(candidates[name]))
    return {name: measured[1:] for name, measured in throughputs.items()}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def ratios(own: Sequence[float], peer: Sequence[float]) -> dict[str, float]:
    """Round by round."""
    return spread([mine / theirs for mine, theirs in zip(own, peer, strict=True)])


def until_idle(candidate: Candidate) -> Candidate:
    """A prefetching loader refills its queue in the background. That work is its own, not the next one's."""

    def run() -> int:
        images = candidate()
        for _ in range(2000):
            before = time.process_time()
            time.sleep(_IDLE_SECONDS)
            if time.process_time() - before < _IDLE_SECONDS / 10:
                break
        return images

    return run


def _measure(candidate: Candidate) -> Throughput:
    cpu_start, start = time.process_time(), time.perf_counter()
    images = candidate()
    return Throughput(images / (time.process_time() - cpu_start), images / (time.perf_counter() - start))
