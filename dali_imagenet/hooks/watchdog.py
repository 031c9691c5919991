"""Hooks that end a run that hangs or has diverged."""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from dali_imagenet.distributed.world import SharedError, World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.launch.logging import file_only
from dali_imagenet.precision.loss_scaler import LossScaler
from dali_imagenet.run_dir.saver import diverged
from dali_imagenet.utils.errors import first_few

_TICK_SECONDS = 0.25
_ROLL_CALL_SECONDS = 3
_SECONDS_TO_FAIL_ALONE = 3  # after a rank is lost; on a CPU, gloo raises an error at once
_COLLECTIVE_MODULES = ("dali_imagenet.distributed.", "torch.distributed.")

_MAX_SKIPS_MID_EPOCH = 30  # skipped steps in a row; enough to halve the largest loss scale down to 1
_MAX_SKIPS_AT_EPOCH_END = 3


class Watchdog(Hook):
    """Exits the process if no step ends within the timeout, or if a rank is lost. Runs on every rank.

    It counts ticks instead of reading the clock, so that a suspended job can continue.
    """

    def __init__(self, timeout: float, first_step_allowance: float, world: World) -> None:
        self._timeout, self._world = timeout, world
        self._seconds_left = timeout + first_step_allowance
        self._stream: torch.cuda.Stream | None = None

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        if trainer.device.type == "cuda":
            self._stream = torch.cuda.current_stream(trainer.device)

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
        rank, seconds_since_loss = self._world.rank, 0.0
        while self._seconds_left > 0:
            if is_over.wait(_TICK_SECONDS):
                return
            self._seconds_left -= _TICK_SECONDS
            if lost := self._world.lost_ranks():
                seconds_since_loss += _TICK_SECONDS
                # A rank that does not wait may be finishing a save, after all have agreed to stop.
                if seconds_since_loss > _SECONDS_TO_FAIL_ALONE and self._is_waiting(thread):
                    _exit(f"Rank {rank} has lost rank {first_few(lost, 8)}, which has ended or is cut off.")
        problem = f"no step for {self._timeout:g} s (--timeout)"
        if self._world.size > 1 and self._is_waiting(thread):
            absent = self._absent_ranks()
            awaited = f"rank {first_few(absent, 8)}" if absent else "the others, a GPU or the network"
            _exit(f"The job hangs: {problem}. Rank {rank} waits for {awaited}.")
        stack = "".join(traceback.format_stack(sys._current_frames()[thread], 8)).rstrip()
        _exit(f"Rank {rank} hangs: {problem}. It is here:\n{stack}")

    def _is_waiting(self, thread: int) -> bool:
        """Whether this rank waits for others: the host in a collective, or the GPU in one that it queued.

        The host then waits wherever it next needs the GPU. A rank that is itself to blame has an idle GPU.
        """
        frames = traceback.walk_stack(sys._current_frames()[thread])
        modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        if modules[0].startswith(_COLLECTIVE_MODULES) or dist.distributed_c10d.__name__ in modules:
            return True
        return self._stream is not None and not _is_idle(self._stream)

    def _absent_ranks(self) -> list[int]:
        """The ranks that do not report waiting. A thread asks, since the store's host may be what hangs."""
        absent: list[int] = []

        def call_roll() -> None:
            with suppress(dist.DistError):
                store = dist.distributed_c10d._get_default_store()
                store.set(f"waiting/{self._world.rank}", "")
                time.sleep(_ROLL_CALL_SECONDS)
                ranks = range(self._world.size)
                absent.extend([rank for rank in ranks if not store.check([f"waiting/{rank}"])])

        caller = threading.Thread(target=call_roll, daemon=True)
        caller.start()
        time.sleep(_ROLL_CALL_SECONDS + 1)  # the others need the store, which this rank may be hosting
        return absent


def _is_idle(stream: torch.cuda.Stream) -> bool:
    """A thread asks, since a call that is stuck in the driver may block all others."""
    answers: list[bool] = []
    asker = threading.Thread(target=lambda: answers.append(stream.query()), daemon=True)
    asker.start()
    asker.join(1)
    return answers == [True]


def _exit(message: str) -> NoReturn:
    file_only.error("%s", message)
    with suppress(OSError):
        os.write(2, f"error: {message}\n".encode(errors="backslashreplace"))
    os._exit(1)


class Divergence(Hook):
    """Stops a run whose weights are NaN or whose steps keep overflowing. Runs before the checkpoint hook.

    It reads from the device only every `print_freq` steps. The values are the same on all ranks, so all
    stop together without communicating.
    """

    def __init__(self, folder: Path, print_freq: int) -> None:
        self._folder, self._print_freq = folder, print_freq

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        self._steps = 0

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        is_due = self._steps % self._print_freq == 0
        self._steps += 1
        if phase.name != "train" or not is_due:
            return
        if scaler := trainer.precision.scaler:
            if scaler.skipped_in_a_row.item() >= _MAX_SKIPS_MID_EPOCH and _cannot_decrease(scaler):
                raise self._overflow_error(scaler, trainer.epoch + 1)
            return
        # A loss that is not finite reaches the last layer first.
        name, last = [named for named in trainer.model.named_parameters() if named[1].requires_grad][-1]
        if not last.isfinite().all():
            symptom = f"the loss is NaN, and {name} with it"
            raise SharedError(diverged(trainer.epoch + 1, symptom, self._folder))

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        scaler = trainer.precision.scaler
        is_finite = math.isfinite(record["train_loss"]) and math.isfinite(record.get("val_loss", 0))
        is_skipping = scaler is not None and scaler.skipped_in_a_row.item() >= _MAX_SKIPS_AT_EPOCH_END
        if scaler and is_skipping and (_cannot_decrease(scaler) or not is_finite):
            raise self._overflow_error(scaler, trainer.epoch)

    def _overflow_error(self, scaler: LossScaler, epoch: int) -> SharedError:
        if scaler.dynamic:
            scale = f"the loss scale has fallen to {scaler.scale.item():g}"
            advice = "a lower --lr, or --precision bf16"
        else:
            scale = f"the loss scale is {scaler.scale.item():g}"
            advice = "--dynamic-loss-scale, or a lower --lr"
        symptom = f"the last {scaler.skipped_in_a_row.item():g} steps all overflowed or gave NaN, and {scale}"
        return SharedError(diverged(epoch, symptom, self._folder, advice))


def _cannot_decrease(scaler: LossScaler) -> bool:
    return not scaler.dynamic or scaler.scale.item() <= scaler.min_scale
