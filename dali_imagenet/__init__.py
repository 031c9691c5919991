"""ImageNet training in PyTorch, fed by NVIDIA DALI."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_imagenet.config.options import Config
    from dali_imagenet.distributed.factory import gradient_sync
    from dali_imagenet.engine.hook import Hook
    from dali_imagenet.engine.task import StepResult
    from dali_imagenet.engine.trainer import Trainer
    from dali_imagenet.jobs.run import run
    from dali_imagenet.raysgd.trainer import PyTorchTrainer
    from dali_imagenet.utils.errors import UserError

__all__ = ["Config", "Hook", "PyTorchTrainer", "StepResult", "Trainer", "UserError", "gradient_sync", "run"]

# Resolved on first use, so that `--help` and the lower layers do not wait for torch and the engine.
_HOMES = {
    "Config": "dali_imagenet.config.options",
    "Hook": "dali_imagenet.engine.hook",
    "PyTorchTrainer": "dali_imagenet.raysgd.trainer",
    "StepResult": "dali_imagenet.engine.task",
    "Trainer": "dali_imagenet.engine.trainer",
    "UserError": "dali_imagenet.utils.errors",
    "gradient_sync": "dali_imagenet.distributed.factory",
    "run": "dali_imagenet.jobs.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
