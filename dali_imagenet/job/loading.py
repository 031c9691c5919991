"""The run's loaders: which backend, where it decodes, and with how many threads."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any

import torch

from dali_imagenet.config.options import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.doctor.decoding import DecodingMode, trusted_mode, trusts_kernels
from dali_imagenet.jobs.data import Dataset
from dali_imagenet.launch.cores import claim_cores, set_threads
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.loaders import Loader, TrainLoader, choose_backend, train_loader, val_loader
from dali_imagenet.pipelines.sharding import TrainShard, ValShard
from dali_imagenet.pipelines.tools.synthetic import FixedBatch
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import Preprocessing
from dali_imagenet.utils.schedules import growing_size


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
        set_threads(claim_cores(world), config.workers, decodes_on_gpu=False)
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
    threads = set_threads(claim_cores(world), config.workers, mode.on_gpu)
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
    return growing_size(config.start_crop_size, last, start, end)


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
