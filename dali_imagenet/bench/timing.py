"""Timing contenders in turns, so that a drifting machine treats them alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

Contender = Callable[[], int]
"""Does one round's work, and returns the number of images."""


class Rates(NamedTuple):
    per_cpu_second: float
    per_second: float


def take_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[Rates]]:
    """One round to warm up, then `rounds` that count. The order alternates."""
    rates: dict[str, list[Rates]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            rates[name].append(_measure(contenders[name]))
    return {name: measured[1:] for name, measured in rates.items()}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def _measure(contender: Contender) -> Rates:
    cpu_start, start = time.process_time(), time.perf_counter()
    images = contender()
    _wait_until_idle()
    seconds = time.perf_counter() - start
    return Rates(images / (time.process_time() - cpu_start), images / seconds)


def _wait_until_idle() -> None:
    """A prefetching loader refills its queue in the background. That work is its own, not the next one's."""
    for _ in range(2000):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
