"""Learning-rate schedules: plain functions of progress, measured in epochs."""

from collections.abc import Callable
from typing import Any

Schedule = Callable[[float], float]


def step_schedule(base_lr: float, step_size: int = 30, gamma: float = 0.1) -> Schedule:
    return lambda progress: base_lr * gamma ** int(progress // step_size)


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
