"""Opening a split, whichever layout it has."""

from collections.abc import Sequence
from pathlib import Path

from dali_imagenet.pipelines.folders import class_folders, scan_class_folders
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.packs.manifest import is_pack, read_manifest
from dali_imagenet.pipelines.packs.opening import open_pack
from dali_imagenet.utils.files import PathLike


def open_index(source: PathLike | DatasetIndex, classes: Sequence[str] | None = None) -> DatasetIndex:
    """Index a split. Images are numbered in the order of their names, and so are classes unless given."""
    if not isinstance(source, DatasetIndex):
        root = Path(source).absolute()
        source = open_pack(root) if is_pack(root) else scan_class_folders(root)
    return source if classes is None else source.with_classes(classes)


def open_val_index(source: PathLike | DatasetIndex, classes: Sequence[str] | None = None) -> DatasetIndex:
    """Without `classes`, a folder is labelled as the train/ beside it is, if that has all of its classes."""
    index = open_index(source, classes)
    if classes is not None or isinstance(source, DatasetIndex):
        return index
    trained = training_classes(index.root.parent)
    return index.with_classes(trained) if set(index.used_classes()) <= set(trained) else index


def training_classes(dataset: Path) -> list[str]:
    """The classes of dataset/train; none if it is absent."""
    train = dataset / "train"
    if is_pack(train):
        return read_manifest(train).classes
    return class_folders(train) if train.is_dir() else []
