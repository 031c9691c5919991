"""Events for TensorBoard, over optimizer steps."""

from pathlib import Path
from typing import Any, Self

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer


class TensorBoard(Hook):
    """For rank 0. It reads the device only at the steps of a progress line."""

    def __init__(self, folder: Path, print_freq: int, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What a killed run wrote after its checkpoint is hidden, or those steps would show twice.
        self._writer = SummaryWriter(str(folder), purge_step=resumed_step + 1, flush_secs=30)
        self._print_freq = print_freq

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        self._steps = 0

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        if phase.name == "train" and self._steps % self._print_freq == 0:
            self._writer.add_scalar("step/loss", phase.result.loss.item(), trainer.step)
            self._writer.add_scalar("step/lr", trainer.lr, trainer.step)
        self._steps += 1

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        for name, value in record.items():
            group, _, rest = name.partition("_")
            tag = f"{group}/{rest}" if group in ("train", "val", "ema") else f"run/{name}"
            self._writer.add_scalar(tag, value, trainer.step)
        self._writer.flush()
