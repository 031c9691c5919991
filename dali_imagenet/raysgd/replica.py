"""One copy of the user's models, in this process or on a worker."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler

from dali_imagenet.distributed.ddp import DistributedDataParallel
from dali_imagenet.distributed.sync import GradientSync
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.task import StepResult, logits_of
from dali_imagenet.engine.timer import COMMUNICATION, DATA, HOOKS
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.launch.hardware import select_device
from dali_imagenet.optim.fused import match_state_layout
from dali_imagenet.precision.amp import AmpOptimizer
from dali_imagenet.precision.fp16_optimizer import FP16_Optimizer
from dali_imagenet.precision.loss_scaler import LossScaler
from dali_imagenet.precision.modes import Precision, choose_precision
from dali_imagenet.raysgd.creators import Creators, make_loaders, one_or_all, own_samples
from dali_imagenet.utils.device import host_copy
from dali_imagenet.utils.errors import UserError

_TIMERS = {
    "data_time": [DATA],
    "d2h": ["transfer"],
    "fwd": ["forward"],
    "grad": ["backward", COMMUNICATION],
    "apply": ["update", HOOKS],
}


class SupervisedTask(Hook):
    """A task and a hook. Batches are (features..., target)."""

    def __init__(self, criterion: Any, schedulers: Sequence[Any], step_freq: str | None) -> None:
        self._criterion, self._step_freq = criterion, step_freq
        self._schedulers = [
            one for one in schedulers if not isinstance(one, ReduceLROnPlateau)
        ]  # needs a metric

    def step(self, model: nn.Module, batch: Sequence[Any]) -> StepResult:
        self._phase.timer.enter("transfer")
        device = next(model.parameters()).device
        *features, target = (x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in batch)
        self._phase.timer.enter("forward")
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


class Replica:
    """The Trainer does whatever the user has given no function for."""

    def __init__(self, creators: Creators, batch_size: int, shuffles: bool) -> None:
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self._creators, self._world, self.epoch = creators, replace(World.current(), local_rank=local_rank), 0
        device = select_device("cuda" if creators.use_gpu else "cpu", World(local_rank=local_rank))
        self.models = [model.to(device) for model in creators.models()]
        self._optimizers = creators.optimizers(self.models)
        self.schedulers = creators.schedulers(self._optimizers)
        criterion = creators.criterion()
        self._criterion = criterion.to(device) if isinstance(criterion, nn.Module) else criterion
        if not creators.train_function and max(len(self.models), len(self._optimizers)) > 1:
            raise UserError("Several models or optimizers need a train_function.")
        self._steps = SupervisedTask(self._criterion, self.schedulers, creators.scheduler_step_freq)
        self._train_loader, self._val_loader = make_loaders(creators, batch_size, shuffles, self._world)
        self._attach(device)

    def train(self) -> dict[str, Any]:
        if isinstance(self._train_loader.sampler, DistributedSampler):
            self._train_loader.sampler.set_epoch(self.epoch)
        if function := self._creators.train_function:
            stats = self._run(function, "train_function", self._train_loader, one_or_all(self._stepping))
        else:
            figures = self._trainer.train_epoch()
            stats = {"train_loss": figures["loss"], "num_samples": figures["samples"], **self._steps.timings}
        self.epoch += 1
        return {**stats, "epoch": self.epoch}

    def validate(self) -> dict[str, Any]:
        if self._val_loader is None:
            raise UserError("There is nothing to validate on: data_creator returns only one dataset.")
        if function := self._creators.validation_function:
            for sync in self._buffer_sharers:
                sync.share_buffers()
            return {**self._run(function, "validation_function", self._val_loader), "epoch": self.epoch}
        if len(self.models) > 1:
            raise UserError("Several models need a validation_function.")
        figures = self._trainer.validate()
        return {
            **dict.fromkeys(("validation_loss", "mean_loss"), figures["loss"]),
            "mean_accuracy": figures.get("accuracy", math.nan),
            "num_samples": figures["samples"],
            **{name: self._steps.timings[name] for name in ("batch_processed", "batch_time")},
            "epoch": self.epoch,
        }

    def state_dict(self) -> dict[str, Any]:
        """RaySGD's keys. Weights are fp32: under O2, the masters."""
        masters = self._masters()
        return host_copy(
            {
                "epoch": self.epoch,
                "step": self._trainer.step,
                "models": [
                    {
                        key: _as_float(masters.get(value, value))
                        for key, value in model.state_dict(keep_vars=True).items()
                    }
                    for model in self.models
                ],
                "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
                "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
                "amp": {
                    f"loss_scaler{number}": one.state_dict() for number, one in enumerate(self._scalers())
                },
            }
        )

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parts: dict[str, list[Any]] = {
            "models": self.models,
            "optimizers": self._optimizers,
            "schedulers": self.schedulers,
        }
        for name, own in parts.items():
            if len(state.get(name, [])) != len(own):
                raise UserError(
                    f"The checkpoint has {len(state.get(name, []))} {name}, and this trainer {len(own)}."
                )
        masters = self._masters()
        for name, own in parts.items():
            for part, saved in zip(own, state.get(name, []), strict=True):
                part.load_state_dict(host_copy(saved))
        for model, weights in zip(self.models, state["models"], strict=True):
            for key, parameter in model.named_parameters():
                masters.get(parameter, parameter).copy_(weights[key])
        for optimizer in self._optimizers:
            match_state_layout(optimizer)
        for scaler, saved in zip(self._scalers(), state.get("amp", {}).values(), strict=False):
            if scaler.dynamic:
                scaler.load_state_dict(saved)
        self.epoch = self._trainer.epoch = state["epoch"]
        self._trainer.step = state.get("step", self.epoch * len(self._train_loader))

    def _attach(self, device: torch.device) -> None:
        creators, is_custom = self._creators, bool(self._creators.train_function)
        # Wrapping comes first, so that masters are made from rank 0's values.
        self._given = (
            [DistributedDataParallel(model) for model in self.models] if self._world.size > 1 else self.models
        )
        for wrapper in self._given if self._world.size > 1 and not is_custom else ():
            wrapper.disable_allreduce()  # type: ignore[operator]
        precisions = [choose_precision(creators.precision, device, creators.loss_scale) for _ in self.models]
        self._trainer = Trainer(
            self.models[0],
            None if is_custom else self._optimizers[0],
            self._train_loader,
            self._val_loader,
            task=self._steps,
            precision=precisions[0],
            hooks=[self._steps],
        )
        self._buffer_sharers = [self._trainer.sync, *(GradientSync() for _ in self.models[1:])]
        for model, precision, sync in list(zip(self.models, precisions, self._buffer_sharers, strict=True))[
            1:
        ]:
            sync.attach(model)
            precision.attach(model, None)
        self._stepping: list[Any] = list(self._optimizers) if is_custom else [precisions[0].optimizer]
        if creators.precision != "fp32":
            for model, precision in zip(self.models, precisions, strict=True):
                model.forward = partial(_in_precision, precision, model.forward)  # type: ignore[method-assign]
            if is_custom:
                self._stepping = [
                    AmpOptimizer(optimizer, creators.loss_scale) for optimizer in self._optimizers
                ]

    def _run(
        self, function: Callable[..., Any], name: str, loader: DataLoader, *optimizers: Any
    ) -> dict[str, Any]:
        creators, samples = self._creators, own_samples(loader)
        config = {
            **creators.config,
            "scheduler_step": creators.scheduler_step_freq,
            "__use_fp16__": creators.precision != "fp32",
        }
        parts = (one_or_all(self._given), loader, self._criterion, *optimizers, one_or_all(self.schedulers))
        stats = function(config, *parts) if samples else {}
        if not isinstance(stats, Mapping):
            raise UserError(f"{name} must return a dict, not {type(stats).__name__}.")
        return average_metrics(stats, samples, self._world)

    def _masters(self) -> dict[Tensor, Tensor]:
        wrapped = [one.masters for one in self._stepping if isinstance(one, FP16_Optimizer)]
        for masters in wrapped:
            masters.adopt_outside_changes()
        return {parameter: master for masters in wrapped for parameter, master in masters.master_of.items()}

    def _scalers(self) -> list[LossScaler]:
        wrapped = (one for one in self._stepping if isinstance(one, FP16_Optimizer))
        return [one.scaler if isinstance(one, AmpOptimizer) else one.loss_scaler for one in wrapped]


def _in_precision(precision: Precision, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Around each call: around the user's loop, autocast would keep its half weights across updates."""
    with precision.autocast():
        return _as_float(forward(*inputs, **named))


def _as_float(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_as_float, value))
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value


def average_metrics(stats: Mapping[str, Any], samples: int, world: World) -> dict[str, Any]:
    """Numbers are weighted by samples. Anything else is rank 0's."""
    plain = {key: v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for key, v in stats.items()}
    ranks = world.gather({"num_samples": samples, **host_copy(plain)})
    result = {key: value for own in reversed(ranks) for key, value in own.items()}
    for key in result:
        pairs = [(own[key], own["num_samples"]) for own in ranks if isinstance(own.get(key), Real)]
        if len({value for value, count in pairs if count}) > 1:
            result[key] = sum(value * count for value, count in pairs) / sum(count for _, count in pairs)
    return {**result, "num_samples": sum(own["num_samples"] for own in ranks)}
