"""The CSV of --predictions."""

import csv
import io
from pathlib import Path

import torch
from torch import Tensor

from dali_imagenet.hooks.base import Hook
from dali_imagenet.phase import Phase
from dali_imagenet.trainer import Trainer
from dali_imagenet.utils.files import write_whole
from dali_imagenet.utils.meters import top_classes


class Predictions(Hook):
    """For every rank. One row for each validation image, in index order at any number of ranks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._batches: list[tuple[Tensor, ...]] = []

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        _, labels, ids = phase.batch
        logits = phase.result.output
        # As the accuracy ranks them: fp16 scores do tie, and argmax could break a tie another way.
        prediction = top_classes(logits, 5)[:, 0]
        self._batches.append((ids, labels.clone(), prediction, logits.softmax(dim=1).amax(dim=1)))

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        columns = [torch.cat(column).tolist() for column in zip(*self._batches, strict=True)]
        with trainer.world.sharing_errors():
            rows = [row for share in trainer.world.gather(list(zip(*columns, strict=True))) for row in share]
            if trainer.world.is_leader:
                text = io.StringIO()
                table = csv.writer(text, lineterminator="\n")
                table.writerow(["path", "label", "prediction", "confidence"])
                for image_id, label, prediction, confidence in sorted(rows):
                    table.writerow(
                        [trainer.val_loader.path(image_id), label, prediction, f"{confidence:.6f}"]
                    )
                write_whole(self._path, text.getvalue())
