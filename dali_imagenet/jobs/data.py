"""The run's datasets: finding and opening the splits, and giving them their labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np

from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import requested_global_batch
from dali_imagenet.distributed.world import World
from dali_imagenet.evaluation.labels import UNKNOWN_CLASS, doubt_of_numbers, with_imagenet_names
from dali_imagenet.jobs.classes import choose_classes, mapped_classes, stored_classes
from dali_imagenet.jobs.val_split import divide, only_split
from dali_imagenet.pipelines.index import DatasetIndex, numbering
from dali_imagenet.pipelines.sources.registry import find_split
from dali_imagenet.pipelines.sources.unsupported import explain_missing_folder, explain_missing_split
from dali_imagenet.pipelines.splits.checks import check_splits_agree
from dali_imagenet.pipelines.splits.fetching import local_dataset
from dali_imagenet.pipelines.splits.open import IndexOptions, name_numeric_labels, open_index, training_labels
from dali_imagenet.pipelines.splits.resumed import with_lost_images
from dali_imagenet.pipelines.splits.staging import stage
from dali_imagenet.pipelines.tools.synthetic import synthetic_index
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.urls import is_url

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    train: DatasetIndex | None  # None when only evaluating
    val: DatasetIndex
    left_out_classes: list[str]  # the classes after the first --train-class-num
    num_classes: int  # the head's width, and in an open set, the label of unknown images
    fitting: DatasetIndex | None = None  # the training images that the open-set methods are fitted to
    are_classes_assumed: bool = False  # whether a file that names no classes is evaluated without a class map

    @property
    def classes(self) -> list[str]:
        return list(self.val.classes)


def index_options(config: Config, world: World) -> IndexOptions:
    return IndexOptions(
        cache_folder(config.index_cache),
        config.max_bad_files,
        world,
        text_encoding=config.text_encoding,
        exif_rotate=config.exif_rotate,
        stage_to=Path(config.stage_to).expanduser().absolute() if config.stage_to else None,
    )


def find_data(config: Config, run_folder: Path, world: World) -> Path:
    """The folder of `config.data`. Call it on every rank, since a URL is fetched."""
    names = ["train", config.val] if _needs_train_split(config) else [config.val]
    data = local_dataset(str(config.data), config.stage_to, world, () if config.val_split else names)
    if not data.is_dir():
        raise UserError(
            f"{explain_missing_folder(data)} Give -d DIR or set IMAGENET_DIR to a folder that holds train/ "
            "and val/. To try things out without a dataset, run `dali-imagenet demo`."
        )
    data = data.absolute()
    if config.val_split:
        if only_split(data) == data and run_folder.resolve().is_relative_to(data.resolve()):
            raise UserError(f"The run's folder would be taken for a class of {data}. Name another with -c.")
        return data
    for name in names:
        if find_split(data / name) is None:
            raise UserError(
                f"{explain_missing_split(data, name)} -d names the folder above train/ and val/, and -v "
                "renames val/. For a dataset that is not split, add --val-split 0.2."
            )
    return data


def synthetic_dataset(config: Config, world: World, on_gpu: bool) -> Dataset:
    steps = config.synthetic_steps or (100 if on_gpu else 10)
    classes = config.train_class_num or 1000
    batch = config.batch_size * world.size
    global_batch = max(requested_global_batch(config, world.size), world.size)
    training = synthetic_index(steps * global_batch, classes)
    return Dataset(training, synthetic_index(batch, classes), [], classes)


def open_dataset(
    config: Config,
    data: Path,
    source: Checkpoint | None,
    resumes: bool,
    world: World,
    class_map: str | None = None,
) -> Dataset:
    """Open the splits and give them the same classes. Call it on every rank.

    Rank 0 lists the files and chooses the classes, so that the ranks cannot disagree. `source` is the file
    that the model's weights come from, and `resumes` says whether it was given to --resume.
    """
    train, val, train_labels = _open_splits(config, data, source, resumes, world)
    stored = stored_classes(source) if resumes or config.evaluate else None
    if not config.openset:
        val = _drop_unknown_images(val, stored or (() if train_labels is None else train_labels.classes))

    mapped = world.from_main(lambda: mapped_classes(class_map, config.text_encoding, train_labels, val))
    had_class_map = source is not None and source.settings.get("class_map")
    val = name_numeric_labels(val, train_labels, mapped or (stored if had_class_map else None))
    must_be_known = train if train and config.openset else val  # the model must know this split's classes
    spare_outputs = (
        (source.head_width or 0) - len(train_labels.classes) if source and train_labels is not None else 0
    )
    # Asked on rank 0, since nodes may keep the dataset in different places.
    is_own_data = spare_outputs > 0 and world.from_main(
        lambda: bool(source and source.layout.was_trained_on(data))
    )
    classes, origin = world.from_main(
        lambda: choose_classes(
            config,
            class_map=class_map,
            mapped=mapped,
            stored=stored,
            train=train_labels,
            val=must_be_known,
            source=source,
            resumes=resumes,
            is_own_data=is_own_data,
        )
    )
    if config.evaluate:
        if doubt := doubt_of_numbers(val.used_classes(), classes):
            log.warning("The labels of %s are taken as ImageNet's, but %s.", val.root, doubt)
        train, val = train and with_imagenet_names(train, classes), with_imagenet_names(val, classes)
    num_classes = _num_outputs(config, classes, source, is_own_data)

    if config.openset:
        assert train is not None
        train, val = _stage_if_asked(train, config, world), _stage_if_asked(val, config, world)
        return _open_set_dataset(train, val, classes, num_classes)
    train, val = _apply_classes(train, val, classes, origin, num_classes, world)
    if train:
        _check_class_count(config, train)
        train = _stage_if_asked(train, config, world)
    val = _stage_if_asked(val, config, world)
    are_assumed = config.evaluate and not (stored or mapped or config.pretrained)
    return Dataset(train, val, classes[num_classes:], num_classes, are_classes_assumed=are_assumed)


def _needs_train_split(config: Config) -> bool:
    return config.openset or not config.evaluate


def _open_splits(
    config: Config, data: Path, source: Checkpoint | None, resumes: bool, world: World
) -> tuple[DatasetIndex | None, DatasetIndex, DatasetIndex | None]:
    """Return train, val, and an index with the training classes. In an evaluation, that has no images."""
    options = index_options(config, world)
    if config.val_split:
        return _divided(config, data, source if resumes else None, options, world)
    val = open_index(data / config.val, None, options)
    train = open_index(data / "train", None, options) if _needs_train_split(config) else None
    if train and source and resumes and not config.evaluate:
        train = with_lost_images(train, source.content.get("data", {}).get("training", {}), options)
    if train:
        return train, val, train
    needs_labels = val.is_numbered or not (source and source.classes)
    train_labels = world.from_main(lambda: training_labels(data, options) if needs_labels else None)
    return train, val, train_labels


def _divided(
    config: Config, data: Path, resumed: Checkpoint | None, options: IndexOptions, world: World
) -> tuple[DatasetIndex | None, DatasetIndex, DatasetIndex]:
    path = only_split(data)
    if path == data / "train" and find_split(data / "val"):
        log.warning("--val-split divides the training set, so the validation set of %s is not used.", data)
    whole = open_index(path, None, options)
    if resumed and not config.evaluate:
        whole = with_lost_images(whole, resumed.content.get("data", {}).get("training", {}), options)
    train, val = divide(whole, config, resumed, world)
    return train if _needs_train_split(config) else None, val, train


def _drop_unknown_images(val: DatasetIndex, trained_classes: Sequence[str]) -> DatasetIndex:
    """Leave out the legacy folder of unknown images, unless training has it as a class."""
    if UNKNOWN_CLASS not in val.classes or UNKNOWN_CLASS in trained_classes:
        return val
    log.info("The validation images in %s belong to no class. Only `openset` scores them.", UNKNOWN_CLASS)
    known = val.subset(np.flatnonzero(val.labels != val.classes.index(UNKNOWN_CLASS)))
    return known.with_classes([name for name in val.classes if name != UNKNOWN_CLASS])


def _num_outputs(config: Config, classes: list[str], source: Checkpoint | None, is_own_data: bool) -> int:
    """The width of the model's head."""
    if config.train_class_num:
        return config.train_class_num
    if source and source.classes:
        if config.evaluate and classes[: len(source.classes)] == source.classes:
            return source.content["num_classes"]
    elif source and (config.openset or (config.evaluate and is_own_data)):
        return source.head_width or len(classes)
    return len(classes)


def _apply_classes(
    train: DatasetIndex | None,
    val: DatasetIndex,
    classes: list[str],
    origin: str,
    num_classes: int,
    world: World,
) -> tuple[DatasetIndex | None, DatasetIndex]:
    """Label both splits by `classes`, and keep only the images of the first `num_classes`."""
    val = val.with_classes(classes, origin)
    if train:
        train = train.with_classes(classes, origin)
        world.from_main(partial(check_splits_agree, train, val))
    val = val.first_classes(num_classes)
    if train:
        train = train.first_classes(num_classes)
    if num_classes < len(classes):
        log.info("Using the first %d of %d classes.", num_classes, len(classes))
    if train and (empty := sorted(set(train.classes) - set(train.used_classes()))):
        log.warning("These classes have a label but no training image: %s.", first_few(empty))
    return train, val


def _check_class_count(config: Config, train: DatasetIndex) -> None:
    if len(used := train.used_classes()) > 1:
        return
    problem = f"All training images are of one class, {first_few(used)}, so there is nothing to tell apart."
    problem += " Give each class a folder of its own, or list the labels in train.csv."
    if config.val_split or config.recipe == "finetune":
        raise UserError(problem)
    log.warning("%s", problem)  # a test of speed may well have one class


def _stage_if_asked(index: DatasetIndex, config: Config, world: World) -> DatasetIndex:
    if not config.stage_to or is_url(config.data):  # a URL has been fetched to that folder
        return index
    return stage(index, Path(config.stage_to).expanduser(), world)


def _open_set_dataset(train: DatasetIndex, val: DatasetIndex, classes: list[str], width: int) -> Dataset:
    """The first `width` classes are known. Validation images of any other class get the label `width`."""
    known = classes[:width]

    def relabelled(index: DatasetIndex) -> DatasetIndex:
        index = index.with_names(numbering(classes)) if index.is_numbered else index
        spellings = {normalize("NFC", name) for name in known}
        others = [name for name in index.classes if normalize("NFC", name) not in spellings]
        labels = index.with_classes([*known, *others]).labels
        return replace(index, classes=tuple(known), labels=np.where(labels < len(known), labels, width))

    return Dataset(
        train=None,
        val=relabelled(val),
        left_out_classes=classes[width:],
        num_classes=width,
        fitting=relabelled(train).first_classes(len(known)),
    )
