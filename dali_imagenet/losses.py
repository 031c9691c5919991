"""The run's task: its loss, and how it mixes a batch."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dali_imagenet.config.options import Config
from dali_imagenet.engine.task import Criterion
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import call_checked, import_callable


def binary_cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, threshold: float | None
) -> Tensor:
    """The mean over images and classes, as in timm."""
    if targets.dim() == 1:
        targets = torch.zeros_like(logits).scatter_(1, targets[:, None], 1.0)
    targets = targets * (1 - smoothing) + smoothing / logits.shape[1]
    return functional.binary_cross_entropy_with_logits(
        logits, targets if threshold is None else (targets > threshold).float()
    )


def _criterion(config: Config, device: torch.device) -> Criterion:
    if config.loss == "cross-entropy":
        return partial(functional.cross_entropy, label_smoothing=config.label_smoothing)
    if config.loss == "bce":
        return partial(binary_cross_entropy, smoothing=config.label_smoothing, threshold=config.bce_threshold)
    if config.label_smoothing:
        raise UserError(f"--label-smoothing does not reach {config.loss}. Give --label-smoothing 0.")
    named = import_callable(config.loss, "--loss")
    criterion = call_checked(named, f"The loss {config.loss}") if inspect.isclass(named.func) else named
    return criterion.to(device) if isinstance(criterion, torch.nn.Module) else criterion


def _mixing(config: Config, num_classes: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None:
    """They draw from the host's generator, which the trainer seeds at each step."""
    if not (config.mixup or config.cutmix):
        return None
    from torchvision.transforms import v2

    kinds = ((v2.MixUp, config.mixup), (v2.CutMix, config.cutmix))
    return v2.RandomChoice([kind(alpha=alpha, num_classes=num_classes) for kind, alpha in kinds if alpha])
