"""A run's curves.png."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.run_dir.paths import CURVES
from dali_imagenet.run_dir.plots import History, draw_curves
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

_LEAST_SECONDS_APART = 5  # a drawing takes longer than a tiny epoch


class Curves(Hook):
    """For ranks that write. It draws in the background, and once more as the run ends or stops."""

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
        if time.monotonic() - self._last_drawn > _LEAST_SECONDS_APART:
            self._thread.submit(self._draw, self._undrawn)
            self._undrawn, self._last_drawn = [], time.monotonic()

    def on_end(self, trainer: Trainer) -> None:
        if not (self._folder / CURVES).exists():
            self._undrawn = list(trainer.history)

    def _draw(self, history: History) -> None:
        try:
            draw_curves({self._folder.absolute().name: history}, self._folder / CURVES)
        except UserError as error:  # no reason to lose the run
            log.warning("%s", error)
