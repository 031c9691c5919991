"""Ending a job that hangs, and saying where."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import torch.distributed as dist

from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.launch.logging import file_only
from dali_imagenet.utils.errors import first_few

_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 3
_EXCHANGES = ("dali_imagenet.parallel.", "torch.distributed.")


class Watchdog(Hook):
    """For every rank. It counts ticks and not the clock, so that a job that was suspended whole goes on."""

    def __init__(self, timeout: float, first_step_allowance: float, world: World) -> None:
        self._timeout, self._world = timeout, world
        self._seconds_left = timeout + first_step_allowance

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        self._seconds_left = self._timeout

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        self._seconds_left = self._timeout

    @contextmanager
    def watching(self) -> Iterator[None]:
        is_over = threading.Event()
        threading.Thread(target=self._watch, args=(threading.get_ident(), is_over), daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _watch(self, thread: int, is_over: threading.Event) -> None:
        while self._seconds_left > 0:
            if is_over.wait(_TICK_SECONDS):
                return
            self._seconds_left -= _TICK_SECONDS
        frame = sys._current_frames()[thread]
        rank, late = self._world.rank, f"no step for {self._timeout:g} s (--timeout)"
        if self._world.size > 1 and _is_in_exchange(frame):
            absent = self._absent_ranks()
            cause = (
                f"waits for rank {first_few(absent, 8)}" if absent else "waits for the others or the network"
            )
            message = f"The job hangs: {late}. Rank {rank} {cause}."
        else:
            stack = "".join(traceback.format_stack(frame, 8)).rstrip()
            message = f"Rank {rank} hangs: {late}. It is here:\n{stack}"
        file_only.error("%s", message)
        os.write(2, f"error: {message}\n".encode(errors="backslashreplace"))
        os._exit(1)

    def _absent_ranks(self) -> list[int]:
        """Those that do not report that they wait too. In a thread, since the store's host may be the one."""
        absent: list[int] = []

        def call_roll() -> None:
            with suppress(dist.DistError):
                store = dist.distributed_c10d._get_default_store()
                store.set(f"waiting/{self._world.rank}", "")
                time.sleep(_ROLL_CALL_SECONDS)
                absent.extend(
                    [rank for rank in range(self._world.size) if not store.check([f"waiting/{rank}"])]
                )

        caller = threading.Thread(target=call_roll, daemon=True)
        caller.start()
        time.sleep(_ROLL_CALL_SECONDS + 1)  # the others need the store, which this rank may be hosting
        return absent


def _is_in_exchange(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(_EXCHANGES)
