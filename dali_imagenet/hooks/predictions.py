"""Each validation image's result, for the reports of --evaluate."""

from typing import NamedTuple

import torch
from torch import Tensor

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.utils.meters import top_classes


class Prediction(NamedTuple):
    image_id: int
    label: int
    prediction: int
    confidence: float
    is_in_top5: bool


class Predictions(Hook):
    """For every rank. Afterwards `rows` has all images, in index order at any number of ranks."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, ...]] = []
        self.rows: list[Prediction] = []

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        _, labels, ids = phase.batch
        logits = phase.result.output
        # As the accuracy ranks them: fp16 scores do tie, and argmax could break a tie another way.
        best = top_classes(logits, 5)
        confidence = logits.softmax(dim=1).amax(dim=1)
        self._batches.append((ids, labels.clone(), best[:, 0], confidence, (best == labels[:, None]).any(1)))

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        columns = [torch.cat(column).tolist() for column in zip(*self._batches, strict=True)]
        shares = trainer.world.gather(list(zip(*columns, strict=True)))
        self.rows = sorted(Prediction(*row) for share in shares for row in share)
