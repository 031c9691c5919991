"""From image files to batches. DALI is imported only when a pipe or a loader is made."""

from typing import TYPE_CHECKING, Any

from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.loaders import train_loader, val_loader

if TYPE_CHECKING:
    from dali_imagenet.pipelines.dali_backend.pipes import HybridTrainPipe, HybridValPipe

__all__ = ["Augmentation", "HybridTrainPipe", "HybridValPipe", "train_loader", "val_loader"]


def __getattr__(name: str) -> Any:
    if name not in ("HybridTrainPipe", "HybridValPipe"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dali_imagenet.pipelines.dali_backend import pipes as dali_pipes

    return getattr(dali_pipes, name)
