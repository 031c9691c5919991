"""HybridTrainPipe and HybridValPipe: DALI pipelines that execute the sample plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from nvidia.dali import Pipeline

from dali_imagenet.pipelines.checks import DecodingMode, cut_if_right, hardware_share, working_mode
from dali_imagenet.pipelines.dali_backend.feed import Feed
from dali_imagenet.pipelines.dali_backend.graph import GraphOptions, define_graph, uses_windows
from dali_imagenet.pipelines.decode.regions import needed_regions
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import Plan, Samples, TrainPlan, TrainShard, ValPlan, ValShard
from dali_imagenet.pipelines.splits.open import IndexOptions, open_index
from dali_imagenet.pipelines.splits.validation_pixels import open_like_training
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike
from dali_imagenet.utils.preprocessing import CROP_AREA, CROP_ASPECT, IMAGENET_MEAN, IMAGENET_STD


class PlannedPipe(Pipeline):
    """Streams full batches endlessly, like DALI's file reader, unless a loader replaces `feed.inputs`."""

    _pipe = None  # Pipeline.__del__ reads this attribute, even if the constructor raised an error

    def __init__(
        self,
        num_threads: int,
        device_id: int | None,
        plan: Plan,
        shard: TrainShard | ValShard,
        options: GraphOptions,
    ) -> None:
        depth = 3 if options.on_gpu else 2
        super().__init__(shard.batch_size, num_threads, device_id, seed=0, prefetch_queue_depth=depth)
        self.plan, self.shard, self.options = plan, shard, options
        batches, in_windows = _endless_batches(plan, shard), uses_windows(plan.index, options)
        regions = partial(
            needed_regions,
            crop=options.crop,
            interpolation=options.interpolation,
            confined=options.region_decode,
        )
        self.feed = Feed(plan.index, batches, num_threads, regions, in_windows)

    def define_graph(self) -> tuple[Any, Any]:
        """Define the graph's outputs, `(images, labels)`. DALI calls this when it builds the pipeline."""
        return define_graph(self.feed, self.options, isinstance(self.plan, TrainPlan))

    def outputs(self, cuda_stream: Any = None) -> Any:
        """Like `Pipeline.outputs`, but an unreadable image raises a `UserError` that names it.

        Args:
            cuda_stream: Passed on to DALI.
        """
        with self.feed.name_bad_images():
            return super().outputs(cuda_stream)

    def share_outputs(self, cuda_stream: Any = None) -> Any:
        """Like `Pipeline.share_outputs`, but an unreadable image raises a `UserError` that names it.

        Args:
            cuda_stream: Passed on to DALI.
        """
        with self.feed.name_bad_images():
            return super().share_outputs(cuda_stream)

    def epoch_size(self, name: str | None = None) -> int | dict[str, int]:
        """Return the number of images over all ranks.

        Args:
            name: The reader's name, "Reader". Without it, the result is `{"Reader": count}`.
        """
        return {"Reader": self.shard.total} if name is None else self.shard.total

    def reader_meta(self, name: str | None = None) -> dict[str, Any]:
        """Return the reader's metadata, which a DALI iterator with `reader_name="Reader"` asks for.

        Args:
            name: The reader's name, "Reader". Without it, the result is `{"Reader": metadata}`.
        """
        shard = self.shard
        left_over = shard.total % shard.world_size if isinstance(shard, TrainShard) else 0
        meta = {
            "epoch_size": shard.total - left_over,
            "epoch_size_padded": shard.total - left_over,
            "number_of_shards": shard.world_size,
            "shard_id": shard.rank,
            "pad_last_batch": False,
            "stick_to_shard": True,
        }
        return {"Reader": meta} if name is None else meta


class HybridTrainPipe(PlannedPipe):
    """A DALI pipeline of shuffled, randomly cropped and flipped images.

    Its outputs are images and N x 1 labels. Wrap it in a `DALIClassificationIterator`.

    Args:
        batch_size: The number of images in one batch on this rank.
        num_threads: The number of CPU threads.
        device_id: The GPU's index, or None to run everything on the CPU.
        data_dir: The split, such as "imagenet/train".
        crop: The output's side in pixels.
        dali_cpu: Decode on the CPU even if there is a GPU.
        seed: The seed of the shuffle, crops and flips. It must be the same on every rank.
        rank: This process's rank; by default the process group's, or 0.
        world_size: The number of ranks; by default the process group's, or 1.
        crop_area: The (min, max) fraction of the image's area that a crop covers.
        crop_aspect: The (min, max) ratio of a crop's width to its height.
        region_decode: Decode only the cropped region. By default this is on when decoding on the CPU.
        plan: Used by `train_loader`: a sample plan that replaces `seed`, `crop_area` and `crop_aspect`.
        **output: The keywords below.

    Keyword Args:
        interpolation: "bilinear" (the default), "bicubic", "lanczos" or "nearest".
        mean: Each channel's mean for normalization, on a scale of 0 to 1; by default ImageNet's.
        std: Each channel's standard deviation, on the same scale; by default ImageNet's.
        dtype: The images' type, `torch.float32` (the default) or `torch.float16`.
        channels_last: True gives N x H x W x 3 images instead of N x 3 x H x W.
        labels_on_device: True puts the labels on the GPU instead of the host.
    """

    def __init__(
        self,
        batch_size: int,
        num_threads: int,
        device_id: int | None,
        data_dir: PathLike | DatasetIndex,
        crop: int,
        dali_cpu: bool = False,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        crop_area: Sequence[float] = CROP_AREA,
        crop_aspect: Sequence[float] = CROP_ASPECT,
        region_decode: bool | None = None,
        plan: TrainPlan | None = None,
        **output: Any,
    ) -> None:
        index = open_index(data_dir)
        if plan is None:  # a loader has made the checks
            _refuse_tags(index, "train_loader")
            index, dali_cpu = _checked(index, device_id, dali_cpu, bool(region_decode))
        options = graph_options(device_id, crop, dali_cpu, region_decode, **output)
        shard = TrainShard(len(index), batch_size, *_rank_and_world_size(rank, world_size))
        plan = plan or TrainPlan(index, seed, crop_area, crop_aspect)
        super().__init__(num_threads, device_id, plan, shard, _timed(options, device_id, num_threads))


class HybridValPipe(PlannedPipe):
    """A DALI pipeline of resized and center-cropped images, in order.

    Its batches are always full, so they wrap around at the end of an epoch. `val_loader` yields each
    image exactly once.

    Its outputs are images and N x 1 labels. Wrap it in a `DALIClassificationIterator`.

    Args:
        batch_size: The number of images in one batch on this rank.
        num_threads: The number of CPU threads.
        device_id: The GPU's index, or None to run everything on the CPU.
        data_dir: The split, such as "imagenet/val".
        crop: The output's side in pixels.
        size: The length to which the shorter side is resized before cropping; at least `crop`.
        dali_cpu: Decode on the CPU even if there is a GPU.
        rank: This process's rank; by default the process group's, or 0.
        world_size: The number of ranks; by default the process group's, or 1.
        plan: Used by `val_loader`: a sample plan that replaces `size`.
        **output: The keywords below.

    Keyword Args:
        interpolation: "bilinear" (the default), "bicubic", "lanczos" or "nearest".
        mean: Each channel's mean for normalization, on a scale of 0 to 1; by default ImageNet's.
        std: Each channel's standard deviation, on the same scale; by default ImageNet's.
        dtype: The images' type, `torch.float32` (the default) or `torch.float16`.
        channels_last: True gives N x H x W x 3 images instead of N x 3 x H x W.
        labels_on_device: True puts the labels on the GPU instead of the host.
    """

    def __init__(
        self,
        batch_size: int,
        num_threads: int,
        device_id: int | None,
        data_dir: PathLike | DatasetIndex,
        crop: int,
        size: int,
        dali_cpu: bool = False,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        plan: ValPlan | None = None,
        **output: Any,
    ) -> None:
        index = open_like_training(data_dir, None, IndexOptions())
        if plan is None:
            _refuse_tags(index, "val_loader")
            index, dali_cpu = _checked(index, device_id, dali_cpu)
        options = graph_options(device_id, crop, dali_cpu, region_decode=False, **output)
        shard = ValShard(len(index), batch_size, *_rank_and_world_size(rank, world_size))
        plan = plan or ValPlan(index, crop, size)
        super().__init__(num_threads, device_id, plan, shard, _timed(options, device_id, num_threads))


def hybrid_pipe(
    plan: TrainPlan | ValPlan,
    shard: TrainShard | ValShard,
    output: OutputSpec,
    device: torch.device,
    threads: int,
    dali_cpu: bool,
    region_decode: bool | None,
) -> HybridTrainPipe | HybridValPipe:
    """Make the DALI pipeline that a loader runs."""
    options: dict[str, Any] = {
        "batch_size": shard.batch_size,
        "num_threads": threads,
        "device_id": device.index,
        "data_dir": plan.index,
        "crop": output.crop,
        "dali_cpu": dali_cpu,
        "rank": shard.rank,
        "world_size": shard.world_size,
        "interpolation": output.interpolation,
        "mean": output.mean,
        "std": output.std,
        "dtype": output.dtype,
        "channels_last": True,
        "labels_on_device": True,
    }
    if isinstance(plan, TrainPlan):
        return HybridTrainPipe(region_decode=region_decode, plan=plan, **options)
    return HybridValPipe(size=plan.size, plan=plan, **options)


def graph_options(
    device_id: int | None,
    crop: int,
    dali_cpu: bool,
    region_decode: bool | None,
    *,
    interpolation: str = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    labels_on_device: bool = False,
) -> GraphOptions:
    on_gpu = device_id is not None
    decode_on_gpu = on_gpu and not dali_cpu
    return GraphOptions(
        crop=crop,
        interpolation=interpolation,
        mean=mean,
        std=std,
        on_gpu=on_gpu,
        decode_on_gpu=decode_on_gpu,
        # Off by default on a GPU: nvImageCodec 0.9 is reported to crash on regions on A100 and H100.
        region_decode=not decode_on_gpu if region_decode is None else region_decode,
        dtype=dtype,
        channels_last=channels_last,
        labels_on_gpu=on_gpu and labels_on_device,
    )


def _timed(options: GraphOptions, device_id: int | None, threads: int) -> GraphOptions:
    if device_id is None or not options.decode_on_gpu:
        return options
    return replace(options, hardware_share=hardware_share(torch.device("cuda", device_id), threads))


def _refuse_tags(index: DatasetIndex, loader: str) -> None:
    if index.is_multi_label:
        raise UserError(
            f"{index.root} is multi-label, and a Hybrid pipe gives one label for each image. Use {loader}, "
            "whose labels are then a row of 0 and 1 for each image."
        )


def _checked(
    index: DatasetIndex, device_id: int | None, dali_cpu: bool, region: bool = False
) -> tuple[DatasetIndex, bool]:
    """The index and `dali_cpu`, without any fast path that fails its check on this GPU."""
    if device_id is None or not torch.cuda.is_available():
        return index, dali_cpu
    device = torch.device("cuda", device_id)
    mode = working_mode(DecodingMode("dali", not (dali_cpu or index.is_raw), region), device)
    return cut_if_right(index, mode, device), not mode.on_gpu


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The global rank and world size, from the process group unless they are given."""
    has_group = dist.is_available() and dist.is_initialized()
    if rank is None:
        rank = dist.get_rank() if has_group else 0
    if world_size is None:
        world_size = dist.get_world_size() if has_group else 1
    return rank, world_size


def _endless_batches(plan: Plan, shard: TrainShard | ValShard) -> Iterator[Samples]:
    """Yield epoch after epoch. An iterator with a `size` needs full batches, so a batch may span epochs."""
    positions = shard.one_pass()
    if not len(positions):
        raise UserError(
            f"Rank {shard.rank} has no share of the {shard.total} images. Use val_loader instead."
        )
    pieces: list[Samples] = []
    missing = shard.batch_size
    for epoch in count():
        rest = positions
        while len(rest):
            taken, rest = rest[:missing], rest[missing:]
            pieces.append(plan.samples(epoch, taken))
            missing -= len(taken)
            if not missing:
                yield Samples(*map(np.concatenate, zip(*pieces, strict=True)))
                pieces, missing = [], shard.batch_size
