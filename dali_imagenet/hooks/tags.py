"""Hooks that measure a validation on images with tags. AP needs every image's logits, and not only sums."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from dali_imagenet.checkpoint.schema import CLASS_SCORES, THRESHOLDS, TUNED_ON, StoredSplit, for_weights
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.tag_metrics import TagBatch, TagPredictions, score_tags
from dali_imagenet.engine.trainer import Trainer


class TagCollector(Hook):
    """Runs on every rank. After a validation, rank 0 has the `predictions` of all ranks.

    It has none if the task's output is not a logit for each class.
    """

    def __init__(self) -> None:
        self._batches: list[TagBatch] = []
        self.predictions: TagPredictions | None = None

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        if phase.name != "val":
            return
        (_, labels, ids), logits = phase.batch, phase.result.output
        if isinstance(logits, Tensor) and logits.shape == labels.shape:
            ids, tags = ids.numpy().copy(), np.argwhere(labels.cpu().numpy())
            tags[:, 0] = ids[tags[:, 0]]
            self._batches.append(TagBatch(ids, logits.float().cpu().numpy(), tags))

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        if phase.name != "val":
            return
        world, own, self._batches = trainer.world, self._batches, []
        if not phase.is_abandoned:
            batches = [batch for of_rank in world.gather_at(own, wants=world.is_main) for batch in of_rank]
            own.clear()
            self.predictions = TagPredictions.joined(batches) if batches else None


class TagScores(TagCollector):
    """Adds `map`, `micro_f1` and `macro_f1` to each validation's figures, and tunes the thresholds.

    The F1 is at a probability of 0.5, which these images did not choose. The tuned thresholds, each class's
    scores and `images`, which identifies the validation images, go into the checkpoints' `description`.
    """

    def __init__(self, description: MutableMapping[str, Any], images: StoredSplit) -> None:
        super().__init__()
        self._description, self._images = description, images

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        super().on_phase_end(trainer, phase)
        if phase.name != "val":
            return
        predictions, self.predictions = self.predictions, None
        scores = trainer.world.from_main(lambda: predictions and score_tags(predictions))
        if scores:
            phase.figures |= scores.figures()
            self._description[for_weights(THRESHOLDS, phase.uses_ema)] = scores.tuned.tolist()
            self._description[for_weights(CLASS_SCORES, phase.uses_ema)] = scores.rows()
            self._description[TUNED_ON] = self._images
