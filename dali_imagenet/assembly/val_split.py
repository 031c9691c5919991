"""--val-split: dividing a dataset's only split, and recording the result."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.assembly.data import DataFolder
from dali_imagenet.assembly.held_out import KnownImages, stored_split
from dali_imagenet.checkpoint.schema import Checkpoint, StoredSplit
from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.groups import image_groups
from dali_imagenet.pipelines.sources.names import TRAIN, VAL
from dali_imagenet.pipelines.sources.registry import find_split
from dali_imagenet.pipelines.sources.split import Split
from dali_imagenet.pipelines.splits.holdout import choose_held_out, extend_held_out
from dali_imagenet.run_dir.tables import write_csv
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.urls import without_credentials

log = logging.getLogger(__name__)


class Division(NamedTuple):
    train: DatasetIndex
    val: DatasetIndex
    stored: StoredSplit  # for the checkpoints


def is_own_data(data: DataFolder, source: Checkpoint) -> bool:
    """Whether -d names the place that the run of `source` had."""
    stored, given = str(source.settings.get("data")), without_credentials(str(data.config.data))
    return stored == given or Path(stored).resolve() == Path(given).expanduser().resolve()


def has_own_validation(data: DataFolder, source: Checkpoint, world: World) -> bool:
    """Whether a run with --val-split is being evaluated on another dataset, which has a validation set."""
    if not data.config.val_split:
        return False
    return world.from_main(lambda: not is_own_data(data, source) and data.find(VAL) is not None)


def divide(whole: DatasetIndex, data: DataFolder, source: Checkpoint | None, is_same_run: bool) -> Division:
    """Call it on every rank. The images that the run of `source` knows keep their sides.

    With `is_same_run`, that run is resumed or evaluated. Otherwise a new run starts from its weights.
    """
    comm, cache = data.options.comm, data.options.cache
    is_held_out = comm.from_main(partial(_held_out, whole, data, source, is_same_run))
    stored = comm.from_main(partial(stored_split, whole, is_held_out, cache))
    val = replace(whole.subset(np.flatnonzero(is_held_out)), bad_files=())
    return Division(whole.subset(np.flatnonzero(~is_held_out)), val, stored)


def _held_out(
    whole: DatasetIndex, data: DataFolder, source: Checkpoint | None, is_same_run: bool
) -> NDArray[np.bool_]:
    config, cache = data.config, data.options.cache
    assert config.val_split is not None
    path, options = data.split(TRAIN)
    if path.name == TRAIN and find_split(data.path / VAL):
        log.warning(
            "--val-split divides the training set, so the validation set of %s is not used.", data.path
        )
    groups = (
        image_groups(Split.at(path, options.reading), whole, config.group_by) if config.group_by else None
    )
    choose = partial(choose_held_out, whole, config.val_split, config.split_seed, cache, groups)
    known = KnownImages.of(source)
    if known is None or source is None:
        return choose()
    was_held_out, was_trained = known.sides(whole, cache, is_same_run or is_own_data(data, source))
    is_held_out = extend_held_out(whole, was_held_out, was_trained, cache, groups)
    if is_same_run:
        if is_held_out.all() or not is_held_out.any():
            raise UserError(
                f"The images that {known.origin} has held out are not a part of {whole.root}. Give its own "
                "data to -d. To score other images, use `dali-imagenet evaluate`."
            )
        if was_held_out.sum() < (count := int(known.stored["is_held_out"].sum())):
            log.warning("Only %d of the %d held-out images are still there.", was_held_out.sum(), count)
        return is_held_out
    if not (was_held_out | was_trained).all():  # the new images are divided too
        must_train = extend_held_out(whole, was_trained, was_held_out, cache, groups)
        is_held_out = is_held_out | (choose() & ~must_train)
    if not is_held_out.any():
        raise UserError(
            f"{known.origin} was trained on every image of {whole.root}, so none can be held out."
        )
    if was_trained.any():
        log.info("The %d images that %s was trained on stay in training.", was_trained.sum(), known.origin)
    return is_held_out


def write_split(path: Path, train: DatasetIndex, val: DatasetIndex) -> None:
    rows = (
        (index.path(image_id), _class_cell(index, image_id), name)
        for name, index in (("val", val), ("train", train))
        for image_id in range(len(index))
    )
    write_csv(path, ["path", "labels" if train.is_multi_label else "class", "split"], rows)


def _class_cell(index: DatasetIndex, image_id: int) -> str:
    """Tags are a JSON list, which any name survives."""
    names = index.classes_of(image_id)
    return json.dumps(names, ensure_ascii=False) if index.is_multi_label else names[0]
