"""Finding the data, and deciding what each label means."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from dali_imagenet.config.data_folder import data_folder
from dali_imagenet.config.options import Config
from dali_imagenet.models.architectures import imagenet_wordnet_ids
from dali_imagenet.parallel.world import World
from dali_imagenet.pipelines.class_map import read_class_map
from dali_imagenet.pipelines.folders import class_folders
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.layouts import open_index, training_classes
from dali_imagenet.pipelines.synthetic import synthetic_index
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError, did_you_mean, first_few

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    train: DatasetIndex | None  # None when only evaluating
    val: DatasetIndex
    left_out_classes: list[str]  # those past --train-class-num
    num_classes: int  # the head's width

    @property
    def classes(self) -> list[str]:
        return list(self.val.classes)


def find_data(config: Config, resumed: Checkpoint | None) -> Path:
    data = data_folder(config.data, resumed.settings.get("data") if resumed else None)
    if not data.is_dir():
        raise UserError(
            f"There is no data folder {data}. Give -d DIR or set IMAGENET_DIR to a folder that holds train/ "
            "and val/. To try things out without a dataset, run `dali-imagenet demo`."
        )
    for split in [config.val] if config.evaluate else ["train", config.val]:
        if not (data / split).is_dir():
            folders = class_folders(data)
            hint = did_you_mean(split, folders) if split == config.val else ""
            raise UserError(
                f"{data} has no folder {split}/; it has {first_few(folders) or 'no folders'}. -d names the "
                f"folder above train/ and val/, and -v renames val/.{hint}"
            )
    return data.absolute()


def synthetic_dataset(config: Config, world: World, on_gpu: bool) -> Dataset:
    steps, classes = config.synthetic_steps or (100 if on_gpu else 10), config.train_class_num or 1000
    batch = config.batch_size * world.size
    training = synthetic_index(steps * config.nsteps_update * batch, classes)
    return Dataset(training, synthetic_index(batch, classes), [], classes)


def open_dataset(
    config: Config, data: Path, source: Checkpoint | None, resumes: bool, world: World
) -> Dataset:
    """Rank 0 indexes and labels the data for all, so that ranks cannot disagree on it."""
    dataset = world.from_leader(lambda: _index(config, data, source, resumes))
    return replace(
        dataset,
        train=dataset.train and replace(dataset.train, root=data / "train"),
        val=replace(dataset.val, root=data / config.val),
    )


def _index(config: Config, data: Path, source: Checkpoint | None, resumes: bool) -> Dataset:
    val = open_index(data / config.val)
    train = None if config.evaluate else open_index(data / "train")
    classes, origin = _choose_classes(config, data, val, source, resumes)
    width = config.train_class_num or len(classes)
    if source and source.classes and config.evaluate and classes[: len(source.classes)] == source.classes:
        width = config.train_class_num or source.content["num_classes"]

    def labelled(index: DatasetIndex) -> DatasetIndex:
        return index.with_classes(classes, origin).first_classes(width)

    dataset = Dataset(train and labelled(train), labelled(val), classes[width:], width)
    if dataset.left_out_classes:
        log.info("Using the first %d of %d classes.", width, len(classes))
    if dataset.train and (empty := sorted(set(dataset.classes) - set(dataset.train.used_classes()))):
        log.warning("These classes have a label but no training image: %s.", first_few(empty))
    return dataset


def _choose_classes(
    config: Config, data: Path, val: DatasetIndex, source: Checkpoint | None, resumes: bool
) -> tuple[list[str], str]:
    """The class names in label order, and where they come from."""
    train_folders = training_classes(data)
    stored = None
    if source and source.classes and (resumes or config.evaluate):
        stored = [*source.classes, *source.content["left_out_classes"]]
        if config.class_map is None:
            return stored, f"the classes of {source.origin}"
    if config.class_map:
        mapped = read_class_map(
            Path(config.class_map).expanduser(), frozenset([*train_folders, *val.classes])
        )
        if stored and mapped != stored and not config.evaluate:
            raise UserError(
                f"The class map {config.class_map} differs from the classes of the resumed run. "
                "To train on other classes, start from --weights instead of --resume."
            )
        return mapped, f"the classes of {config.class_map}"
    if config.evaluate and config.pretrained:
        wordnet_ids = imagenet_wordnet_ids()
        if set(val.used_classes()) <= set(wordnet_ids):
            return wordnet_ids, "ImageNet's classes"
    if config.evaluate:
        log.info("The weights name no classes, so labels follow the folder names in alphabetical order.")
    if train_folders:
        return train_folders, f"the classes of {data / 'train'}"
    return list(val.classes), "its own folders"
