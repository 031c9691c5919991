"""The class of each label, and the rows of a loaded classifier head that belong to those classes."""

import logging
from pathlib import Path

from dali_imagenet.config.options import Config
from dali_imagenet.models.registry import imagenet_wordnet_ids
from dali_imagenet.models.weights import head_width
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.labels import read_class_map
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

_IMAGENET_CLASSES = 1000


def mapped_classes(class_map: str | None, *splits: DatasetIndex | None) -> list[str] | None:
    """The classes in the --class-map file, if one is given."""
    known = frozenset(name for split in splits if split is not None for name in split.classes)
    return read_class_map(Path(class_map).expanduser(), known) if class_map else None


def stored_classes(source: Checkpoint | None) -> list[str] | None:
    """All classes that a checkpoint names, including those that --train-class-num left out."""
    if not (source and source.classes):
        return None
    return [*source.classes, *source.content["left_out_classes"]]


def choose_classes(
    config: Config,
    *,
    class_map: str | None,
    mapped: list[str] | None,
    stored: list[str] | None,
    train: DatasetIndex | None,
    val: DatasetIndex,
    source: Checkpoint | None,
) -> tuple[list[str], str]:
    """The class names in label order, and a phrase for messages that says where they come from."""
    if source and stored and mapped is None:
        return stored, f"the classes of {source.origin}"
    if mapped is not None:
        if stored and mapped != stored and not config.evaluate:
            raise UserError(
                f"The class map {class_map} differs from the classes of the resumed run. "
                "To train on other classes, start from --weights instead of --resume."
            )
        return mapped, f"the classes of {class_map}"
    may_be_imagenet = config.pretrained or not config.train_class_num
    if config.evaluate and source and may_be_imagenet and _has_imagenet_head(source):
        wordnet_ids = imagenet_wordnet_ids()
        if val.is_numbered or set(val.used_classes()) <= set(wordnet_ids):
            how = "they are mapped by WordNet id"
            if val.is_numbered:
                how = "the numbers are taken as ImageNet's"
            log.info("The weights have ImageNet's 1,000 classes. For the labels, %s.", how)
            return wordnet_ids, "ImageNet's classes"
    if config.evaluate:
        log.info("The weights name no classes, so labels follow the dataset's own order.")
    if train is not None:
        return list(train.classes), f"the classes of {train.root}"
    return list(val.classes), "its own classes"


def head_rows(config: Config, source: Checkpoint, classes: list[str]) -> list[int] | None:
    """Each class's row in the head of `source`. Empty if one has no row; None if the rows have no names."""
    known = source.classes
    if known is None and _has_imagenet_head(source):
        numbers = [str(number) for number in range(_IMAGENET_CLASSES)]
        known = numbers if set(classes) == set(numbers) else imagenet_wordnet_ids()
        # A file with 1,000 outputs may have been trained on another dataset.
        if not config.pretrained and not set(classes) <= set(known):
            return None
    if known is None:
        return None
    row_of = {name: row for row, name in enumerate(known)}
    return [row_of[name] for name in classes] if set(classes) <= set(known) else []


def _has_imagenet_head(source: Checkpoint) -> bool:
    return head_width(source.weights) == _IMAGENET_CLASSES
