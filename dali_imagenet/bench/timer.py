"""Timing candidates in turn, so that a drift in the machine's speed affects all of them equally."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """Run one warm-up round, then `rounds` measured rounds."""
    throughputs: dict[str, list[Throughput]] = {name: [] for name in candidates}
    for number in trange(rounds + 1, desc="measuring", unit="round", leave=False, disable=None):
        for name in order_in_round(candidates, number):
            throughputs[name].append(_measure(candidates[name]))
    return {name: measured[1:] for name, measured in throughputs.items()}


def order_in_round(names: Iterable[str], number: int) -> list[str]:
    """Every second round runs in reverse order."""
    order = list(names)
    return order[::-1] if number % 2 else order


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def ratios(own: Sequence[float], peer: Sequence[float]) -> dict[str, float]:
    """The median, minimum and maximum of `own / peer`, divided round by round."""
    return spread([mine / theirs for mine, theirs in zip(own, peer, strict=True)])


def until_idle(candidate: Candidate) -> Candidate:
    """Also wait for background prefetching to end, so that it is not counted against the next candidate."""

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
