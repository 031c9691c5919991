"""FFCV, which reads only its own packs. It is given the pixels that ours hold."""

import io
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
from ffcv import transforms
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter
from torch import Tensor

from dali_imagenet.bench.baselines.loaders import Load
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.packs.conversion import DEFAULT_QUALITY
from dali_imagenet.utils.preprocessing import IMAGENET_MEAN, IMAGENET_STD


def ffcv_batches(raw_pack: DatasetIndex, load: Load, file: Path, as_jpeg: bool) -> Iterator[Tensor]:
    reader = ImageReader(raw_pack)
    rows = [(reader.pixels(image_id), int(label)) for image_id, label in enumerate(raw_pack.labels)]
    image = RGBImageField(write_mode="jpg" if as_jpeg else "raw", jpeg_quality=DEFAULT_QUALITY)
    with redirect_stderr(io.StringIO()):  # its progress bar
        DatasetWriter(str(file), {"image": image, "label": IntField()}, num_workers=1).from_indexed_dataset(
            rows
        )
    steps = [
        RandomResizedCropRGBImageDecoder((load.crop, load.crop)),
        transforms.RandomHorizontalFlip(),
        transforms.NormalizeImage(255 * np.array(IMAGENET_MEAN), 255 * np.array(IMAGENET_STD), np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    loader = Loader(
        str(file), load.batch_size, load.threads, order=OrderOption.RANDOM, pipelines={"image": steps}
    )
    while True:
        for images, _ in loader:
            yield images
