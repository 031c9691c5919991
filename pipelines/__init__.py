"""From image files to batches. DALI is imported only when a pipe or a loader is made."""

from typing import TYPE_CHECKING

from dali_imagenet.utils.plugins import lazy_exports

if TYPE_CHECKING:
    from dali_imagenet.pipelines.augment.settings import Augmentation
    from dali_imagenet.pipelines.dali_backend.pipes import HybridTrainPipe, HybridValPipe
    from dali_imagenet.pipelines.index import DatasetIndex
    from dali_imagenet.pipelines.loaders import train_loader, val_loader
    from dali_imagenet.pipelines.sources.registry import register_source

__all__ = [
    "Augmentation",
    "DatasetIndex",
    "HybridTrainPipe",
    "HybridValPipe",
    "register_source",
    "train_loader",
    "val_loader",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    Augmentation="dali_imagenet.pipelines.augment.settings",
    DatasetIndex="dali_imagenet.pipelines.index",
    HybridTrainPipe="dali_imagenet.pipelines.dali_backend.pipes",
    HybridValPipe="dali_imagenet.pipelines.dali_backend.pipes",
    register_source="dali_imagenet.pipelines.sources.registry",
    train_loader="dali_imagenet.pipelines.loaders",
    val_loader="dali_imagenet.pipelines.loaders",
)
