"""What a batch means: its forward pass, loss and metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from dali_imagenet.utils.meters import count_correct

Criterion = Callable[[Tensor, Tensor], Tensor]

# The weights of the auxiliary losses in the Inception v3 and GoogLeNet papers, by torchvision's field names.
_AUXILIARY_WEIGHTS = {"aux_logits": 0.4, "aux_logits1": 0.3, "aux_logits2": 0.3}


@dataclass(frozen=True)
class StepResult:
    loss: Tensor  # the mean over the batch
    samples: int
    sums: dict[str, Tensor] = field(default_factory=dict)  # metrics, each added up over the batch
    output: Any = None


class Task(Protocol):
    def step(self, model: nn.Module, batch: Any) -> StepResult:
        """Run the forward pass. Reading a value from the device here would stall every step."""
        ...


@dataclass(frozen=True)
class ImageClassification:
    """Batches are (images, labels, ...). Models return logits, (features, logits) or Inception's tuple.

    `criterion` and `mix` are for training. Validation's loss is plain cross-entropy, so that runs compare.
    """

    criterion: Criterion = functional.cross_entropy
    mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # gives each image soft targets
    flip_average: bool = False  # in validation

    def step(self, model: nn.Module, batch: Sequence[Tensor]) -> StepResult:
        device = next(model.parameters()).device
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch[:2])
        if model.training:
            logits, loss = self._train(model, images, labels)
        else:
            logits = scores(model, images, self.flip_average)
            loss = functional.cross_entropy(logits, labels)
        top1, top5 = count_correct(logits, labels, (1, 5))
        return StepResult(loss, len(labels), {"top1": 100 * top1, "top5": 100 * top5}, logits.detach())

    def _train(self, model: nn.Module, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.mix:
            images, targets = self.mix(images, targets)
            images = images.contiguous(memory_format=torch.channels_last)
        output = model(images)
        logits = logits_of(output).float()
        loss = self.criterion(logits, targets)
        for name, weight in _AUXILIARY_WEIGHTS.items():
            if (auxiliary := getattr(output, name, None)) is not None:
                loss = loss + weight * self.criterion(auxiliary.float(), targets)
        return logits, loss


def scores(model: nn.Module, images: Tensor, flip_average: bool) -> Tensor:
    logits = logits_of(model(images)).float()
    return (logits + logits_of(model(images.flip(3))).float()) / 2 if flip_average else logits


def logits_of(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    return output.logits if hasattr(output, "logits") else output[-1]
