"""Hooks that record a run's metrics for viewing: a plot of the curves, and TensorBoard."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.run_dir.logs import History
from dali_imagenet.run_dir.plots import draw_curves
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import CURVES

log = logging.getLogger(__name__)

_MIN_SECONDS_BETWEEN_PLOTS = 5  # plotting can take longer than a tiny epoch


class Curves(Hook):
    """Runs on the ranks that write. It plots in a background thread, and once more when the run ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "curves")
        self._undrawn: History = []
        self._last_drawn = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        if self._undrawn:
            self._draw(self._undrawn)

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        self._undrawn = list(trainer.history)
        if time.monotonic() - self._last_drawn > _MIN_SECONDS_BETWEEN_PLOTS:
            self._thread.submit(self._draw, self._undrawn)
            self._undrawn, self._last_drawn = [], time.monotonic()

    def on_end(self, trainer: Trainer) -> None:
        if not (self._folder / CURVES).exists():
            self._undrawn = list(trainer.history)

    def _draw(self, history: History) -> None:
        try:
            draw_curves({self._folder.absolute().name: history}, self._folder / CURVES)
        except UserError as error:  # a failed plot must not stop training
            log.warning("%s", error)


class TensorBoard(Hook):
    """Runs on rank 0. It reads from the device only every `print_freq` steps."""

    def __init__(self, folder: Path, print_freq: int, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hide the steps that a killed run logged after its checkpoint, or they would show twice.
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
