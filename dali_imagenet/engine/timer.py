"""Where a pass's time goes, measured without ever making the host wait for the device."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")

DATA, COMMUNICATION, REPLAY, HOOKS = "data", "communication", "replay", "hooks"
HOST = "host"  # no stage: the part of the others in which the GPU kept up with the host, and so waited for it

_CAUGHT_UP = 0.1  # at the end of such a stage, the GPU is behind by less than this share of it


@dataclass
class _Mark:
    stage: str
    clock: float
    event: Any = None
    most_lag: float = math.inf


class StepTimer:
    """A stopwatch that is always in one named stage. Each is also a range for profilers.

    On a GPU the marks are events in its stream. The host runs ahead, so only those show whether the GPU
    had to wait for a batch. Beside the host's clock, they show how far behind it the GPU is.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._marks: deque[_Mark] = deque()
        self._lag = 0.0  # of the GPU, in seconds, at the oldest mark
        self._ranges = ExitStack()

    def enter(self, stage: str) -> None:
        self._ranges.close()
        self._mark(stage)
        self._ranges.enter_context(torch.profiler.record_function(stage))
        if self._device.type == "cuda":
            self._ranges.enter_context(torch.cuda.nvtx.range(stage))

    def waiting_for(self, batches: Iterable[Item]) -> Iterator[Item]:
        try:
            self.enter(DATA)
            for batch in batches:
                self.enter("forward")
                yield batch
                self.enter(DATA)
        finally:
            self._ranges.close()

    def move(self, seconds: float, source: str, target: str) -> None:
        """For a stage that was timed within another."""
        if seconds:
            self._seconds[source] -= seconds
            self._seconds[target] += seconds

    def finish(self) -> dict[str, float]:
        """Each stage's share of the time. This alone waits for the device."""
        self._mark("end")
        if self._device.type == "cuda":
            self._marks[-1].event.synchronize()
            self._accumulate()
        total = sum(seconds for stage, seconds in self._seconds.items() if stage != HOST) or 1.0
        return {stage: seconds / total for stage, seconds in self._seconds.items()}

    def _mark(self, stage: str) -> None:
        event = None
        if self._device.type == "cuda":
            if self._marks and (newest := self._marks[-1]).event.query():
                newest.most_lag = time.perf_counter() - newest.clock
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
        self._marks.append(_Mark(stage, time.perf_counter(), event))
        self._accumulate()

    def _accumulate(self) -> None:
        on_gpu = self._device.type == "cuda"
        while len(self._marks) > 1 and (not on_gpu or self._marks[1].event.query()):
            start, end = self._marks.popleft(), self._marks[0]
            on_host = end.clock - start.clock
            seconds = start.event.elapsed_time(end.event) / 1000 if on_gpu else on_host
            self._seconds[start.stage] += seconds
            # The bounds keep the two clocks from drifting apart.
            self._lag = max(0.0, min(self._lag, start.most_lag) + seconds - on_host)
            if on_gpu and start.stage not in (DATA, COMMUNICATION) and self._lag < _CAUGHT_UP * seconds:
                self._seconds[HOST] += seconds


def pool_shares(ranks: Sequence[dict[str, float]]) -> dict[str, float]:
    """A rank that waits for data or its host makes the others wait in the all-reduce. That counts once."""
    data = max(shares.get(DATA, 0.0) for shares in ranks)
    communication = min(shares.get(COMMUNICATION, 0.0) for shares in ranks)
    host = min(max(shares.get(HOST, 0.0) for shares in ranks), 1 - data - communication)
    return {
        "data_share": data,
        "compute_share": 1 - data - communication - host,
        "communication_share": communication,
        **({"host_share": host} if HOST in ranks[0] else {}),
    }
