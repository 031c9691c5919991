"""Choosing a learning rate by its effect on a model's outputs.

The same rate means very different things to different backbones: a step that barely moves a ResNet wipes out
what DINOv2 has learned. So the optimizer takes one trial step on half of some images, and the change of the
logits is measured on the other half, as a fraction of how much they vary from image to image. The step is
linear in the rate, so it is rescaled until the change is as wanted. Then the weights are put back.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from dali_imagenet.engine.task import logits_of
from dali_imagenet.utils.schedules import set_learning_rate

_SMOOTHING = 0.1  # without it, the few images that the head still gets wrong would decide the step
_TOLERANCE = 1.1
_MAX_RESCALINGS = 12


def limit_learning_rate(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    images: Tensor,
    labels: Tensor,
    lr: float,
    max_change: float,
    batch_size: int,
) -> float:
    """`lr`, or the lower rate at which a step changes the logits by `max_change`, to two digits.

    The model is in fp32 and in eval mode. The optimizer is of no use afterwards.
    """
    # Every other image, so that the halves have the same classes. A tiny set must do for both.
    measured = images[1::2] if len(images) > 3 else images
    has_tags = labels.dim() == 2
    before = _logits(model, measured, batch_size, has_tags)
    spread = (before - before.mean(0)).norm().item()
    if not spread:  # the model tells no images apart, so it has nothing to forget
        return lr

    parameters = list(model.parameters())
    originals = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
    for batch, targets in zip(images[::2].split(batch_size), labels[::2].split(batch_size), strict=True):
        loss = _loss(logits_of(model(batch)), targets)
        (loss * len(batch) / len(labels[::2])).backward()
    set_learning_rate(optimizer, lr)
    optimizer.step()
    optimizer.zero_grad()
    optimizer.state.clear()
    stepped = [parameter.detach().to("cpu", copy=True) for parameter in parameters]

    def take(share: float) -> None:
        for parameter, original, after in zip(parameters, originals, stepped, strict=True):
            parameter.detach().copy_(original.lerp(after, share) if share else original)

    share = 1.0
    for _ in range(_MAX_RESCALINGS):
        take(share)
        excess = (_logits(model, measured, batch_size, has_tags) - before).norm().item() / spread / max_change
        if excess <= _TOLERANCE and (share == 1 or excess >= 1 / _TOLERANCE):
            break
        share = min(share / (min(max(excess, 0.5), 10) if math.isfinite(excess) else 10), 1)
    take(0)
    return lr if share == 1 else float(f"{lr * share:.2g}")


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.dim() == 1:
        return functional.cross_entropy(logits, labels, label_smoothing=_SMOOTHING)
    smoothed = labels * (1 - _SMOOTHING) + _SMOOTHING / labels.shape[1]
    return functional.binary_cross_entropy_with_logits(logits, smoothed)


@torch.no_grad()
def _logits(model: nn.Module, images: Tensor, batch_size: int, has_tags: bool) -> Tensor:
    """Centred, unless they are of tags: under a softmax, adding a number to all changes no probability."""
    logits = torch.cat([logits_of(model(batch)) for batch in images.split(batch_size)])
    return logits if has_tags else logits - logits.mean(1, keepdim=True)
