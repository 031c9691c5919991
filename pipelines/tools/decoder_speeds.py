"""How fast DALI loads on a GPU, for each share of the images that its JPEG engines may be given."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from dali_imagenet.pipelines.bad_files import BadSampleTracker
from dali_imagenet.pipelines.dali_backend.executor import DaliExecutor
from dali_imagenet.pipelines.dali_backend.pipes import PlannedPipe, graph_options
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import TrainPlan, TrainShard
from dali_imagenet.pipelines.tools.pixel_distances import draw_photographs, nvjpeg_decodes
from dali_imagenet.utils.device import open_device

SHARES = (0.0, 0.5, 0.65, 0.8, 0.9, 0.99)
_BATCH, _BATCHES, _CROP, _PASSES = 256, 12, 224, 2
_SAMPLINGS = (0, 0, 0, 2)  # as in ImageNet, three of four files have all their chroma


def speeds_by_hardware_share(threads: int, device: str) -> list[tuple[float, float]]:
    """(Share, images per second) on drawn photographs. It is empty if the GPU has no JPEG engine."""
    if not nvjpeg_decodes(device, only_hardware=True):
        return []
    with tempfile.TemporaryDirectory() as temp_dir:
        index = draw_photographs(Path(temp_dir), samplings=_SAMPLINGS).spread_sample(_BATCHES * _BATCH)
        return [(share, _speed(index, share, threads, open_device(device))) for share in SHARES]


def _speed(index: DatasetIndex, share: float, threads: int, device: torch.device) -> float:
    options = graph_options(device.index, _CROP, False, False, dtype=torch.float16, channels_last=True)
    plan, shard = TrainPlan(index), TrainShard(len(index), _BATCH)
    pipe = partial(PlannedPipe, threads, device.index, plan, shard, replace(options, hardware_share=share))
    executor, times = DaliExecutor(pipe, BadSampleTracker(plan, 0), torch.float16), []
    for epoch in range(1 + _PASSES):  # the first pass builds the pipeline, and allocates
        started = perf_counter()
        for _ in executor.run(epoch, shard.batches()):
            pass
        times.append(perf_counter() - started)
    return len(index) / min(times[1:])
