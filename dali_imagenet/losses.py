"""The training losses that --loss can name.

The config checks names against this table, so torch is imported only when a loss is built.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import Factory, Registry, call_checked, import_callable

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["register_loss"]

Criterion = Callable[["Tensor", "Tensor"], "Tensor"]

LOSSES = Registry("loss")

# The asymmetric loss's settings, which are timm's defaults.
_POSITIVE_FOCUS, _NEGATIVE_FOCUS, _NEGATIVE_MARGIN = 1, 4, 0.05


def register_loss(name: str) -> Callable[[Factory], Factory]:
    """Return a decorator that makes a factory available as `Config(loss=name)`.

    The factory returns a function or module from `(logits, targets)` to the batch's mean loss. Targets are
    class indices, or images x classes under mixup and CutMix and for images with tags. Each parameter of the
    factory that has the name of a Config field, such as `label_smoothing`, gets the run's value.
    `class_weights` gets a tensor under --class-balance loss, and otherwise None.

    Args:
        name: The loss's name. An earlier entry with this name is replaced.
    """
    return LOSSES.register(name)


def make_criterion(config: Any, class_weights: Tensor | None = None) -> Criterion:
    """The loss that --loss gives, by its registered name or by its import path."""
    name = config.loss
    if config.label_smoothing and not (name in LOSSES and "label_smoothing" in LOSSES.parameters(name)):
        raise UserError(f"--label-smoothing does not reach {name}. Give --label-smoothing 0.")
    if class_weights is not None and not (name in LOSSES and "class_weights" in LOSSES.parameters(name)):
        raise UserError(f"--class-balance loss does not reach {name}. Use --class-balance sample.")
    if name in LOSSES:
        return LOSSES.build(name, {**vars(config), "class_weights": class_weights})
    imported = import_callable(name, "--loss")
    return call_checked(imported, f"The loss {name}") if inspect.isclass(imported.func) else imported


def is_custom_loss(name: str) -> bool:
    return getattr(LOSSES.get(name), "__module__", None) != __name__


@register_loss("cross-entropy")
def _cross_entropy(label_smoothing: float, class_weights: Tensor | None) -> Criterion:
    from torch.nn import functional

    plain = partial(functional.cross_entropy, label_smoothing=label_smoothing)
    if class_weights is None:
        return plain
    # torch's `weight` divides by each batch's sum of weights, which would depend on the number of ranks.
    return lambda logits, targets: _weighted(plain(logits, targets, reduction="none"), targets, class_weights)


@register_loss("bce")
def _binary_cross_entropy(
    label_smoothing: float, bce_threshold: float | None, class_weights: Tensor | None
) -> Criterion:
    """The mean over images and classes, as in timm."""
    from torch.nn import functional

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        given, targets = targets, _target_for_each_class(logits, targets, label_smoothing)
        if bce_threshold is not None:
            targets = (targets > bce_threshold).float()
        if class_weights is None:
            return functional.binary_cross_entropy_with_logits(logits, targets)
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return _weighted(losses.mean(1), given, class_weights)

    return criterion


def _target_for_each_class(logits: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
    if targets.dim() == 1:
        targets = logits.new_zeros(logits.shape).scatter_(1, targets[:, None], 1.0)
    return targets * (1 - label_smoothing) + label_smoothing / logits.shape[1]


def _weighted(losses: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
    """The mean of the images' losses, each times the weight of its class or of its mix of classes."""
    weights = class_weights[targets] if targets.dim() == 1 else (targets * class_weights).sum(1)
    return (losses * weights).mean()


@register_loss("bce-sum")
def _summed_bce(
    label_smoothing: float, bce_threshold: float | None, class_weights: Tensor | None
) -> Criterion:
    """The sum over classes, as in Mosaic's recipes."""
    mean = _binary_cross_entropy(label_smoothing, bce_threshold, class_weights)
    return lambda logits, targets: mean(logits, targets) * logits.shape[1]


@register_loss("asymmetric")
def _asymmetric(label_smoothing: float) -> Criterion:
    """Ridnik et al. (2021), summed over classes. Easy negatives count little, and the easiest not at all."""
    from torch.nn import functional

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        targets = _target_for_each_class(logits, targets, label_smoothing)
        shifted = (logits.sigmoid() - _NEGATIVE_MARGIN).clamp(min=0)
        if_positive = (-logits).sigmoid() ** _POSITIVE_FOCUS * functional.softplus(-logits)
        if_negative = -(shifted**_NEGATIVE_FOCUS) * (-shifted).log1p()
        return (targets * if_positive + (1 - targets) * if_negative).sum(1).mean()

    return criterion
