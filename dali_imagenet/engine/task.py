"""Tasks: the forward pass, the loss and the metrics of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from dali_imagenet.utils.meters import count_correct

Criterion = Callable[[Tensor, Tensor], Tensor]

# The weights of the auxiliary losses in the Inception v3 and GoogLeNet papers, by torchvision's field names.
_AUXILIARY_WEIGHTS = {"aux_logits": 0.4, "aux_logits1": 0.3, "aux_logits2": 0.3}


@dataclass(frozen=True)
class StepResult:
    """What a task's `step(model, batch)` returns.

    Args:
        loss: The mean loss over the batch, as a scalar tensor.
        samples: The number of samples in the batch.
        sums: Metrics by name, each a scalar tensor that is summed over the batch. The trainer reports
            each one as a mean over all samples. `top1` and `top5` count the right answers, and are reported
            in percent.
        output: Anything that hooks should see as `phase.result.output`, such as the logits.
    """

    loss: Tensor
    samples: int
    sums: dict[str, Tensor] = field(default_factory=dict)
    output: Any = None

    def detached(self) -> "StepResult":
        return self._mapped(Tensor.detach)

    def cloned(self) -> "StepResult":
        return self._mapped(Tensor.clone)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "StepResult":
        loss, sums, output = tree_map_only(Tensor, change, (self.loss, self.sums, self.output))
        return replace(self, loss=loss, sums=sums, output=output)


class Task(Protocol):
    def step(self, model: nn.Module, batch: Any) -> StepResult:
        """Run the forward pass and the loss. Avoid `.item()`: it would wait for the GPU at every step."""
        ...


@dataclass(frozen=True)
class ImageClassification:
    """Batches are (images, labels, ...). Models return logits, (features, logits) or Inception's tuple.

    `criterion` and `mix` apply to training only. Validation uses plain cross-entropy, so that the
    validation losses of different runs are comparable.
    """

    criterion: Criterion = functional.cross_entropy
    mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # mixup or CutMix
    flip_average: bool = False  # in validation, average the logits of an image and its mirror image
    logit_mask: Tensor | None = None  # added to the logits in validation; -inf rules a class out
    teacher: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # (loss, images, logits) to a new loss

    def step(self, model: nn.Module, batch: Sequence[Tensor]) -> StepResult:
        return self.forward(model, self.prepare(model, batch))

    def prepare(self, model: nn.Module, batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Move images and labels to the device. With `mix`, mix the images and append their soft targets."""
        device = next(model.parameters()).device
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch[:2])
        if not (self.mix and model.training):
            return images, labels
        images, targets = self.mix(images, labels)
        return images.contiguous(memory_format=torch.channels_last), labels, targets

    def forward(self, model: nn.Module, inputs: Sequence[Tensor]) -> StepResult:
        images, labels, targets = inputs[0], inputs[1], inputs[-1]
        if model.training:
            logits, loss = self._train(model, images, targets)
        else:
            logits = scores(model, images, self.flip_average)
            if self.logit_mask is not None:
                logits = logits + self.logit_mask
            loss = self._validation_loss(logits, labels)
        return StepResult(loss, len(labels), self._sums(logits, labels), logits.detach())

    def _validation_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)

    def _sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        top1, top5 = count_correct(logits, labels, (1, 5))
        return {"top1": top1, "top5": top5}

    def _train(self, model: nn.Module, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        output = model(images)
        logits = logits_of(output).float()
        loss = self.criterion(logits, targets)
        for name, weight in _AUXILIARY_WEIGHTS.items():
            if (auxiliary := getattr(output, name, None)) is not None:
                loss = loss + weight * self.criterion(auxiliary.float(), targets)
        return logits, loss if self.teacher is None else self.teacher(loss, images, logits)


@dataclass(frozen=True)
class ImageTagging(ImageClassification):
    """An image may have any number of labels, so a batch's are images x classes, of 0 and 1.

    Validation uses plain binary cross-entropy. Its other measures are no sums: see `tag_metrics`.
    """

    criterion: Criterion = functional.binary_cross_entropy_with_logits

    def _validation_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, labels)

    def _sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {}


def is_built_in(task: Task) -> TypeGuard[ImageClassification]:
    """A user's subclass is not, since it may have its own `step`."""
    return type(task) in (ImageClassification, ImageTagging)


def prepare_batch(task: Task, model: nn.Module, batch: Any) -> Any:
    """The start of a step, kept out of CUDA graphs because mixing draws random numbers on the host."""
    return task.prepare(model, batch) if is_built_in(task) else batch


def run_forward(task: Task, model: nn.Module, inputs: Any) -> StepResult:
    """The rest of the task's step, on what `prepare_batch` returned."""
    return task.forward(model, inputs) if is_built_in(task) else task.step(model, inputs)


def scores(model: nn.Module, images: Tensor, flip_average: bool) -> Tensor:
    """The fp32 logits, optionally averaged with those of the horizontally flipped images."""
    logits = logits_of(model(images)).float()
    return (logits + logits_of(model(images.flip(3))).float()) / 2 if flip_average else logits


class Logits(nn.Module):
    """`scores` as a module, for code that expects a model to return one tensor."""

    def __init__(self, model: nn.Module, flip_average: bool) -> None:
        super().__init__()
        self.model, self.flip_average = model, flip_average

    def forward(self, images: Tensor) -> Tensor:
        return scores(self.model, images, self.flip_average)


def logits_of(output: Any) -> Tensor:
    """A logit for each class. One output is the second class's log-odds, so the first gets a logit of 0."""
    if not isinstance(output, Tensor):
        output = output.logits if hasattr(output, "logits") else output[-1]
    if isinstance(output, Tensor) and output.shape[1:] in ((), (1,)):
        return functional.pad(output.reshape(-1, 1), (1, 0))
    return output


def class_count(outputs: int) -> int:
    """How many classes `logits_of` gives for a model with that many outputs."""
    return 2 if outputs == 1 else outputs
