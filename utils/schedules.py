"""Schedules of the rate and the image size: plain functions of progress, measured in epochs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

Schedule = Callable[[float], float]


def step_schedule(base_lr: float, step_size: int = 30, gamma: float = 0.1) -> Schedule:
    return lambda progress: base_lr * gamma ** int(progress // step_size)


def milestone_schedule(base_lr: float, milestones: Sequence[float], gamma: float) -> Schedule:
    return lambda progress: base_lr * gamma ** sum(progress >= milestone for milestone in milestones)


def ramp(first: float, last: float, start: float, end: float, cosine: bool = False) -> Schedule:
    """From the rate `first` at the progress `start` to `last` at `end`, along a line or half a cosine."""

    def rate(progress: float) -> float:
        share = min(max((progress - start) / (end - start), 0.0), 1.0) if end > start else 1.0
        return first + (last - first) * ((1 - math.cos(math.pi * share)) / 2 if cosine else share)

    return rate


def sequential(before: Schedule, at: float, after: Schedule) -> Schedule:
    return lambda progress: (before if progress < at else after)(progress)


def one_cycle(peak_lr: float, epochs: float, rise: float, step: float) -> Schedule:
    """The rates of torch's OneCycleLR, which ends each half one `step` (in epochs) early."""
    first, turn = peak_lr / 25, rise - step
    falling = ramp(peak_lr, first / 1e4, turn, epochs - step, cosine=True)
    return (
        sequential(ramp(first, peak_lr, 0, turn, cosine=True), turn, falling)
        if epochs > step
        else lambda _: first
    )


def adjust_learning_rate(
    optimizer: Any, epoch: int, base_lr: float | None = None, *, step_size: int = 30, gamma: float = 0.1
) -> float:
    """Set the step schedule's rate for `epoch` (from 0) and return it. Call this on every rank.

    Without `base_lr`, each parameter group starts from the rate that it had at the first call.
    """
    for group in optimizer.param_groups:
        start = group.setdefault("initial_lr", group["lr"]) if base_lr is None else base_lr
        group["lr"] = step_schedule(start, step_size, gamma)(epoch)
    return optimizer.param_groups[0]["lr"]


def progressive_size(first: int, last: int, start: int, end: int) -> Callable[[int], int]:
    """An epoch's crop size, as in FFCV: `first` up to the epoch `start`, then in steps of 32 px to `last`."""

    def size(epoch: int) -> int:
        if epoch <= start or epoch >= end:
            return first if epoch <= start else last
        return min(max(32 * round(ramp(first, last, start, end)(epoch) / 32), first), last)

    return size
