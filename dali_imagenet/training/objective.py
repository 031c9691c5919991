"""The run's task: image classification or tagging, with its loss and mixing, or the user's own."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from dali_imagenet.config.declaration import Trait
from dali_imagenet.config.options import OPTIONS, Config, settings_with
from dali_imagenet.config.resolution import resolve
from dali_imagenet.engine.distillation import Teacher
from dali_imagenet.engine.task import ImageClassification, ImageTagging, Task
from dali_imagenet.hooks.best import unknown_metric
from dali_imagenet.losses import make_criterion
from dali_imagenet.training.dataset import Dataset
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import import_instance

log = logging.getLogger(__name__)


def custom_task(config: Config, given: Task | None) -> Task | None:
    """The task that was passed to `run`, or else that of --task."""
    if given is None and config.task is None:
        return None
    if config.class_balance == "loss":
        raise UserError("--class-balance loss does not reach a task of your own. Use --class-balance sample.")
    task = given if given is not None else import_instance(str(config.task), "--task")
    if not callable(getattr(task, "step", None)):
        raise UserError(f"The task is a {type(task).__name__}, which has no method step(model, batch).")
    if unused := [
        OPTIONS[name].flag
        for name in settings_with(Trait.OF_OUR_TASK)
        if getattr(config, name) != OPTIONS[name].default
    ]:
        log.warning("These settings do not reach a task of your own: %s.", ", ".join(unused))
    return task


def job_task(
    config: Config,
    dataset: Dataset,
    device: torch.device,
    custom: Task | None,
    teacher: Teacher | None,
    has_hooks: bool,
) -> Task:
    """A hook may add a metric of its own."""
    if custom is not None:
        return custom.to(device) if isinstance(custom, nn.Module) else custom
    has_tags = dataset.train.is_multi_label
    known = ["map", "micro_f1", "macro_f1", "loss"] if has_tags else ["top1", "top5", "balanced_top1", "loss"]
    if config.best_metric and config.best_metric.removeprefix("val_") not in known and not has_hooks:
        raise unknown_metric(config.best_metric, known)
    if dataset.outputs == 1 and config.loss in ("bce", "bce-sum"):  # of `logits_of`, these two are the same
        config = resolve(config, None, loss="cross-entropy", bce_threshold=None)
    weights = class_weights(dataset, device) if config.class_balance == "loss" else None
    task = make_task(
        config, dataset.num_classes, device, weights, ImageTagging if has_tags else ImageClassification
    )
    return task if teacher is None else replace(task, teacher=teacher.to(device))


def class_weights(dataset: Dataset, device: torch.device) -> Tensor:
    """Every class counts alike, and the mean over the training images is 1."""
    counts = np.bincount(dataset.train.labels, minlength=dataset.num_classes)
    weights = np.where(counts, counts.sum() / np.count_nonzero(counts) / counts.clip(1), 0)
    return torch.tensor(weights, dtype=torch.float32, device=device)


def make_task(
    config: Config,
    num_classes: int,
    device: torch.device,
    class_weights: Tensor | None = None,
    kind: type[ImageClassification] = ImageClassification,
) -> ImageClassification:
    criterion = make_criterion(config, class_weights)
    if isinstance(criterion, nn.Module):
        criterion.to(device)
    return kind(criterion, _make_mixup(config, num_classes), config.val_flip)


def _make_mixup(config: Config, num_classes: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None:
    """Mixup and CutMix draw from torch's CPU generator, which the trainer seeds at each step."""
    if not (config.mixup or config.cutmix):
        return None
    from torchvision.transforms import v2

    kinds = ((v2.MixUp, config.mixup), (v2.CutMix, config.cutmix))
    return v2.RandomChoice([kind(alpha=alpha, num_classes=num_classes) for kind, alpha in kinds if alpha])
