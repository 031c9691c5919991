"""Building the gradient sync from a run's settings."""

from collections.abc import Callable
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

_DEFAULT_THRESHOLD = 5_000_000
_AUTO_DENSITIES = (1.0, 0.1, 0.01, 0.001)


def gradient_sync(**settings: Any) -> GradientSync:
    """Make the `sync` argument of a `Trainer`, as in `gradient_sync(density=0.01, merge="adaptive")`.

    The arguments are keywords, and have the meaning of the `train` flags with the same names.

    Args:
        merge: How gradients are grouped into buckets. "delayed" (the default) sends one bucket for each
            dtype after backward. "overlapped" sends buckets during backward. "adaptive" times the first
            steps, and chooses the buckets with the shortest predicted step.
        threshold: The elements in an overlapped bucket, 5 million by default. 0 sends each parameter alone.
            It makes "overlapped" the default `merge`.
        compressor: "none", "fp16", "bf16", "powersgd" or "topk". The default is "topk" if `density` is not
            1, and otherwise "none".
        density: The fraction of each bucket that top-k sends, 1 by default. "auto" chooses a density for
            each bucket from timings, and makes "adaptive" the default `merge`.
        density_warmup: The epochs in which the density falls from 0.25 to `density`, 0 by default.
        momentum_correction: For top-k, apply momentum before the selection. The optimizer must then have
            no momentum of its own.
        momentum: The momentum that `momentum_correction` applies.
        powersgd_rank: The rank of PowerSGD's factors, 4 by default.

    Returns:
        The gradient sync for one trainer.
    """
    known = [name for name, option in OPTIONS.items() if option.group == GRADIENTS] + ["momentum"]
    for name in settings:
        if name not in known:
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
    return _REDUCERS[config.compressor_in_use](config)


def _top_k(config: Config) -> TopK:
    density = 1.0 if isinstance(config.density, str) else config.density  # `auto` starts dense
    momentum = config.momentum if config.momentum_correction else 0.0
    return TopK(density, config.density_warmup, momentum)


# One entry for each choice of --compressor.
_REDUCERS: dict[str, Callable[[Config], Reducer]] = {
    "none": lambda _: Dense(),
    "fp16": lambda _: CastReducer(torch.float16),
    "bf16": lambda _: CastReducer(torch.bfloat16),
    "powersgd": lambda config: PowerSGD(config.powersgd_rank),
    "topk": _top_k,
}


def _plan(config: Config) -> BucketPlan | None:
    """The bucket plan, or None if it is to be chosen from timings."""
    if config.threshold is not None:
        default_merge = "overlapped"
    elif config.density == "auto":
        default_merge = "adaptive"
    else:
        default_merge = "delayed"
    threshold = _DEFAULT_THRESHOLD if config.threshold is None else config.threshold
    plans: dict[str, BucketPlan] = {"delayed": Delayed(), "overlapped": Overlapped(threshold)}
    return plans.get(config.merge or default_merge)
