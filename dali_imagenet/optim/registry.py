"""The run's optimizer, and its learning rate over time."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from dali_imagenet.config.options import Config
from dali_imagenet.optim.lars_lamb import Lamb, Lars
from dali_imagenet.utils import schedules

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_ONE_CYCLE_RISE = 0.3


def make_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    groups = parameter_groups(model, config.no_decay)
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.momentum_correction:  # the reducer has the momentum, which would have multiplied the decay too
        return torch.optim.SGD(
            groups, config.lr, weight_decay=config.weight_decay / (1 - config.momentum), fused=True
        )
    if config.optimizer == "sgd":
        return torch.optim.SGD(
            groups, momentum=config.momentum, nesterov=config.nesterov, fused=True, **shared
        )
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=config.betas, fused=True, **shared)
    if config.optimizer == "lars":
        return Lars(groups, momentum=config.momentum, nesterov=config.nesterov, **shared)
    return Lamb(groups, betas=config.betas, **shared)


def peak_lr(config: Config, global_batch: int) -> float:
    return config.lr * (global_batch / config.lr_batch_size) if config.lr_batch_size else config.lr


def make_schedule(config: Config, global_batch: int, steps_in_an_epoch: int) -> schedules.Schedule:
    lr, warmup, by_epoch = peak_lr(config, global_batch), config.warmup_epochs, config.lr_update == "epoch"
    if config.schedule == "one-cycle":
        step = 1 if by_epoch else 1 / steps_in_an_epoch
        schedule = schedules.one_cycle(lr, config.epochs, warmup or _ONE_CYCLE_RISE * config.epochs, step)
    else:
        rising = schedules.ramp(min(config.warmup_lr, lr), lr, 0, warmup)
        schedule = schedules.sequential(rising, warmup, _falling(config, lr))
    return (lambda progress: schedule(math.floor(progress))) if by_epoch else schedule


def _falling(config: Config, lr: float) -> schedules.Schedule:
    if config.schedule != "step":
        is_cosine = config.schedule == "cosine"
        return schedules.ramp(lr, min(config.min_lr, lr), config.warmup_epochs, config.epochs, is_cosine)
    if config.lr_milestones:
        return schedules.milestone_schedule(lr, config.lr_milestones, config.lr_gamma)
    return schedules.step_schedule(lr, config.lr_step_size, config.lr_gamma)


def parameter_groups(model: nn.Module, no_decay: str) -> list[dict[str, Any]]:
    spared: set[nn.Parameter] = set()
    if no_decay != "none":
        spared |= {p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()}
    if no_decay == "norms-and-biases":  # as in timm: any vector, and what the model itself asks for
        asked: Any = getattr(model, "no_weight_decay", tuple)()
        spared |= {p for name, p in model.named_parameters() if p.dim() < 2 or name in asked}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p not in spared]},
        {"params": [p for p in model.parameters() if p in spared], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
