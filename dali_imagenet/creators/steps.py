"""The default task of a creator's model, with its schedulers and timers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.task import StepResult, logits_of
from dali_imagenet.engine.timer import COMMUNICATION, DATA, HOOKS
from dali_imagenet.engine.trainer import Trainer

_TIMERS = {
    "data_time": [DATA],
    "d2h": ["transfer"],
    "fwd": ["forward"],
    "grad": ["backward", COMMUNICATION],
    "apply": ["update", HOOKS],
}


class Supervised(Hook):
    """A task and a hook. Batches are (features..., target)."""

    def __init__(self, criterion: Any, schedulers: Sequence[Any], step_freq: str | None) -> None:
        self._criterion, self._step_freq = criterion, step_freq
        self._schedulers = [
            one for one in schedulers if not isinstance(one, ReduceLROnPlateau)
        ]  # needs a metric

    def step(self, model: nn.Module, batch: Sequence[Any]) -> StepResult:
        self._phase.stages.enter("transfer")
        device = next(model.parameters()).device
        *features, target = (x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in batch)
        self._phase.stages.enter("forward")
        output = model(*features)
        return StepResult(self._criterion(output, target), len(target), _accuracy(output, target))

    def on_phase_start(self, trainer: Trainer, phase: Phase) -> None:
        self._phase = phase

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        self._step_schedulers(phase, "batch")

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        self._step_schedulers(phase, "epoch")
        each = phase.seconds / max(phase.batches_done, 1)
        timers = {
            name: each * sum(phase.shares.get(stage, 0) for stage in stages)
            for name, stages in _TIMERS.items()
        }
        self.timings = {"batch_processed": phase.batches_done, "batch_time": each, **timers}

    def _step_schedulers(self, phase: Phase, occasion: str) -> None:
        for scheduler in self._schedulers if phase.name == "train" and occasion == self._step_freq else ():
            scheduler.step()


def _accuracy(output: Any, target: Any) -> dict[str, Tensor]:
    if not isinstance(target, Tensor) or target.is_floating_point() or not isinstance(output, Tensor | tuple):
        return {}
    logits = logits_of(output)
    if (
        not isinstance(logits, Tensor)
        or logits.dim() < 2
        or logits.shape[:1] + logits.shape[2:] != target.shape
    ):
        return {}
    return {"accuracy": (logits.argmax(1) == target).float().mean() * len(target)}
