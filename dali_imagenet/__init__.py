"""ImageNet training in PyTorch, fed by NVIDIA DALI."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_imagenet.config.options import Config
    from dali_imagenet.creators.trainer import PyTorchTrainer
    from dali_imagenet.hooks.base import Hook
    from dali_imagenet.job.run import run
    from dali_imagenet.job.syncing import gradient_sync
    from dali_imagenet.task import StepResult
    from dali_imagenet.trainer import Trainer
    from dali_imagenet.utils.errors import UserError

__all__ = ["Config", "Hook", "PyTorchTrainer", "StepResult", "Trainer", "UserError", "gradient_sync", "run"]

# Resolved on first use, so that `--help` and the lower layers do not wait for torch and the engine.
_HOMES = {
    "Config": "dali_imagenet.config.options",
    "Hook": "dali_imagenet.hooks.base",
    "PyTorchTrainer": "dali_imagenet.creators.trainer",
    "StepResult": "dali_imagenet.task",
    "Trainer": "dali_imagenet.trainer",
    "UserError": "dali_imagenet.utils.errors",
    "gradient_sync": "dali_imagenet.job.syncing",
    "run": "dali_imagenet.job.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
