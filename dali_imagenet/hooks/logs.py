"""log.txt and metrics.jsonl."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dali_imagenet.hooks.base import Hook
from dali_imagenet.trainer import Trainer
from dali_imagenet.utils.files import explaining_os_errors
from dali_imagenet.utils.logger import Logger, format_row

TABLE = "log.txt"
METRICS = "metrics.jsonl"

_COLUMNS = {
    "Learning Rate": "lr",
    "Train Loss": "train_loss",
    "Valid Loss": "val_loss",
    "Train Acc.": "train_top1",
    "Valid Acc.": "val_top1",
    "Valid Top5.": "val_top5",
}


class EpochLogs(Hook):
    """For rank 0. Appends, so that `tail -f` keeps working."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_epoch_end(self, trainer: Trainer, record: dict[str, Any]) -> None:
        with explaining_os_errors(f"write the logs in {self._folder}"):
            with Logger(self._folder / TABLE, resume=True) as table:
                table.set_names(list(_COLUMNS))
                table.append(_row(record))
            with (self._folder / METRICS).open("a") as file:
                file.write(json_line(record))


def log_contents(history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """What both files hold after these epochs, by file name."""
    rows = [list(_COLUMNS), *map(_row, history)]
    return {TABLE: "".join(map(format_row, rows)), METRICS: "".join(map(json_line, history))}


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity: such a figure becomes null."""
    is_lost = {name: isinstance(value, float) and not math.isfinite(value) for name, value in record.items()}
    return json.dumps({name: None if is_lost[name] else value for name, value in record.items()}) + "\n"


def _row(record: Mapping[str, Any]) -> list[Any]:
    return [record[name] for name in _COLUMNS.values()]
