"""The run's datasets: finding and opening the splits, and giving them their labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dali_imagenet.assembly.data import DataFolder, stage_if_asked
from dali_imagenet.assembly.held_out import earlier_split, without_trained_images
from dali_imagenet.assembly.labels import UNKNOWN_CLASS
from dali_imagenet.assembly.val_split import divide
from dali_imagenet.checkpoint.schema import FIRST_NUMBER, Checkpoint, StoredSplit
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import requested_global_batch
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.task import class_count
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.class_map import with_mapped_names
from dali_imagenet.pipelines.sources.labels import with_gap_names
from dali_imagenet.pipelines.sources.names import TEST, TRAIN, VAL
from dali_imagenet.pipelines.splits.checks import (
    check_splits_agree,
    check_two_classes,
    without_validation_images,
)
from dali_imagenet.pipelines.splits.open import name_numeric_labels
from dali_imagenet.pipelines.splits.probe import with_pixel_rules
from dali_imagenet.pipelines.splits.resumed import open_as_before, with_lost_images
from dali_imagenet.pipelines.tools.synthetic import synthetic_index
from dali_imagenet.training.classes import given_class_map, stored_classes, training_classes
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    train: DatasetIndex
    val: DatasetIndex
    left_out_classes: list[str]  # the classes after the first --train-class-num
    outputs: int  # the head's width
    split: StoredSplit | None = None  # with --val-split
    first_class_number: int | None = None  # if a class map names the dataset's numbered classes

    @property
    def num_classes(self) -> int:
        return class_count(self.outputs)

    @property
    def classes(self) -> list[str]:
        return list(self.val.classes)


def synthetic_dataset(config: Config, world: World, on_gpu: bool) -> Dataset:
    steps = config.synthetic_steps or (100 if on_gpu else 10)
    classes = config.train_class_num or 1000
    batch = config.batch_size * world.size
    global_batch = max(requested_global_batch(config, world.size), world.size)
    training = synthetic_index(steps * global_batch, classes)
    return Dataset(training, synthetic_index(batch, classes), [], classes)


def open_dataset(
    data: DataFolder,
    resumed: Checkpoint | None,
    source: Checkpoint | None,
    class_map: str | None,
    world: World,
) -> Dataset:
    """Open the splits and give them the same classes. Call it on every rank.

    Rank 0 lists the files and chooses the classes, so that the ranks cannot disagree. `source` has the first
    weights.
    """
    config = data.config
    train, val, split = _open_splits(data, resumed, source)
    stored = stored_classes(resumed)
    val = _drop_unknown_images(val, stored or train.classes)
    given = world.from_main(lambda: given_class_map(class_map, config.text_encoding, resumed, train, val))
    mapped = given.names if given else None
    first_number = resumed.content.get(FIRST_NUMBER) if resumed else None
    if given:
        first_number = given.numbering_of(train)
    train, val = (with_mapped_names(index, mapped or stored or (), first_number) for index in (train, val))
    had_class_map = resumed is not None and resumed.settings.get("class_map")
    val = name_numeric_labels(val, train, mapped or (stored if had_class_map else None))
    classes, origin = world.from_main(lambda: training_classes(class_map, mapped, resumed, train))
    outputs = config.train_class_num or len(mapped or (resumed and resumed.classes) or classes)
    num_classes = class_count(outputs)
    if config.train_class_num == 1 and len(classes) > num_classes:
        raise UserError(
            f"One output tells two classes apart, and there are {len(classes)}: {first_few(classes)}. Leave "
            "out --train-class-num, which timm calls --num-classes."
        )

    val, train = (with_gap_names(index, classes).with_classes(classes, origin) for index in (val, train))
    world.from_main(partial(check_splits_agree, train, val))
    whole_train, whole_val = train, val
    val, train = val.first_classes(num_classes), train.first_classes(num_classes)
    if num_classes < len(classes):
        log.info("Using the first %d of %d classes.", num_classes, len(classes))
    if split is None and not _began_with_all(train, resumed):
        train = _without_copies(whole_train, whole_val, data).first_classes(num_classes)
    if empty := sorted(set(train.classes) - set(train.used_classes())):
        log.warning("These classes have a label but no training image: %s.", first_few(empty))
    check_two_classes(train)
    train, val = stage_if_asked(train, config, world), stage_if_asked(val, config, world)
    return Dataset(train, val, classes[num_classes:], outputs, split, first_number)


def _open_splits(
    data: DataFolder, resumed: Checkpoint | None, source: Checkpoint | None
) -> tuple[DatasetIndex, DatasetIndex, StoredSplit | None]:
    earlier = resumed.content.get("data", {}) if resumed else {}
    if data.config.val_split:
        path, options = data.split(TRAIN)
        paths = list(dict.fromkeys([path, *(data.path / name for name in (TRAIN, VAL, TEST)), data.path]))
        whole = open_as_before(paths, options, earlier_split(resumed, "training", "validation"))
        return divide(
            with_lost_images(whole, earlier.get("training", {}), data.options), data, source, bool(resumed)
        )
    (path, options), (val_path, val_options) = data.split(TRAIN), data.split(VAL)
    train = open_as_before([path], options, earlier_split(resumed, "training"))
    val = open_as_before([val_path], val_options.beside(train), earlier_split(resumed, "validation"))
    train = with_lost_images(train, earlier.get("training", {}), data.options)
    val = without_trained_images(val, source, data.options)
    return train, with_pixel_rules(val, train.pixel_rules, data.options.comm), None


def _began_with_all(train: DatasetIndex, resumed: Checkpoint | None) -> bool:
    """Such a run keeps its sample plan."""
    if resumed is None or not resumed.is_resumable:
        return False
    return resumed.content["data"].get("training", {}).get("images", len(train)) == len(train)


def _without_copies(train: DatasetIndex, val: DatasetIndex, data: DataFolder) -> DatasetIndex:
    comm, cache = data.options.comm, data.options.cache
    return replace(comm.from_main(lambda: without_validation_images(train, val, cache)), root=train.root)


def _drop_unknown_images(val: DatasetIndex, trained_classes: Sequence[str]) -> DatasetIndex:
    """Leave out the legacy folder of unknown images, unless training has it as a class."""
    if val.is_multi_label or UNKNOWN_CLASS not in val.classes or UNKNOWN_CLASS in trained_classes:
        return val
    log.info("The validation images in %s belong to no class. Only `openset` scores them.", UNKNOWN_CLASS)
    known = val.subset(np.flatnonzero(val.labels != val.classes.index(UNKNOWN_CLASS)))
    return known.with_classes([name for name in val.classes if name != UNKNOWN_CLASS])
