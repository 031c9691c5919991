"""The class of each label, and the rows of a loaded classifier head that belong to those classes."""

import logging
from pathlib import Path

from dali_imagenet.assembly.labels import in_order_of, recorded_class_map
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.options import Config
from dali_imagenet.models.imagenet import imagenet_wordnet_ids
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.class_map import ClassMap, read_class_map
from dali_imagenet.pipelines.sources.labels import check_spellings
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)

_IMAGENET_CLASSES = 1000


def given_class_map(
    class_map: str | None, encoding: str | None, resumed: Checkpoint | None, *splits: DatasetIndex
) -> ClassMap | None:
    """That of --class-map, or the one that another trainer's run had."""
    class_map = class_map or (recorded_class_map(resumed) if resumed else None)
    if class_map is None:
        return None
    known = frozenset(name for split in splits for name in split.classes)
    mapped = read_class_map(Path(class_map).expanduser(), known, encoding)
    if resumed and mapped.names not in (stored_classes(resumed) or mapped.names, resumed.classes):
        raise UserError(
            f"The class map {class_map} differs from the classes of the resumed run. "
            "To train on other classes, start from --weights instead of --resume."
        )
    return mapped


def stored_classes(source: Checkpoint | None) -> list[str] | None:
    """All classes that a checkpoint names, including those that --train-class-num left out."""
    if not (source and source.classes):
        return None
    return [*source.classes, *source.content.get("left_out_classes", ())]


def training_classes(
    class_map: str | None, mapped: list[str] | None, resumed: Checkpoint | None, train: DatasetIndex
) -> tuple[list[str], str]:
    """The class names in label order, and a phrase for messages that says where they come from."""
    if mapped is not None:
        # A map of some of the folders keeps those, as in timm. A name without a folder may be a typo.
        is_subset = not train.is_numbered and set(mapped) < set(train.classes)
        others = sorted(set(train.classes) - set(mapped)) if is_subset else []
        return [*mapped, *others], f"the classes of {class_map or 'its class map'}"
    if resumed and (stored := stored_classes(resumed)):
        return stored, f"the classes of {resumed.origin}"
    check_spellings(train)
    classes = in_order_of(resumed.layout.writer if resumed else None, train.classes)
    if classes != list(train.classes):
        log.info("The classes are in timm's natural order, as in its training: %s.", first_few(classes, 5))
    return classes, f"the classes of {train.root}"


def head_rows(config: Config, source: Checkpoint, classes: list[str]) -> list[int | None] | None:
    """Each class's row in the head of `source`, where it has one. None if the rows have no names."""
    known = source.classes
    if known is None and source.head_width == _IMAGENET_CLASSES:
        numbers = [str(number) for number in range(_IMAGENET_CLASSES)]
        known = numbers if set(classes) == set(numbers) else imagenet_wordnet_ids()
        # A file with 1,000 outputs may have been trained on another dataset.
        if not config.pretrained and not set(classes) <= set(known):
            return None
    if known is None:
        return None
    row_of = {name: row for row, name in enumerate(known)}
    return [row_of.get(name) for name in classes]
