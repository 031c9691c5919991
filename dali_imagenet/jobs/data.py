"""The run's datasets and loaders."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch

from dali_imagenet.config.options import Config
from dali_imagenet.config.precedence import data_folder
from dali_imagenet.diagnostics.decoders import DecodingMode, trusted_mode, trusts_kernels
from dali_imagenet.distributed.world import World
from dali_imagenet.jobs.classes import choose_classes, mapped_classes, stored_classes
from dali_imagenet.launch.hardware import cores_for_rank, set_threads
from dali_imagenet.models.weights import head_width
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.index import DatasetIndex, numbering
from dali_imagenet.pipelines.loaders import Loader, TrainLoader, choose_backend, train_loader, val_loader
from dali_imagenet.pipelines.sampler import TrainShard, ValShard
from dali_imagenet.pipelines.sources.registry import explain_missing_split, find_split
from dali_imagenet.pipelines.splits.checks import check_agreement
from dali_imagenet.pipelines.splits.open import IndexOptions, name_numbers, open_index, training_labels
from dali_imagenet.pipelines.splits.staging import stage
from dali_imagenet.pipelines.tools.synthetic import FixedBatch, synthetic_index
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.preprocessing import Preprocessing
from dali_imagenet.utils.schedules import progressive_size

log = logging.getLogger(__name__)

_UNKNOWN = "n99999999"  # the older scripts' folder for an open set


@dataclass(frozen=True)
class Dataset:
    train: DatasetIndex | None  # None when only evaluating
    val: DatasetIndex
    left_out_classes: list[str]  # those past --train-class-num
    num_classes: int  # the head's width, and in an open set, the label of unknown images
    fitting: DatasetIndex | None = None  # an open set's training images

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
    for name in [config.val] if config.evaluate and not config.openset else ["train", config.val]:
        if find_split(data / name) is None:
            raise UserError(
                f"{explain_missing_split(data, name)} "
                "-d names the folder above train/ and val/, and -v renames val/."
            )
    return data.absolute()


def synthetic_dataset(config: Config, world: World, on_gpu: bool) -> Dataset:
    steps, classes = config.synthetic_steps or (100 if on_gpu else 10), config.train_class_num or 1000
    batch = config.batch_size * world.size
    global_batch = max(config.global_batch_size or config.nsteps_update * batch, world.size)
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
    """Rank 0 lists the files and decides on the classes for all, so that ranks cannot disagree on them."""
    indexing = IndexOptions(cache_folder(config.index_cache), config.max_bad_files, world)
    val = open_index(data / config.val, None, indexing)
    train = None if config.evaluate and not config.openset else open_index(data / "train", None, indexing)
    needs_labels = val.is_numbered or not (source and source.classes)
    trained = train or world.from_main(
        lambda: training_labels(data, indexing.cache) if needs_labels else None
    )
    if not config.openset and _UNKNOWN in val.classes and not (trained and _UNKNOWN in trained.classes):
        log.info("The validation images in %s are of no class. Only `openset` scores them.", _UNKNOWN)
        known = val.subset(np.flatnonzero(val.labels != val.classes.index(_UNKNOWN)))
        val = known.with_classes([name for name in val.classes if name != _UNKNOWN])
    mapped = world.from_main(lambda: mapped_classes(class_map, trained, val))
    stored = stored_classes(source) if resumes or config.evaluate else None
    was_mapped = source is not None and source.settings.get("class_map")
    val = name_numbers(val, trained, mapped or (stored if was_mapped else None))
    named = train if train and config.openset else val  # whose classes the model must know
    classes, origin = world.from_main(
        lambda: choose_classes(config, class_map, mapped, stored, trained, named, source)
    )
    width = config.train_class_num or len(classes)
    if source and source.classes and config.evaluate and classes[: len(source.classes)] == source.classes:
        width = config.train_class_num or source.content["num_classes"]
    if config.openset:
        assert train is not None and source is not None
        width = width if source.classes else config.train_class_num or head_width(source.weights) or width
        return _open_set(_staged(train, config, world), _staged(val, config, world), classes, width)

    val, train = val.with_classes(classes, origin), train and train.with_classes(classes, origin)
    if train:
        world.from_main(partial(check_agreement, train, val))
    val, train = val.first_classes(width), train and train.first_classes(width)
    if classes[width:]:
        log.info("Using the first %d of %d classes.", width, len(classes))
    if train and (empty := sorted(set(train.classes) - set(train.used_classes()))):
        log.warning("These classes have a label but no training image: %s.", first_few(empty))
    return Dataset(
        train and _staged(train, config, world), _staged(val, config, world), classes[width:], width
    )


def _staged(index: DatasetIndex, config: Config, world: World) -> DatasetIndex:
    return stage(index, Path(config.stage_to).expanduser(), world) if config.stage_to else index


def _open_set(train: DatasetIndex, val: DatasetIndex, classes: list[str], width: int) -> Dataset:
    known = classes[:width]

    def relabelled(index: DatasetIndex) -> DatasetIndex:
        index = index.with_names(numbering(classes)) if index.is_numbered else index
        spellings = {normalize("NFC", name) for name in known}
        others = [name for name in index.classes if normalize("NFC", name) not in spellings]
        labels = index.with_classes([*known, *others]).labels
        return replace(index, classes=tuple(known), labels=np.where(labels < len(known), labels, width))

    return Dataset(None, relabelled(val), classes[width:], width, relabelled(train).first_classes(len(known)))


@dataclass(frozen=True)
class Loaders:
    train: TrainLoader | None  # None when only evaluating
    val: Loader
    backend: str
    threads: int
    fitting: Loader | None = None  # an open set's training images, cut as for validation


def make_loaders(
    config: Config,
    dataset: Dataset,
    images: Preprocessing,
    world: World,
    device: torch.device,
    dtype: torch.dtype,
) -> Loaders:
    if config.synthetic:
        set_threads(cores_for_rank(world), config.workers, decodes_on_gpu=False)
        batch = FixedBatch(
            config.batch_size, images.crop_size, dataset.num_classes, device, dtype, world.rank
        )
        return _synthetic(config, dataset, world, batch)

    backend = choose_backend(config.loader)
    is_raw = all(index.is_raw for index in (dataset.val, dataset.train, dataset.fitting) if index)
    augmentation = Augmentation(**{field.name: getattr(config, field.name) for field in fields(Augmentation)})
    mode, triton = DecodingMode(backend, on_gpu=False), False
    if device.type == "cuda":
        kernels_pass = cache(
            partial(trusts_kernels, config.triton, device, world)
        )  # asked only if they would run
        wanted = DecodingMode(
            backend, not (config.dali_cpu or is_raw), config.gpu_region_decode and backend == "dali"
        )
        mode = trusted_mode(wanted, config.loader == "auto", device, world, kernels_pass)
        triton = mode.triton or (dataset.train is not None and augmentation.changes_pixels and kernels_pass())
    threads = set_threads(cores_for_rank(world), config.workers, mode.on_gpu)
    shared: dict[str, Any] = {
        "batch_size": config.batch_size,
        "interpolation": images.interpolation,
        "mean": images.mean,
        "std": images.std,
        "rank": world.rank,
        "world_size": world.size,
        "threads": threads,
        "device": device,
        "dtype": dtype,
        "backend": mode.backend,
        "max_bad_files": config.max_bad_files,
        "dali_cpu": not mode.on_gpu,
        "triton": triton,
    }
    training = None
    if dataset.train is not None:
        training = train_loader(
            dataset.train,
            crop=crop_sizes(config, images.crop_size),
            augmentation=augmentation,
            seed=config.seed,
            accumulate=config.nsteps_update,
            global_batch_size=config.global_batch_size,
            crop_area=config.crop_area,
            crop_aspect=config.crop_aspect,
            region_decode=config.gpu_region_decode or None,
            **shared,
        )
    centred = partial(
        val_loader, crop=config.val_crop_size or images.crop_size, size=images.val_size, **shared
    )
    fitting = None if dataset.fitting is None else centred(data_dir=dataset.fitting)
    return Loaders(training, centred(data_dir=dataset.val), mode.backend, threads, fitting)


def crop_sizes(config: Config, last: int) -> int | Callable[[int], int]:
    if config.start_crop_size is None:
        return last
    if config.start_crop_size > last:
        raise UserError(f"--start-crop-size ({config.start_crop_size}) must be at most --crop-size ({last}).")
    start, end = (round(share * config.epochs) for share in config.resize_span)
    return progressive_size(config.start_crop_size, last, start, end)


def _synthetic(config: Config, dataset: Dataset, world: World, batch: FixedBatch) -> Loaders:
    place = (config.batch_size, world.rank, world.size)
    training = None
    if dataset.train is not None:
        training = TrainLoader(
            dataset.train,
            TrainShard(len(dataset.train), *place, config.nsteps_update, config.global_batch_size),
            batch,
        )
    return Loaders(training, Loader(dataset.val, ValShard(len(dataset.val), *place), batch), "synthetic", 0)
