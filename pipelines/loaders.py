"""`train_loader` and `val_loader`. A loader is one rank's shard of the sample plan, run by a backend."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from dali_imagenet.pipelines.augment.custom import Transform, Transformed
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.bad_files import BadFileLimit, BadSampleTracker
from dali_imagenet.pipelines.checks import DecodingMode, cut_if_right, working_mode
from dali_imagenet.pipelines.executor import Batch, Bordered, Executor, OutputSpec, ProgressiveResize, Tagged
from dali_imagenet.pipelines.index import BadFile, DatasetIndex, PixelRules
from dali_imagenet.pipelines.sampler import Positions, TrainPlan, TrainShard, ValPlan, ValShard
from dali_imagenet.pipelines.splits.open import IndexOptions, open_index
from dali_imagenet.pipelines.splits.validation_pixels import open_like_training
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike, cache_folder, check_encoding
from dali_imagenet.utils.installing import dali_command, has_dali
from dali_imagenet.utils.preprocessing import CROP_AREA, CROP_ASPECT, IMAGENET_MEAN, IMAGENET_STD


class BatchMaker(Protocol):
    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Any]: ...


class ShardLoader:
    """One rank's batches: an executor's results for the positions of a shard.

    A loader stores no position: the arguments of `epoch` say where to begin.
    """

    def __init__(self, shard: TrainShard | ValShard, executor: BatchMaker) -> None:
        self.shard, self._executor = shard, executor

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        return self._executor.run(epoch, self.shard.batches(start))

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(0)

    def __len__(self) -> int:
        """The number of this rank's batches in an epoch."""
        return len(self.shard)


class StepLoader(ShardLoader):
    """A `ShardLoader` whose batches make up optimizer steps."""

    shard: TrainShard

    @property
    def global_batch(self) -> int:
        """The number of samples in one optimizer step, over all ranks."""
        return self.shard.global_batch

    def steps_left(self, start: int) -> int:
        """Return the number of optimizer steps that remain in an epoch.

        Args:
            start: How many of the epoch's samples all ranks together have used.
        """
        return (self.shard.total - start) // self.global_batch

    @property
    def loss_weights(self) -> list[float]:
        """A loss factor for each batch of a step, so that averaging over ranks gives the global mean."""
        shard = self.shard
        return [size * shard.world_size / shard.global_batch for size in shard.step_batch_sizes()]

    def __iter__(self) -> Iterator[Batch]:
        raise UserError("A training loader needs the epoch, or every pass is the same: use loader.epoch(n).")


class Loader(ShardLoader):
    """One rank's batches of `(images, labels, ids)`. `train_loader` and `val_loader` make loaders."""

    def __init__(
        self,
        index: DatasetIndex,
        shard: TrainShard | ValShard,
        executor: Executor,
        bad_samples: BadSampleTracker | None = None,
    ) -> None:
        super().__init__(shard, Tagged(executor, index) if index.is_multi_label else executor)
        self.index, self._bad_samples = index, bad_samples

    @property
    def bad_files(self) -> list[BadFile]:
        """`(path, reason)` of the files left out at indexing, then of those that failed in this loader."""
        failed = self._bad_samples.files() if self._bad_samples else []
        return [*self.index.bad_files, *failed]

    @property
    def classes(self) -> list[str]:
        """The class names, in label order."""
        return list(self.index.classes)

    def path(self, image_id: int) -> str:
        """Return an image's path, relative to the split's folder.

        Args:
            image_id: One of a batch's `ids`.
        """
        return self.index.path(int(image_id))

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Iterate over this rank's batches of one epoch.

        Args:
            epoch: The epoch, counted from 0. In training it selects the shuffle and the augmentation.
            start: How many of the epoch's samples to skip, counted over all ranks, in order to resume.

        Returns:
            An iterator of `(images, labels, ids)`. `images` (normalized, N x 3 x H x W, channels-last) and
            `labels` are on the device, and `ids` are on the host. The labels of a multi-label split are
            N x classes floats, each 0 or 1.
        """
        if epoch < 0 or not 0 <= start <= len(self.index):
            raise UserError(f"There is no sample {start} of epoch {epoch} among {len(self.index)} images.")
        return super().epoch(epoch, start)


class TrainLoader(StepLoader, Loader):
    """A `Loader` of training batches. Iterate with `loader.epoch(n)`, because each epoch is different."""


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
    magnitude: Callable[[int], float] | None = None,
    interpolation: str = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dali_cpu: bool = False,
    region_decode: bool | None = None,
    max_bad_files: BadFileLimit = None,
    index_cache: PathLike | None = None,
    triton: bool = True,
    exif_rotate: bool | None = None,
    pixel_range: tuple[float, float] | None = None,
    text_encoding: str | None = None,
    labels_from: str | None = None,
    label_column: str | None = None,
    multi_label: bool | None = None,
    uncertain_tags: str | None = None,
    allow_missing_shards: bool = False,
    balance_classes: bool = False,
    transform: Transform | None = None,
) -> TrainLoader:
    """Make a loader of shuffled, randomly cropped and flipped training batches.

    Args:
        data_dir: The split, such as "imagenet/train". It may hold class folders or a pack, or be the name
            that a label file or shards carry.
        batch_size: The number of images in one batch on this rank.
        crop: The output's side in pixels, or a function from the epoch to that side.
        threads: The number of decoding threads.
        seed: The seed of the shuffle and the augmentation. It must be the same on every rank.
        rank: This process's rank. It is not taken from the process group.
        world_size: The number of ranks.
        device: Where the images and labels are delivered.
        backend: "dali", "torch", or "auto" for DALI if it is installed.
        dtype: The images' type: float32, float16, or on a GPU also bfloat16.
        classes: The class names in label order; by default, the split's own.
        accumulate: The number of batches that a rank takes for each optimizer step.
        global_batch_size: The number of samples in each optimizer step, on any number of ranks.
            `batch_size` is then the most that a rank takes at once.
        crop_area: The (min, max) fraction of the image's area that a crop covers.
        crop_aspect: The (min, max) ratio of a crop's width to its height.
        augmentation: An `Augmentation`, for padding, flips, RandAugment and so on; by default, only flips.
        magnitude: A function from the epoch to RandAugment's magnitude, instead of a constant one.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest".
        mean: Each channel's mean for normalization, on a scale of 0 to 1.
        std: Each channel's standard deviation, on the same scale.
        dali_cpu: Decode on the CPU even if `device` is a GPU. It applies to both backends.
        region_decode: Decode only the cropped region. By default this is on when decoding on the CPU.
        max_bad_files: How many unreadable files to allow: a count, or a fraction such as "2%" or 0.02.
            The default is 1%, and at least 10.
        index_cache: The folder for cached indexes; by default dali-imagenet in the user's cache folder.
        triton: On a GPU, use the batched Triton kernels if Triton can run.
        exif_rotate: Turn photos upright, as their EXIF orientation says. By default this is on, except
            for ImageNet's classes, whose published scores ignore it.
        pixel_range: The values of black and white in 16-bit and float images; by default the range of
            the training split.
        text_encoding: The encoding of a label file; by default UTF-8 or UTF-16.
        labels_from: "folders" or "file": which to follow where class folders and a label file disagree.
        label_column: The column that has the labels: its heading, or its number from 1.
        multi_label: Whether an image has any number of tags, or one class. By default the labels tell,
            and text that could be either is refused.
        uncertain_tags: "present" or "absent": how to take a tag that a label file marks as uncertain.
        allow_missing_shards: Use the split although some of its shards are missing.
        balance_classes: Draw each class equally often, by repeating the images of small ones.
        transform: Your own augmentation. It takes each crop as a PIL image, and returns an image of that
            size. It runs in the calling thread, with the global generators seeded for each sample.

    Returns:
        A loader whose `epoch(n)` yields `(images, labels, ids)`. An epoch's last, incomplete global batch
        is dropped.
    """
    wanted = DecodingMode(choose_backend(backend), not dali_cpu, bool(region_decode), triton)
    indexing = _indexing(
        index_cache,
        max_bad_files,
        pixels=PixelRules(exif_rotate, pixel_range),
        text_encoding=text_encoding,
        labels_from=labels_from,
        label_column=label_column,
        multi_label=multi_label,
        uncertain_tags=uncertain_tags,
        allow_missing_shards=allow_missing_shards,
    )
    index = open_index(data_dir, classes, indexing)
    if balance_classes and index.is_multi_label:
        raise UserError(
            "balance_classes draws each class equally often, which has no meaning where an image has "
            "several tags. Leave it out."
        )
    settings = augmentation or Augmentation()
    augments = settings.changes_pixels or transform is not None
    gpu_or_cpu = _resolve_device(torch.device(device))
    mode, index = _checked(wanted, backend == "auto", index, gpu_or_cpu, augments)
    shard = TrainShard(len(index), batch_size, rank, world_size, accumulate, global_batch_size)
    shard.warn_if_short()
    if settings.crop_padding is not None:  # a padded crop starts from the central square
        crop_area, crop_aspect = (1, 1), (1, 1)
    plan = TrainPlan(
        index,
        seed,
        crop_area,
        crop_aspect,
        flips=settings.flip,
        repeats=settings.repeats,
        global_batch=shard.global_batch,
        is_balanced=balance_classes,
        alternates_flips=settings.alternate_flips,
    )
    bad_samples = BadSampleTracker(plan, max_bad_files)

    def make_backend(output: OutputSpec) -> Executor:
        executor = _make_executor(mode, plan, bad_samples, shard, output, gpu_or_cpu, threads, region_decode)
        return executor if transform is None else Transformed(executor, transform, seed)

    def make_executor(size: int) -> Executor:
        output = OutputSpec(size, interpolation, mean, std, _checked_dtype(dtype, device))
        if not augments:
            return make_backend(output)
        from dali_imagenet.pipelines.augment.executor import AugmentExecutor  # slow to import

        return AugmentExecutor(make_backend, output, settings, seed, mode.triton, magnitude)

    executor = ProgressiveResize(make_executor, crop) if callable(crop) else make_executor(crop)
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
    crop_mode: str = "center",
    exif_rotate: bool | None = None,
    pixel_range: tuple[float, float] | None = None,
    text_encoding: str | None = None,
    labels_from: str | None = None,
    label_column: str | None = None,
    multi_label: bool | None = None,
    uncertain_tags: str | None = None,
    allow_missing_shards: bool = False,
) -> Loader:
    """Make a loader of center-cropped validation batches. Over all ranks, it yields each image once.

    Args:
        data_dir: The split, such as "imagenet/val". It may hold class folders or a pack, or be the name
            that a label file or shards carry.
        batch_size: The number of images in one batch on this rank. The last batch may be smaller.
        crop: The output's side in pixels.
        size: The length to which the shorter side is resized before cropping; at least `crop`.
        threads: The number of decoding threads.
        rank: This process's rank. It is not taken from the process group.
        world_size: The number of ranks.
        device: Where the images and labels are delivered.
        backend: "dali", "torch", or "auto" for DALI if it is installed.
        dtype: The images' type: float32, float16, or on a GPU also bfloat16.
        classes: The class names in label order. By default, labels follow the training split beside
            `data_dir` if that has all of this split's classes.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest".
        mean: Each channel's mean for normalization, on a scale of 0 to 1.
        std: Each channel's standard deviation, on the same scale.
        dali_cpu: Decode on the CPU even if `device` is a GPU. It applies to both backends.
        max_bad_files: How many unreadable files to allow: a count, or a fraction such as "2%" or 0.02.
            The default is 1%, and at least 10.
        index_cache: The folder for cached indexes; by default dali-imagenet in the user's cache folder.
        triton: On a GPU, use the batched Triton kernels if Triton can run.
        crop_mode: What is resized to `size`. "center": the shorter side. "squash": both sides. "border": the
            longer side, with the mean colour around the image. "unscaled": nothing; the central 224 px are
            taken, as for ImageNet-C, and resized only if `crop` differs.
        exif_rotate: Turn photos upright, as their EXIF orientation says. By default this is on, except
            for ImageNet's classes, whose published scores ignore it.
        pixel_range: The values of black and white in 16-bit and float images; by default the range of
            the training split.
        text_encoding: The encoding of a label file; by default UTF-8 or UTF-16.
        labels_from: "folders" or "file": which to follow where class folders and a label file disagree.
        label_column: The column that has the labels: its heading, or its number from 1.
        multi_label: Whether an image has any number of tags, or one class. By default the labels tell,
            and text that could be either is refused.
        uncertain_tags: "present" or "absent": how to take a tag that a label file marks as uncertain.
        allow_missing_shards: Use the split although some of its shards are missing.

    Returns:
        An iterable of `(images, labels, ids)`. Ranks may have different numbers of batches.
    """
    wanted = DecodingMode(choose_backend(backend), not dali_cpu, triton=triton)
    indexing = _indexing(
        index_cache,
        max_bad_files,
        pixels=PixelRules(exif_rotate, pixel_range),
        text_encoding=text_encoding,
        labels_from=labels_from,
        label_column=label_column,
        multi_label=multi_label,
        uncertain_tags=uncertain_tags,
        allow_missing_shards=allow_missing_shards,
    )
    index = open_like_training(data_dir, classes, indexing)
    gpu_or_cpu = _resolve_device(torch.device(device))
    mode, index = _checked(wanted, backend == "auto", index, gpu_or_cpu)
    shard = ValShard(len(index), batch_size, rank, world_size)
    output = OutputSpec(crop, interpolation, mean, std, _checked_dtype(dtype, device))
    plan = ValPlan(index, crop, size, crop_mode)
    bad_samples = BadSampleTracker(plan, max_bad_files)
    executor = _make_executor(
        mode, plan, bad_samples, shard, output, gpu_or_cpu, threads, region_decode=False
    )
    if crop_mode == "border":
        executor = Bordered(executor, plan, output)
    return Loader(index, shard, executor, bad_samples)


def _indexing(cache: PathLike | None, limit: BadFileLimit, **options: Any) -> IndexOptions:
    check_encoding(options["text_encoding"])
    if options["uncertain_tags"] not in (None, "present", "absent"):
        raise UserError(f"uncertain_tags must be 'present' or 'absent', not {options['uncertain_tags']!r}.")
    return IndexOptions(cache_folder(cache), limit, **options)


def choose_backend(backend: str) -> str:
    if backend not in ("auto", "dali", "torch"):
        raise UserError(f"There is no loader backend {backend!r}. Use 'dali' or 'torch'.")
    if backend == "dali" and not has_dali():
        raise UserError(f"NVIDIA DALI is not installed. Use --loader torch, or on Linux: {dali_command()}")
    if backend == "auto":
        return "dali" if has_dali() else "torch"
    return backend


def _checked(
    wanted: DecodingMode,
    may_change_backend: bool,
    index: DatasetIndex,
    device: torch.device,
    augments: bool = False,
) -> tuple[DecodingMode, DatasetIndex]:
    """The mode and the index, without any fast path that fails its check on this GPU."""
    wanted = wanted._replace(on_gpu=wanted.on_gpu and not index.is_raw)
    mode = working_mode(wanted, device, may_change_backend=may_change_backend, augments=augments)
    return mode, cut_if_right(index, mode, device)


def _make_executor(
    mode: DecodingMode,
    plan: TrainPlan | ValPlan,
    bad_samples: BadSampleTracker,
    shard: TrainShard | ValShard,
    output: OutputSpec,
    device: torch.device,
    threads: int,
    region_decode: bool | None,
) -> Executor:
    if threads < 1:
        raise UserError(f"A loader needs at least 1 thread, not {threads}.")
    if mode.backend == "torch":
        from dali_imagenet.pipelines.torch_backend.executor import TorchExecutor

        return TorchExecutor(
            plan,
            bad_samples,
            output,
            device,
            threads=threads,
            decode_on_cpu=not mode.on_gpu,
            region_decode=region_decode is not False,
            triton=mode.triton,
        )

    from dali_imagenet.pipelines.dali_backend.executor import DaliExecutor
    from dali_imagenet.pipelines.dali_backend.pipes import hybrid_pipe

    make_pipe = partial(hybrid_pipe, plan, shard, output, device, threads, not mode.on_gpu, region_decode)
    return DaliExecutor(make_pipe, bad_samples, output.dtype)


def _checked_dtype(dtype: torch.dtype, device: str | torch.device) -> torch.dtype:
    is_gpu = torch.device(device).type == "cuda"
    if dtype not in (torch.float32, torch.float16) and not (is_gpu and dtype == torch.bfloat16):
        raise UserError(f"A loader delivers float32 or float16, and on a GPU bfloat16 too; not {dtype}.")
    return dtype


def _resolve_device(device: torch.device) -> torch.device:
    """Return a CUDA device with an explicit index, or the CPU with none."""
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UserError(f"The device {device} is not available to a loader here. Use device='cpu'.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
