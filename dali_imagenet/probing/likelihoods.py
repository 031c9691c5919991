"""What the linear probe fits: a softmax for one class in each image, or for tags, a sigmoid for each class.

`logits` are rows x fits x classes. `labels` have a class for each row, or are rows x classes for tags.
"""

import torch
from torch import Tensor
from torch.nn import functional

_MIN_LOG = -40  # smaller probabilities change nothing, and denormal numbers slow a CPU's matrix product


def loss_derivatives(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row and fit: the loss, its gradient by the logits, and its curvature summed over them."""
    if labels.dim() == 2:
        targets = labels[:, None].to(logits.dtype).expand_as(logits)
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(2)
        probabilities = logits.clamp(min=_MIN_LOG).sigmoid_()
        curvatures = (probabilities * (1 - probabilities)).sum(2)
        return losses, probabilities.sub_(targets), curvatures
    places, log_probabilities = _places(logits, labels), logits.log_softmax(2)
    losses = -log_probabilities.gather(2, places)[..., 0]
    probabilities = log_probabilities.clamp_(min=_MIN_LOG).exp_()
    curvatures = 1 - probabilities.square().sum(2)
    return losses, probabilities.scatter_(2, places, probabilities.gather(2, places) - 1), curvatures


def brier_and_hits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each row and fit: the Brier score, and whether the likeliest class is one of its labels."""
    if labels.dim() == 2:
        targets = labels[:, None].expand_as(logits)
        brier = (logits.sigmoid() - targets.float()).square().sum(2)
        return brier, torch.gather(targets, 2, logits.argmax(2, keepdim=True))[..., 0]
    places, probabilities = _places(logits, labels), logits.softmax(2)
    brier = probabilities.square().sum(2) - 2 * probabilities.gather(2, places)[..., 0] + 1
    return brier, logits.argmax(2) == places[..., 0]


def _places(logits: Tensor, labels: Tensor) -> Tensor:
    return labels[:, None, None].expand(-1, logits.shape[1], 1)
