"""Our training loader beside NVIDIA's stock CPU pipeline, with the same files and augmentation."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import nvidia.dali
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import DALIClassificationIterator
from torch import Tensor

from dali_imagenet.bench.timing import Contender, spread, take_turns
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import train_loader
from dali_imagenet.utils.preprocessing import CROP_AREA, CROP_ASPECT, IMAGENET_MEAN, IMAGENET_STD

PEER = "stock DALI"


def compare_loaders(
    index: DatasetIndex, batch_size: int, crop: int, threads: int, images: int, rounds: int
) -> dict[str, Any]:
    batch_size = min(batch_size, len(index))
    # A round is whole epochs over the same files. Cut elsewhere, it would gain or lose prefetched batches.
    files = max(1, min(images, len(index)) // batch_size) * batch_size
    index = index.subset(np.arange(files) * len(index) // files)
    batches = max(1, round(images / files)) * files // batch_size
    streams = {
        PEER: stock_batches(index, batch_size, crop, threads),
        "dali": _ours(index, batch_size, crop, threads),
    }
    rates = take_turns({name: _taking(batches, stream) for name, stream in streams.items()}, rounds)
    return {
        "data": str(index.root),
        "dali_version": nvidia.dali.__version__,
        "batch_size": batch_size,
        "crop_size": crop,
        "threads": threads,
        "files": files,
        "rounds": rounds,
        "images_per_round": batches * batch_size,
        "loaders": {
            name: {
                "images_per_cpu_s": spread([rate.per_cpu_second for rate in measured]),
                "images_per_s": spread([rate.per_second for rate in measured]),
                "ratio": spread(
                    [
                        own.per_cpu_second / peer.per_cpu_second
                        for own, peer in zip(measured, rates[PEER], strict=True)
                    ]
                ),
            }
            for name, measured in rates.items()
        },
    }


def _taking(batches: int, stream: Iterator[Tensor]) -> Contender:
    return lambda: sum(len(images) for images in islice(stream, batches))


def _ours(index: DatasetIndex, batch_size: int, crop: int, threads: int) -> Iterator[Tensor]:
    loader = train_loader(index, batch_size, crop, threads=threads, backend="dali")
    for epoch in count():
        for images, _, _ in loader.epoch(epoch):
            yield images


def stock_batches(index: DatasetIndex, batch_size: int, crop: int, threads: int) -> Iterator[Tensor]:
    """The operators of NVIDIA's ResNet-50 example, on the CPU."""
    with Pipeline(batch_size, threads, device_id=None, seed=0) as pipe:
        files = [index.path(image_id) for image_id in range(len(index))]
        encoded, labels = fn.readers.file(
            file_root=str(index.root), files=files, labels=index.labels.tolist(), random_shuffle=True
        )
        images = fn.decoders.image_random_crop(
            encoded, output_type=types.RGB, random_area=list(CROP_AREA), random_aspect_ratio=list(CROP_ASPECT)
        )
        images = fn.crop_mirror_normalize(
            fn.resize(images, size=[crop, crop]),
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in IMAGENET_MEAN],
            std=[255 * value for value in IMAGENET_STD],
        )
        pipe.set_outputs(images, labels)
    for (batch,) in DALIClassificationIterator(pipe):
        yield batch["data"]
