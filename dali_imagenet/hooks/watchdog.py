"""Ending a run that hangs or has diverged."""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from dali_imagenet.checkpoint.saver import diverged
from dali_imagenet.distributed.world import SharedError, World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.launch.logging import file_only
from dali_imagenet.precision.loss_scaler import LossScaler
from dali_imagenet.utils.errors import first_few

_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 3
_EXCHANGES = ("dali_imagenet.distributed.", "torch.distributed.")

_HOPELESS_SKIPS = 30  # in a row: more than it takes to halve the largest scale down to 1
_TELLING_SKIPS = 3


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


class Divergence(Hook):
    """For every rank, before the checkpoints. It reads the device only at the steps of a progress line.

    What it reads is the same on all ranks, so they stop together without a message.
    """

    def __init__(self, folder: Path, print_freq: int) -> None:
        self._folder, self._print_freq = folder, print_freq

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        self._steps = 0

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        is_due, self._steps = self._steps % self._print_freq == 0, self._steps + 1
        if phase.name != "train" or not is_due:
            return
        if scaler := trainer.precision.scaler:
            if scaler.skipped_in_a_row.item() >= _HOPELESS_SKIPS and _is_at_its_floor(scaler):
                raise self._collapse(scaler, trainer.epoch + 1)
            return
        # A loss that is not finite reaches the last layer first.
        name, last = [named for named in trainer.model.named_parameters() if named[1].requires_grad][-1]
        if not last.isfinite().all():
            raise SharedError(
                diverged(trainer.epoch + 1, f"the loss is NaN, and {name} with it", self._folder)
            )

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        scaler = trainer.precision.scaler
        is_finite = math.isfinite(record["train_loss"]) and math.isfinite(record["val_loss"])
        is_skipping = scaler is not None and scaler.skipped_in_a_row.item() >= _TELLING_SKIPS
        if scaler and is_skipping and (_is_at_its_floor(scaler) or not is_finite):
            raise self._collapse(scaler, trainer.epoch)

    def _collapse(self, scaler: LossScaler, epoch: int) -> SharedError:
        scale = f"the loss scale {'has fallen to' if scaler.dynamic else 'is'} {scaler.scale.item():g}"
        sign = f"the last {scaler.skipped_in_a_row.item():g} steps all overflowed or gave NaN, and {scale}"
        remedy = (
            "a lower --lr, or --precision bf16" if scaler.dynamic else "--dynamic-loss-scale, or a lower --lr"
        )
        return SharedError(diverged(epoch, sign, self._folder, remedy))


def _is_at_its_floor(scaler: LossScaler) -> bool:
    return not scaler.dynamic or scaler.scale.item() <= scaler.min_scale
