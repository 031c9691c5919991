"""Deciding what each label means, and what that does to the head of given weights."""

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
    known = frozenset(name for split in splits if split is not None for name in split.classes)
    return read_class_map(Path(class_map).expanduser(), known) if class_map else None


def stored_classes(source: Checkpoint | None) -> list[str] | None:
    return [*source.classes, *source.content["left_out_classes"]] if source and source.classes else None


def choose_classes(
    config: Config,
    class_map: str | None,
    mapped: list[str] | None,
    stored: list[str] | None,
    train: DatasetIndex | None,
    val: DatasetIndex,
    source: Checkpoint | None,
) -> tuple[list[str], str]:
    """The class names in label order, and where they come from."""
    if source and stored and mapped is None:
        return stored, f"the classes of {source.origin}"
    if mapped is not None:
        if stored and mapped != stored and not config.evaluate:
            raise UserError(
                f"The class map {class_map} differs from the classes of the resumed run. "
                "To train on other classes, start from --weights instead of --resume."
            )
        return mapped, f"the classes of {class_map}"
    if (
        config.evaluate
        and source
        and _has_imagenets_head(source)
        and (config.pretrained or not config.train_class_num)
    ):
        wordnet_ids = imagenet_wordnet_ids()
        if val.is_numbered or set(val.used_classes()) <= set(wordnet_ids):
            how = (
                "the numbers are taken as ImageNet's" if val.is_numbered else "they are mapped by WordNet id"
            )
            log.info("The weights have ImageNet's 1,000 classes. For the labels, %s.", how)
            return wordnet_ids, "ImageNet's classes"
    if config.evaluate:
        log.info("The weights name no classes, so labels follow the dataset's own order.")
    if train is not None:
        return list(train.classes), f"the classes of {train.root}"
    return list(val.classes), "its own classes"


def head_rows(config: Config, source: Checkpoint, classes: list[str]) -> list[int] | None:
    """Each class's row in the source's head; empty if it lacks one. None if its classes are unknown."""
    known = source.classes
    if known is None and _has_imagenets_head(source):
        numbers = [str(number) for number in range(_IMAGENET_CLASSES)]
        known = numbers if set(classes) == set(numbers) else imagenet_wordnet_ids()
        if not config.pretrained and not set(classes) <= set(known):  # a file's 1,000 classes could be any
            return None
    if known is None:
        return None
    row_of = {name: row for row, name in enumerate(known)}
    return [row_of[name] for name in classes] if set(classes) <= set(known) else []


def _has_imagenets_head(source: Checkpoint) -> bool:
    return head_width(source.weights) == _IMAGENET_CLASSES
