"""Stopping a run that can no longer learn."""

import math
from pathlib import Path
from typing import Any

from dali_imagenet.checkpoint.saver import diverged
from dali_imagenet.distributed.world import SharedError
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.precision.loss_scaler import LossScaler

_HOPELESS_SKIPS = 30  # in a row: more than it takes to halve the largest scale down to 1
_TELLING_SKIPS = 3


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
