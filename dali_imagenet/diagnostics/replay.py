"""Whether a step's CUDA graphs give what the eager step gives, on this machine and for this model."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.diagnostics.isolation import CheckResult
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.pipelines.tools.synthetic import FixedBatch

# Each is tried from the same state, on a batch of its own, and neither is the one at the capture.
_LEARNING_RATES, _AT_THE_CAPTURE = (1e-2, 3e-3), 1e-4
_WARM_UP_STEPS = 3
_LOSS_SCALE = 128.0  # the usual first scale overflows, and a skipped step would compare nothing
_STEP = 2  # from which an EMA averages
_SAMPLED = 4096  # values of each tensor
# Of a step's change. Kernels that add in no fixed order stay far below; a stale input or rate is far above.
_TOLERANCE = 0.05

State = dict[str, list[Tensor]]


def check_replay(trainer: Trainer, batch_sizes: Sequence[int], crop: int, classes: int) -> CheckResult:
    """On every rank, with the sizes of a step's batches. It uses up `trainer`, which has `cuda_graph`."""
    graphs, trainer.graphs = trainer.graphs, None
    assert graphs is not None
    if reason := graphs.why_not_capturable():
        return CheckResult(False, reason)
    graphs.warns = False
    if trainer.ema:
        trainer.ema = ModelEma(0.5)  # a run's own may hardly move, or not at this step
        trainer.ema.attach(trainer.precision)
    if trainer.precision.scaler:
        trainer.precision.scaler.scale.fill_(_LOSS_SCALE)

    def step(seed: int, lr: float) -> Tensor:
        noise = FixedBatch(
            max(batch_sizes), crop, classes, trainer.device, trainer.precision.input_dtype, seed
        )
        trainer.train_loader = [(noise.images[:size], noise.labels[:size]) for size in batch_sizes]
        trainer.schedule = lambda _: lr
        trainer.step = _STEP - 1
        return torch.tensor([trainer.train_epoch()["loss"]])

    step(0, _AT_THE_CAPTURE)
    start = {name: [tensor.cpu() for tensor in tensors] for name, tensors in _state(trainer).items()}
    expected = _changes(trainer, start, step)
    trainer.graphs = graphs
    with trainer.keep_graphs():
        for _ in range(_WARM_UP_STEPS):  # as many on every rank, whatever happens to its graphs
            step(0, _AT_THE_CAPTURE)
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
        "weights": [
            parameter for group in groups for parameter in group["params"]
        ],  # under fp16, the masters
        "model": list(trainer.model.parameters()),
        "buffers": list(trainer.model.buffers()),
        "ema": list(trainer.ema.weights.values()) if trainer.ema else [],
        "scaler": [value for value in vars(scaler).values() if isinstance(value, Tensor)] if scaler else [],
    }
    tables: list[dict[str, Any]] = [*trainer.optimizer.state.values(), *groups]
    for name, value in (item for table in tables for item in table.items()):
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
        # Half weights move by whole roundings, so the model's copy is compared as it stands.
        changes += [
            _sample(tensors) - (0 if name == "model" else _sample(start[name]))
            for name, tensors in _state(trainer).items()
        ]
    return changes


def _sample(tensors: list[Tensor]) -> Tensor:
    samples = [tensor.flatten()[:: tensor.numel() // _SAMPLED + 1].double() for tensor in tensors]
    return torch.cat([sample.cpu() for sample in samples]).nan_to_num(1e30, 1e30, -1e30)


def _distance(found: Tensor, expected: Tensor) -> float:
    return (
        0.0
        if torch.equal(found, expected)
        else ((found - expected).norm() / expected.norm()).nan_to_num(math.inf).item()
    )
