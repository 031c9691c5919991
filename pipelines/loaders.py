"""Loaders: a shard of the sample plan, and a backend that executes it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec

import torch

from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.bad_files import BadFileLimit, BadSampleTracker
from dali_imagenet.pipelines.executor import Batch, Executor, OutputSpec, ProgressiveResize
from dali_imagenet.pipelines.index import BadFile, DatasetIndex
from dali_imagenet.pipelines.sampler import TrainPlan, TrainShard, ValPlan, ValShard
from dali_imagenet.pipelines.splits.open import IndexOptions, open_index, open_val_index
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike, cache_folder
from dali_imagenet.utils.preprocessing import CROP_AREA, CROP_ASPECT, IMAGENET_MEAN, IMAGENET_STD


class Loader:
    """One rank's batches. It has no state: `epoch` and `start` say where to begin."""

    def __init__(
        self,
        index: DatasetIndex,
        shard: TrainShard | ValShard,
        executor: Executor,
        bad_samples: BadSampleTracker | None = None,
    ) -> None:
        self.index = index
        self.shard = shard
        self._executor, self._bad_samples = executor, bad_samples

    @property
    def bad_files(self) -> list[BadFile]:
        """(path, reason) of those left out at indexing, then of those that have failed in this loader."""
        return [*self.index.bad_files, *(self._bad_samples.files() if self._bad_samples else ())]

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
    def global_batch(self) -> int:
        return self.shard.global_batch

    def steps_left(self, start: int) -> int:
        return (len(self.index) - start) // self.global_batch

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
    crop: int | Callable[[int], int] = 224,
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
    global_batch_size: int | None = None,
    crop_area: Sequence[float] = CROP_AREA,
    crop_aspect: Sequence[float] = CROP_ASPECT,
    augmentation: Augmentation | None = None,
    interpolation: str = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dali_cpu: bool = False,
    region_decode: bool | None = None,
    max_bad_files: BadFileLimit = None,
    index_cache: PathLike | None = None,
    triton: bool = True,
) -> TrainLoader:
    """Shuffled, randomly cropped batches. An optimizer step takes `accumulate` of them on each rank."""
    backend = choose_backend(backend)
    index = open_index(data_dir, classes, IndexOptions(cache_folder(index_cache), max_bad_files))
    shard = TrainShard(len(index), batch_size, rank, world_size, accumulate, global_batch_size)
    shard.warn_if_short()
    more = augmentation or Augmentation()
    # Padding starts from the central square.
    area, aspect = (crop_area, crop_aspect) if more.crop_padding is None else ((1, 1), (1, 1))
    plan = TrainPlan(index, seed, area, aspect, more.flip, more.repeats, shard.global_batch)
    bad_samples = BadSampleTracker(plan, max_bad_files)

    def plain(output: OutputSpec) -> Executor:
        return _executor(
            backend, plan, bad_samples, shard, output, device, threads, dali_cpu, region_decode, triton
        )

    def at_size(size: int) -> Executor:
        output = OutputSpec(size, interpolation, mean, std, _checked(dtype, device))
        if not more.changes_pixels:
            return plain(output)
        from dali_imagenet.pipelines.augment.executor import AugmentExecutor  # it loads torchvision

        return AugmentExecutor(plain, output, more, seed, triton)

    executor = ProgressiveResize(at_size, crop) if callable(crop) else at_size(crop)
    return TrainLoader(index, shard, executor, bad_samples)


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
    max_bad_files: BadFileLimit = None,
    index_cache: PathLike | None = None,
    triton: bool = True,
) -> Loader:
    """Centre crops; over all ranks, each image once. Labels follow `classes`, else a train/ folder beside."""
    backend = choose_backend(backend)
    index = open_val_index(data_dir, classes, IndexOptions(cache_folder(index_cache), max_bad_files))
    shard = ValShard(len(index), batch_size, rank, world_size)
    output = OutputSpec(crop, interpolation, mean, std, _checked(dtype, device))
    plan = ValPlan(index, crop, size)
    bad_samples = BadSampleTracker(plan, max_bad_files)
    executor = _executor(backend, plan, bad_samples, shard, output, device, threads, dali_cpu, False, triton)
    return Loader(index, shard, executor, bad_samples)


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def choose_backend(backend: str) -> str:
    if backend not in ("auto", "dali", "torch"):
        raise UserError(f"There is no loader backend {backend!r}. Use 'dali' or 'torch'.")
    if backend == "dali" and not has_dali():
        raise UserError(
            "NVIDIA DALI is not installed. Use --loader torch, or on Linux: pip install nvidia-dali-cuda130"
        )
    return backend if backend != "auto" else "dali" if has_dali() else "torch"


def _executor(
    backend: str,
    plan: TrainPlan | ValPlan,
    bad_samples: BadSampleTracker,
    shard: TrainShard | ValShard,
    output: OutputSpec,
    device: str | torch.device,
    threads: int,
    decode_on_cpu: bool,
    region_decode: bool | None,
    triton: bool,
) -> Executor:
    if threads < 1:
        raise UserError(f"A loader needs at least 1 thread, not {threads}.")
    device = _indexed(torch.device(device))
    if backend == "torch":
        from dali_imagenet.pipelines.torch_backend.executor import TorchExecutor

        return TorchExecutor(
            plan, bad_samples, output, device, threads, decode_on_cpu, region_decode is not False, triton
        )

    from dali_imagenet.pipelines.dali_backend.executor import DaliExecutor
    from dali_imagenet.pipelines.dali_backend.pipes import hybrid_pipe

    make_pipe = partial(hybrid_pipe, plan, shard, output, device, threads, decode_on_cpu, region_decode)
    return DaliExecutor(make_pipe, bad_samples, output.dtype)


def _checked(dtype: torch.dtype, device: str | torch.device) -> torch.dtype:
    is_gpu = torch.device(device).type == "cuda"
    if dtype not in (torch.float32, torch.float16) and not (is_gpu and dtype == torch.bfloat16):
        raise UserError(f"A loader delivers float32 or float16, and on a GPU bfloat16 too; not {dtype}.")
    return dtype


def _indexed(device: torch.device) -> torch.device:
    """A GPU with its number, or the CPU with none."""
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UserError(f"The device {device} is not available to a loader here. Use device='cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
