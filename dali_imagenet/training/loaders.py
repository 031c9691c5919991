"""The run's loaders, and how they decode."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch

from dali_imagenet.assembly.loaders import loader_options, make_val_loader, pixel_options
from dali_imagenet.config.options import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.launch.hardware import cores_for_rank, set_threads
from dali_imagenet.optim.curriculum import Curriculum
from dali_imagenet.pipelines.augment.custom import Transform
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.checks import DecodingMode, cut_if_right
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import Loader, TrainLoader, train_loader
from dali_imagenet.pipelines.sampler import TrainShard, ValShard
from dali_imagenet.pipelines.tools.synthetic import FixedBatch
from dali_imagenet.training.cutting import MakeLoader, cut_if_faster
from dali_imagenet.training.dataset import Dataset
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import import_instance
from dali_imagenet.utils.preprocessing import Preprocessing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaders:
    train: TrainLoader
    val: Loader
    backend: str
    threads: int


def make_loaders(
    config: Config,
    dataset: Dataset,
    preprocessing: Preprocessing,
    world: World,
    device: torch.device,
    dtype: torch.dtype,
) -> Loaders:
    if config.synthetic:
        set_threads(cores_for_rank(world), config.workers, decodes_on_gpu=False)
        batch = FixedBatch(
            config.batch_size, preprocessing.crop_size, dataset.num_classes, device, dtype, world.rank
        )
        return _synthetic_loaders(config, dataset, world, batch)

    is_raw = dataset.train.is_raw and dataset.val.is_raw
    augmentation = Augmentation(**{field.name: getattr(config, field.name) for field in fields(Augmentation)})
    augments = bool(augmentation.changes_pixels or config.transform)
    options = loader_options(config, world, device, dtype, is_raw, augments)
    cropping: dict[str, Any] = {
        "crop_area": config.crop_area,
        "crop_aspect": config.crop_aspect,
        "region_decode": config.gpu_region_decode or None,
    }
    alone = {**options, "rank": 0, "world_size": 1, "max_bad_files": "100%"}
    make = partial(train_loader, crop=preprocessing.crop_size, **cropping, **alone)
    training = train_loader(
        _cut_or_whole(config, dataset.train, options, make, world),
        crop=crop_sizes(config, preprocessing.crop_size),
        augmentation=augmentation,
        magnitude=_magnitudes(config, preprocessing.crop_size),
        transform=_transform(config.transform) if config.transform else None,
        balance_classes=config.class_balance == "sample",
        seed=config.seed,
        accumulate=config.nsteps_update,
        global_batch_size=config.global_batch_size,
        **cropping,
        **pixel_options(preprocessing, config.train_interpolation),
        **options,
    )
    validation = make_val_loader(config, dataset.val, preprocessing, options)
    return Loaders(training, validation, options["backend"], options["threads"])


def _transform(path: str) -> Transform:
    if not callable(transform := import_instance(path, "--transform")):
        raise UserError(f"--transform: {path} is a {type(transform).__name__}, which cannot be called.")
    log.info("--transform runs on the CPU, one image at a time, and each step waits for it.")
    return transform


def _cut_or_whole(
    config: Config, index: DatasetIndex, options: Mapping[str, Any], make: MakeLoader, world: World
) -> DatasetIndex:
    if options["dali_cpu"]:
        return index
    region = config.gpu_region_decode and options["backend"] == "dali"
    mode = DecodingMode(options["backend"], region=region)
    index = cut_if_right(index, mode, options["device"], world)
    # A GPU's pixels may differ a little between the two ways, so a repeatable run cannot go by a clock.
    if config.deterministic or not index.is_cut:
        return index
    return cut_if_faster(index, make, config.batch_size, world)


def crop_sizes(config: Config, last: int) -> int | Callable[[int], int]:
    """The training crop size: `last`, or with progressive resizing, a function of the epoch."""
    curriculum = Curriculum.of(config, last)
    return last if curriculum.sizes == {last} else curriculum.size


def _magnitudes(config: Config, crop: int) -> Callable[[int], float] | None:
    if config.randaugment_start is None:
        return None
    first, last = config.randaugment_start, config.randaugment_magnitude
    return partial(Curriculum.of(config, crop).magnitude, first, last)


def _synthetic_loaders(config: Config, dataset: Dataset, world: World, batch: FixedBatch) -> Loaders:
    train_shard = TrainShard(
        len(dataset.train),
        config.batch_size,
        world.rank,
        world.size,
        config.nsteps_update,
        config.global_batch_size,
    )
    training = TrainLoader(dataset.train, train_shard, batch)
    val_shard = ValShard(len(dataset.val), config.batch_size, world.rank, world.size)
    return Loaders(training, Loader(dataset.val, val_shard, batch), backend="synthetic", threads=0)
