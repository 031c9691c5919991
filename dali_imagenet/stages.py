"""Where a pass's time goes, measured without ever making the host wait for the device."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")

DATA, COMMUNICATION = "data", "communication"


class Stages:
    """A stopwatch that is always in one named stage. Each is also a range for profilers.

    On a GPU the marks are events in its stream. The host runs ahead, so only those show whether the GPU
    had to wait for a batch.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._marks: deque[tuple[str, Any]] = deque()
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

    def finish(self) -> dict[str, float]:
        """Each stage's share of the time. This alone waits for the device."""
        self._mark("end")
        if self._device.type == "cuda":
            self._marks[-1][1].synchronize()
            self._add_up()
        total = sum(self._seconds.values()) or 1.0
        return {stage: seconds / total for stage, seconds in self._seconds.items()}

    def _mark(self, stage: str) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._marks.append((stage, event))
        else:
            self._marks.append((stage, time.perf_counter()))
        self._add_up()

    def _add_up(self) -> None:
        on_gpu = self._device.type == "cuda"
        while len(self._marks) > 1 and (not on_gpu or self._marks[1][1].query()):
            (stage, start), (_, end) = self._marks.popleft(), self._marks[0]
            self._seconds[stage] += start.elapsed_time(end) / 1000 if on_gpu else end - start


def pool_shares(ranks: Sequence[dict[str, float]]) -> dict[str, float]:
    """A rank that waits for data makes the others wait in the all-reduce. So that counts as data, once."""
    data = max(shares.get(DATA, 0.0) for shares in ranks)
    communication = min(shares.get(COMMUNICATION, 0.0) for shares in ranks)
    return {
        "data_share": data,
        "compute_share": 1 - data - communication,
        "communication_share": communication,
    }
