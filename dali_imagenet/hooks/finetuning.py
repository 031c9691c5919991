"""Hooks for fine-tuning: freezing and balanced accuracy."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.utils.meters import balanced_accuracy, top_classes


class Freezing(Hook):
    """Trains only the head in the first `epochs` epochs. It has no state: the epoch's number decides."""

    def __init__(self, head: Collection[str], epochs: float) -> None:
        """`head` has the names of the head's parameters."""
        self._head, self._epochs = head, epochs
        self._frozen: list[Tensor] = []

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        if phase.name != "train":
            return
        if trainer.epoch >= self._epochs:
            while self._frozen:
                self._frozen.pop().requires_grad_(True)
            return
        named = trainer.model.named_parameters(remove_duplicate=False)
        head = {parameter for name, parameter in named if name in self._head}
        for parameter in trainer.model.parameters():
            if parameter.requires_grad and parameter not in head:
                self._frozen.append(parameter.requires_grad_(False))
        for layer in trainer.model.modules():
            if isinstance(layer, _NormBase) and head.isdisjoint(layer.parameters()):
                layer.eval()  # or its running statistics would go on changing


class FrozenStatistics(Hook):
    """BatchNorm normalizes with the statistics that it was loaded with, in training as in validation."""

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        for layer in trainer.model.modules():
            if isinstance(layer, _NormBase):
                layer.eval()


class BalancedAccuracy(Hook):
    """Adds `balanced_top1` to the figures of each validation, if the task's output is the logits."""

    def __init__(self, classes: int) -> None:
        self._classes = classes

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        self._counts = torch.zeros(2, self._classes, dtype=torch.int64, device=trainer.device)

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        if phase.name == "train":
            return
        labels, logits = phase.batch[1], phase.result.output
        if isinstance(logits, Tensor) and logits.shape == (len(labels), self._classes):
            is_right = top_classes(logits, 5)[:, 0] == labels
            self._counts.index_add_(1, labels, torch.stack([is_right, torch.ones_like(is_right)]).long())

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        if phase.name == "val":
            right, total = np.sum(trainer.world.gather(self._counts.cpu().numpy()), axis=0)
            if total.any():
                phase.figures["balanced_top1"] = balanced_accuracy(right, total)
