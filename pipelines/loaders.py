"""Loaders: a shard of the sample plan, and a backend that executes it."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from dali_imagenet.pipelines.folders import open_index, open_val_index
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sharding import Positions, TrainShard, ValShard
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike
from dali_imagenet.utils.preprocessing import CROP_AREA, CROP_ASPECT, IMAGENET_MEAN, IMAGENET_STD

Batch = tuple[Tensor, Tensor, Tensor]
"""Normalised channels-last images (N x 3 x H x W) and labels, on the device; image ids, on the host."""


class Executor(Protocol):
    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]: ...


class Loader:
    """One rank's batches. It has no state: `epoch` and `start` say where to begin."""

    def __init__(self, index: DatasetIndex, shard: TrainShard | ValShard, executor: Executor) -> None:
        self.index = index
        self.shard = shard
        self._executor = executor

    @property
    def classes(self) -> list[str]:
        return list(self.index.classes)

    def path(self, image_id: int) -> str:
        """An image's path, relative to the split's folder."""
        return self.index.path(int(image_id))

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """The batches of `epoch` (from 0), after the `start` samples that all ranks together have used."""
        if epoch < 0 or not 0 <= start <= len(self.index):
            raise UserError(f"There is no sample {start} of epoch {epoch} among {len(self.index)} images.")
        return self._executor.run(epoch, self.shard.batches(start))

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch(0)

    def __len__(self) -> int:
        return len(self.shard)


class TrainLoader(Loader):
    shard: TrainShard

    @property
    def loss_weights(self) -> list[float]:
        """For each batch of a step, the factor that makes the ranks' average the global batch's mean."""
        shard = self.shard
        return [size * shard.world_size / shard.global_batch for size in shard.step_batch_sizes()]

    def __iter__(self) -> Iterator[Batch]:
        raise UserError("A training loader needs the epoch, or every pass is the same: use loader.epoch(n).")


def train_loader(
    data_dir: PathLike | DatasetIndex,
    batch_size: int = 64,
    crop: int = 224,
    *,
    threads: int = 4,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    dtype: torch.dtype = torch.float32,
    classes: Sequence[str] | None = None,
    accumulate: int = 1,
    crop_area: Sequence[float] = CROP_AREA,
    crop_aspect: Sequence[float] = CROP_ASPECT,
    interpolation: str = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dali_cpu: bool = False,
    region_decode: bool | None = None,
) -> TrainLoader:
    """Shuffled, randomly cropped batches. An optimizer step takes `accumulate` of them on each rank."""
    check_backend(backend)
    from dali_imagenet.pipelines.dali_loader import DaliExecutor
    from dali_imagenet.pipelines.dali_pipes import HybridTrainPipe

    index = open_index(data_dir, classes)
    shard = TrainShard(len(index), batch_size, rank, world_size, accumulate)
    shard.warn_if_short()
    make_pipe = partial(
        HybridTrainPipe,
        data_dir=index,
        crop=crop,
        dali_cpu=dali_cpu,
        seed=seed,
        crop_area=crop_area,
        crop_aspect=crop_aspect,
        region_decode=region_decode,
        interpolation=interpolation,
        mean=mean,
        std=std,
        **_pipe_arguments(shard, threads, device, dtype),
    )
    return TrainLoader(index, shard, DaliExecutor(make_pipe))


def val_loader(
    data_dir: PathLike | DatasetIndex,
    batch_size: int = 64,
    crop: int = 224,
    size: int = 256,
    *,
    threads: int = 4,
    rank: int = 0,
    world_size: int = 1,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    dtype: torch.dtype = torch.float32,
    classes: Sequence[str] | None = None,
    interpolation: str = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dali_cpu: bool = False,
) -> Loader:
    """Centre crops; over all ranks, each image once. Labels follow `classes`, else a train/ folder beside."""
    check_backend(backend)
    from dali_imagenet.pipelines.dali_loader import DaliExecutor
    from dali_imagenet.pipelines.dali_pipes import HybridValPipe

    index = open_val_index(data_dir, classes)
    shard = ValShard(len(index), batch_size, rank, world_size)
    make_pipe = partial(
        HybridValPipe,
        data_dir=index,
        crop=crop,
        size=size,
        dali_cpu=dali_cpu,
        interpolation=interpolation,
        mean=mean,
        std=std,
        **_pipe_arguments(shard, threads, device, dtype),
    )
    return Loader(index, shard, DaliExecutor(make_pipe))


def check_backend(backend: str) -> None:
    if backend not in ("auto", "dali"):
        raise UserError(f"There is no loader backend {backend!r}. Use 'dali'.")
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        raise UserError("NVIDIA DALI is not installed. On Linux, run: pip install nvidia-dali-cuda130")


def _pipe_arguments(
    shard: TrainShard | ValShard, threads: int, device: str | torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    if dtype not in (torch.float32, torch.float16):
        raise UserError(f"DALI delivers float32 or float16, not {dtype}.")
    if threads < 1:
        raise UserError(f"A loader needs at least 1 thread, not {threads}.")
    return {
        "batch_size": shard.batch_size,
        "rank": shard.rank,
        "world_size": shard.world_size,
        "num_threads": threads,
        "device_id": _device_id(torch.device(device)),
        "half": dtype == torch.float16,
        "channels_last": True,
        "labels_on_device": True,
    }


def _device_id(device: torch.device) -> int | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UserError(f"The device {device} is not available to DALI here. Use device='cpu'.")
    return torch.cuda.current_device() if device.index is None else device.index
