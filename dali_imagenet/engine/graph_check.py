"""Whether a step's CUDA graphs give what the eager step gives, on this machine and for this model."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dali_imagenet.diagnostics.trials import CheckResult
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.pipelines.tools.synthetic import FixedBatch

# Each learning rate is tried from the same state, on its own batch. Both differ from the captured one.
_LEARNING_RATES, _CAPTURE_LR = (1e-2, 3e-3), 1e-4
_WARM_UP_STEPS = 3
_LOSS_SCALE = 128.0  # the default initial scale overflows, and a skipped step would compare nothing
_STEP = 2  # the first step at which the EMA averages
_VALUES_PER_TENSOR = 4096
# Relative to a step's change. Nondeterministic kernels stay far below; a stale input or lr is far above.
_TOLERANCE = 0.05

State = dict[str, list[Tensor]]


def check_replay(
    trainer: Trainer, batch_sizes: Sequence[int], crop: int, classes: int, has_tags: bool = False
) -> CheckResult:
    """Compare replayed steps with eager ones. Call it on every rank, with the sizes of one step's batches.

    `trainer` must have `cuda_graph=True`. Its state is overwritten, so do not train with it afterwards.
    """
    graphs, trainer.graphs = trainer.graphs, None
    assert graphs is not None
    if reason := graphs.why_not_capturable():
        return CheckResult(False, reason)
    graphs.warns, epoch = False, trainer.epoch
    if trainer.ema:
        trainer.ema = ModelEma(0.5)  # the run's EMA may barely move, or skip this step
        trainer.ema.attach(trainer.precision)
    if trainer.precision.scaler:
        trainer.precision.scaler.scale.fill_(_LOSS_SCALE)

    def step(seed: int, lr: float) -> Tensor:
        noise = FixedBatch(
            max(batch_sizes), crop, classes, trainer.device, trainer.precision.input_dtype, seed
        )
        labels = functional.one_hot(noise.labels, classes).float() if has_tags else noise.labels
        trainer.train_loader = [
            (noise.images[:size], labels[:size], torch.arange(size)) for size in batch_sizes
        ]
        trainer.schedule = lambda _: lr
        trainer.step, trainer.epoch = _STEP - 1, epoch  # a later epoch might unfreeze layers
        return torch.tensor([trainer.train_epoch()["loss"]])

    step(0, _CAPTURE_LR)
    start = {name: [tensor.cpu() for tensor in tensors] for name, tensors in _state(trainer).items()}
    expected = _changes(trainer, start, step)
    trainer.graphs = graphs
    for _ in range(_WARM_UP_STEPS):  # the same count on every rank, even if its capture fails
        step(0, _CAPTURE_LR)
    replayed, was_replaying = _changes(trainer, start, step), trainer.is_replaying
    graphs.release()
    if not was_replaying:
        return CheckResult(False, graphs.refusal or "the step changes the model's attributes each time")
    distance = max(map(_distance, replayed, expected))
    detail = f"in their self-check, replayed steps were {distance:.1%} off the eager ones"
    return CheckResult(distance <= _TOLERANCE, detail)


def _state(trainer: Trainer) -> State:
    assert trainer.optimizer is not None
    groups, scaler = trainer.optimizer.param_groups, trainer.precision.scaler
    state: State = {
        # Under fp16, these are the master weights.
        "weights": [parameter for group in groups for parameter in group["params"]],
        "model": list(trainer.model.parameters()),
        "buffers": list(trainer.model.buffers()),
        "ema": list(trainer.ema.weights.values()) if trainer.ema else [],
        "scaler": [value for value in vars(scaler).values() if isinstance(value, Tensor)] if scaler else [],
    }
    tables: list[dict[str, Any]] = [*trainer.optimizer.state.values(), *groups]
    for table in tables:
        for name, value in table.items():
            if isinstance(value, Tensor):
                state.setdefault(f"optimizer's {name}", []).append(value)
    return {name: [tensor.detach() for tensor in tensors] for name, tensors in state.items() if tensors}


def _changes(trainer: Trainer, start: State, step: Callable[[int, float], Tensor]) -> list[Tensor]:
    changes = []
    for number, lr in enumerate(_LEARNING_RATES, start=1):
        for name, tensors in _state(trainer).items():
            for tensor, saved in zip(tensors, start[name], strict=True):
                tensor.copy_(saved)
        changes.append(step(number + len(_LEARNING_RATES) * trainer.world.rank, lr))
        # Rounding dominates the change of fp16 weights, so the model's values are compared instead.
        changes += [
            _sample(tensors) - (0 if name == "model" else _sample(start[name]))
            for name, tensors in _state(trainer).items()
        ]
    return changes


def _sample(tensors: list[Tensor]) -> Tensor:
    samples = [tensor.flatten()[:: tensor.numel() // _VALUES_PER_TENSOR + 1].double() for tensor in tensors]
    return torch.cat([sample.cpu() for sample in samples]).nan_to_num(1e30, 1e30, -1e30)


def _distance(found: Tensor, expected: Tensor) -> float:
    if torch.equal(found, expected):
        return 0.0
    return ((found - expected).norm() / expected.norm()).nan_to_num(math.inf).item()
