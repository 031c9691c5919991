"""The DALI graph that executes planned samples, on a CPU or a GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, types

from dali_imagenet.pipelines.dali_feed import Feed
from dali_imagenet.pipelines.output import Output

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


@dataclass(frozen=True, kw_only=True)
class GraphOptions(Output):
    on_gpu: bool
    decode_on_gpu: bool
    region_decode: bool  # decode the box alone; it must then lie on whole pixels
    channels_last: bool
    labels_on_gpu: bool


def define_graph(feed: Feed, options: GraphOptions) -> tuple[Any, Any]:
    sources, start, end, flips, labels = feed.define_nodes()
    resize = {"interp_type": _FILTERS[options.interpolation], "antialias": True}
    if options.region_decode:
        first, last = (fn.cast(corner, dtype=types.INT32) for corner in (start, end))
        box = {"start": first, "end": last, "axis_names": "HW"}
        is_raw = feed.index.is_raw
        images = (
            fn.slice(sources, **box)
            if is_raw
            else fn.decoders.image_slice(sources, **box, **_decoder(options))
        )
    else:
        images = sources if feed.index.is_raw else fn.decoders.image(sources, **_decoder(options))
        resize |= {"roi_start": start, "roi_end": end}

    is_cpu_default = options.channels_last and not (options.on_gpu or options.half)
    finish = _finish_by_rows if is_cpu_default else _finish
    images = finish(images.gpu() if options.on_gpu else images, flips, resize, options)
    return images, labels.gpu() if options.labels_on_gpu else labels


def _decoder(options: GraphOptions) -> dict[str, Any]:
    decoder = {"output_type": types.RGB, "adjust_orientation": False}  # Pillow ignores EXIF rotation too
    if not options.decode_on_gpu:
        return decoder | {"device": "cpu"}
    if (
        torch.are_deterministic_algorithms_enabled()
    ):  # with one decoder, it cannot matter which takes an image
        return decoder | _MIXED_DECODER | {"hw_decoder_load": 0.0}
    return decoder | _MIXED_DECODER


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
