"""The DALI graph that executes planned samples, on a CPU or a GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.plan import Samples
from dali_imagenet.utils.errors import UserError

_FILTERS = {
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
    "nearest": types.INTERP_NN,
}

_MIXED_DECODER = {
    "device": "mixed",
    "hw_decoder_load": 0.65,
    # ImageNet's largest width and height: the hardware decoder never has to reallocate in mid-run.
    "preallocate_width_hint": 5980,
    "preallocate_height_hint": 6430,
    "jpeg_fancy_upsampling": True,  # the same chroma as libjpeg and Pillow
    "affine": False,  # pinned, the threads of several ranks would land on the same cores
}


@dataclass(frozen=True)
class GraphOptions:
    crop: int
    interpolation: str
    mean: Sequence[float]
    std: Sequence[float]
    on_gpu: bool
    decode_on_gpu: bool
    region_decode: bool  # decode the box alone; it must then lie on whole pixels
    half: bool
    channels_last: bool
    labels_on_gpu: bool

    def __post_init__(self) -> None:
        if self.interpolation not in _FILTERS:
            raise UserError(
                f"Unknown interpolation {self.interpolation!r}. Use one of {', '.join(_FILTERS)}."
            )
        if self.crop < 1:
            raise UserError(f"The crop size must be at least 1, not {self.crop}.")


class Feed:
    """The graph's external source: turns each batch of samples into the arrays that its operators take."""

    def __init__(self, index: DatasetIndex, batches: Iterator[Samples]) -> None:
        self.index = index
        self.batches = batches
        self._root = os.fsencode(index.root) + b"/"

    def __call__(self) -> tuple[Any, ...]:
        ids, boxes, flips = next(self.batches)
        paths = [np.frombuffer(self._root + path, np.uint8) for path in self.index.encoded_paths(ids)]
        top_left = boxes[:, [1, 0]]
        return (
            paths,
            np.ascontiguousarray(top_left, np.float32),
            np.ascontiguousarray(top_left + boxes[:, [3, 2]], np.float32),
            flips.astype(np.int32),
            self.index.labels[ids, None].astype(np.int64),
        )


def define_graph(feed: Callable[[], tuple[Any, ...]], options: GraphOptions) -> tuple[Any, Any]:
    paths, start, end, flips, labels = fn.external_source(
        source=feed,
        num_outputs=5,
        dtype=[types.UINT8, types.FLOAT, types.FLOAT, types.INT32, types.INT64],
    )
    # A mapped file that shrinks or goes stale on a network file system kills the process with SIGBUS.
    encoded = fn.io.file.read(paths, dont_use_mmap=True)

    decoder = {"output_type": types.RGB, "adjust_orientation": False}  # Pillow ignores EXIF rotation too
    decoder |= _MIXED_DECODER if options.decode_on_gpu else {"device": "cpu"}
    resize = {"interp_type": _FILTERS[options.interpolation], "antialias": True}
    if options.region_decode:
        first, last = (fn.cast(corner, dtype=types.INT32) for corner in (start, end))
        images = fn.decoders.image_slice(encoded, start=first, end=last, axis_names="HW", **decoder)
    else:
        images = fn.decoders.image(encoded, **decoder)
        resize |= {"roi_start": start, "roi_end": end}

    is_cpu_default = options.channels_last and not (options.on_gpu or options.half)
    finish = _finish_by_rows if is_cpu_default else _finish
    images = finish(images.gpu() if options.on_gpu else images, flips, resize, options)
    return images, labels.gpu() if options.labels_on_gpu else labels


def _finish(images: Any, flips: Any, resize: dict[str, Any], options: GraphOptions) -> Any:
    return fn.crop_mirror_normalize(
        fn.resize(images, size=[options.crop, options.crop], **resize),
        mirror=flips,
        mean=[255 * value for value in options.mean],
        std=[255 * value for value in options.std],
        dtype=types.FLOAT16 if options.half else types.FLOAT,
        output_layout="HWC" if options.channels_last else "CHW",
    )


def _finish_by_rows(images: Any, flips: Any, resize: dict[str, Any], options: GraphOptions) -> Any:
    """The same pixels, faster on a CPU, where crop_mirror_normalize is slow at channels-last output.

    A negative width mirrors at no cost, and statistics as long as a row let `normalize` vectorise.
    """
    width = fn.lookup_table(flips, keys=[0, 1], values=[options.crop, -options.crop], dtype=types.FLOAT)
    images = fn.resize(images, resize_x=width, resize_y=options.crop, **resize)
    mean, std = (
        np.tile(np.float32(255) * row, (1, options.crop, 1))
        for row in np.array([options.mean, options.std], np.float32)
    )
    return fn.normalize(images, mean=mean, stddev=std, axes=[0])
