"""The run's gradient sync."""

from functools import partial
from typing import Any

import torch

from dali_imagenet.config.options import GRADIENTS, OPTIONS, Config
from dali_imagenet.distributed.adaptive import AdaptiveSync
from dali_imagenet.distributed.buckets import BucketPlan, Delayed, Overlapped
from dali_imagenet.distributed.compression import PowerSGD, TopK
from dali_imagenet.distributed.reducers import CastReducer, Dense, Reducer
from dali_imagenet.distributed.sync import GradientSync
from dali_imagenet.utils.errors import UserError, did_you_mean

DEFAULT_THRESHOLD = 5_000_000
_AUTO_DENSITIES = (1.0, 0.1, 0.01, 0.001)


def gradient_sync(**settings: Any) -> GradientSync:
    """A Trainer's `sync`, from that group of flags: `gradient_sync(density=0.01, merge="adaptive")`."""
    known = [name for name, option in OPTIONS.items() if option.group == GRADIENTS] + ["momentum"]
    for name in settings.keys() - known:
        raise UserError(f"gradient_sync has no setting {name!r}.{did_you_mean(name, known)}")
    return make_sync(Config(**settings))


def make_sync(config: Config) -> GradientSync:
    plan = _plan(config)
    if plan is not None and config.density != "auto":
        return GradientSync(plan, make_reducer(config))
    densities = _AUTO_DENSITIES if config.density == "auto" else [None]
    purpose = f"{plan or 'adaptive'}, {config.compressor_in_use}, {config.density}"
    return AdaptiveSync(partial(make_reducer, config), plan, densities, purpose)


def make_reducer(config: Config) -> Reducer:
    name = config.compressor_in_use
    if name == "topk":
        density = 1.0 if isinstance(config.density, str) else config.density  # `auto` starts dense
        return TopK(density, config.density_warmup, config.momentum * config.momentum_correction)
    if name == "powersgd":
        return PowerSGD(config.powersgd_rank)
    return Dense() if name == "none" else CastReducer(torch.float16 if name == "fp16" else torch.bfloat16)


def _plan(config: Config) -> BucketPlan | None:
    """None if it is to be measured."""
    unasked = (
        "overlapped"
        if config.threshold is not None
        else "adaptive"
        if config.density == "auto"
        else "delayed"
    )
    threshold = DEFAULT_THRESHOLD if config.threshold is None else config.threshold
    plans: dict[str, BucketPlan] = {"delayed": Delayed(), "overlapped": Overlapped(threshold)}
    return plans.get(config.merge or unasked)
