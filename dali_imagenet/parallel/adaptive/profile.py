"""When backward finishes each gradient, and how long the rest of a step takes."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

WARM_UP_STEPS, PROFILED_STEPS = 3, 12
_TYPICAL = 0.3  # a quantile below the median, since other work on a machine only ever adds time


class Profile:
    """On a GPU the marks are events in its stream, since the host runs ahead."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: list[dict[Tensor | str, Any]] = []

    @property
    def is_complete(self) -> bool:
        return len(self._steps) >= WARM_UP_STEPS + PROFILED_STEPS

    def begin_backward(self) -> None:
        self._steps.append({})
        self.mark("begin")

    def mark(self, what: Tensor | str) -> None:
        """A parameter; the "end" of backward; or the moment when all has been "sent"."""
        if self._device.type == "cuda":
            self._steps[-1][what] = torch.cuda.Event(enable_timing=True)
            self._steps[-1][what].record(torch.cuda.current_stream(self._device))
        else:
            self._steps[-1][what] = time.perf_counter()

    def ready(self, parameters: Sequence[Tensor]) -> NDArray[np.float64]:
        """Seconds into backward. One that got no gradient is known to be complete only at the end."""
        steps = self._steps[WARM_UP_STEPS:]
        seconds = [
            [self._between(step["begin"], step.get(p, step["end"])) for p in parameters] for step in steps
        ]
        return np.quantile(seconds, _TYPICAL, axis=0)

    def rest(self) -> float:
        """From one step's last message to the next one's backward: update, data, forward and accumulation."""
        pairs = zip(self._steps[WARM_UP_STEPS - 1 :], self._steps[WARM_UP_STEPS:], strict=False)
        seconds = [self._between(last["sent"], step["begin"]) for last, step in pairs if "sent" in last]
        return float(np.quantile(seconds, _TYPICAL))

    def _between(self, start: Any, end: Any) -> float:
        if self._device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000
