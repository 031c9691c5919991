"""RaySGD's PyTorchTrainer, which trains any model from creator functions. It is built on Trainer."""

from typing import TYPE_CHECKING

from dali_imagenet.raysgd.runner import (
    BATCH_COUNT,
    SCHEDULER_STEP,
    SCHEDULER_STEP_BATCH,
    SCHEDULER_STEP_EPOCH,
    TEST_MODE,
    USE_FP16,
)
from dali_imagenet.utils.plugins import lazy_exports

if TYPE_CHECKING:
    from dali_imagenet.raysgd.trainable import PyTorchTrainable as PyTorchTrainable  # needs Ray
    from dali_imagenet.raysgd.trainer import PyTorchTrainer

__all__ = [
    "BATCH_COUNT",
    "SCHEDULER_STEP",
    "SCHEDULER_STEP_BATCH",
    "SCHEDULER_STEP_EPOCH",
    "TEST_MODE",
    "USE_FP16",
    "PyTorchTrainer",
]

__getattr__, __dir__ = lazy_exports(
    __name__, PyTorchTrainable="dali_imagenet.raysgd.trainable", PyTorchTrainer="dali_imagenet.raysgd.trainer"
)
