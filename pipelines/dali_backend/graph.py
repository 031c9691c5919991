"""The DALI graph that executes planned samples, on a CPU or a GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, types

from dali_imagenet.pipelines.checks import DEFAULT_HARDWARE_SHARE
from dali_imagenet.pipelines.dali_backend.feed import Feed
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex

_FILTERS = {
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
    "nearest": types.INTERP_NN,
}

_MIXED_DECODER = {
    "device": "mixed",
    "jpeg_fancy_upsampling": True,  # the same chroma as libjpeg and Pillow
    "affine": False,  # with CPU affinity, the threads of several ranks would share the same cores
}
# ImageNet's largest width and height. The hint holds for a whole batch, so one giant image must not set it.
_MAX_PREALLOCATED_SIZE = (5980, 6430)
# DALI has no bfloat16, so the loader converts from float32.
_TYPES = {torch.float16: types.FLOAT16, torch.uint8: types.UINT8}


@dataclass(frozen=True, kw_only=True)
class GraphOptions(OutputSpec):
    on_gpu: bool
    decode_on_gpu: bool
    region_decode: bool  # decode only the crop box, whose edges must then be whole pixels
    channels_last: bool
    labels_on_gpu: bool
    hardware_share: float = DEFAULT_HARDWARE_SHARE  # of a batch, for the GPU's JPEG engines


def uses_windows(index: DatasetIndex, options: GraphOptions) -> bool:
    """Whether the CPU resizes from a window: each box, with the margin that the filter reads.

    DALI's resize rounds by a box's position. In its window that is the same for a cut and a whole image.
    """
    return not (options.region_decode or options.decode_on_gpu or index.is_raw)


def define_graph(feed: Feed, options: GraphOptions, training: bool) -> tuple[Any, Any]:
    sources, start, end, flips, labels, *window = feed.define_nodes()
    resize = {"interp_type": _FILTERS[options.interpolation], "antialias": True}
    if options.region_decode:
        window = [fn.cast(corner, dtype=types.INT32) for corner in (start, end)]
    else:
        resize |= {"roi_start": start, "roi_end": end}
    # Training decodes whole images if the user has turned region decoding off.
    images = _decoded(sources, window, feed, options, whole=training and not options.region_decode)

    images = images.gpu() if options.on_gpu else images
    if options.channels_last and not (options.on_gpu or options.half):
        images = _normalized_by_rows(_resized_and_turned(images, flips, feed, resize, options), options)
    elif feed.turns:
        images = _normalized(_resized_and_turned(images, flips, feed, resize, options), 0, options)
    else:
        images = _normalized(fn.resize(images, size=[options.crop, options.crop], **resize), flips, options)
    return images, labels.gpu() if options.labels_on_gpu else labels


def _decoded(sources: Any, window: list[Any], feed: Feed, options: GraphOptions, whole: bool) -> Any:
    """The pixels between the window's two corners, or all of them if there is no window."""
    box = {"start": window[0], "end": window[1], "axis_names": "HW"} if window else {}
    if not feed.index.is_raw:
        if box and not whole:
            return fn.decoders.image_slice(sources, **box, **_decoder_options(feed, options))
        sources = fn.decoders.image(sources, **_decoder_options(feed, options))
    return fn.slice(sources, **box) if box else sources


def _decoder_options(feed: Feed, options: GraphOptions) -> dict[str, Any]:
    decoder = {"output_type": types.RGB, "adjust_orientation": False}  # only the crop is turned
    if not options.decode_on_gpu:
        return decoder | {"device": "cpu"}
    # Given the largest sizes, the hardware decoder never has to reallocate.
    width, height = np.minimum(feed.index.sizes.max(axis=0), _MAX_PREALLOCATED_SIZE).tolist()
    decoder |= _MIXED_DECODER | {"preallocate_width_hint": width, "preallocate_height_hint": height}
    return decoder | {"hw_decoder_load": options.hardware_share}


def _resized_and_turned(
    images: Any, flips: Any, feed: Feed, resize: dict[str, Any], options: GraphOptions
) -> Any:
    """A negative length mirrors at no cost."""
    crop = options.crop
    lengths = fn.lookup_table(flips, keys=[0, 1], values=[crop, -crop], dtype=types.FLOAT)
    if not feed.turns:
        return fn.resize(images, resize_x=lengths, resize_y=crop, **resize)
    images = fn.resize(images, resize_x=lengths[0], resize_y=lengths[1], **resize)
    if not feed.transposes:
        return images
    # An operator transposes every image or none. One that must stay as it is passes as a single column.
    width = 1 + (crop - 1) * flips[2:]
    images = fn.reshape(
        images, shape=fn.cat(crop * crop // width, width, np.array([3], np.int32)), layout="HWC"
    )
    if options.on_gpu:
        images = fn.transpose(images, perm=[1, 0, 2])
    else:  # on a CPU this is three times as fast
        images = fn.crop_mirror_normalize(images, output_layout="WHC", dtype=types.UINT8)
    return fn.reshape(images, shape=[crop, crop, 3], layout="HWC")


def _normalized(images: Any, flips: Any, options: GraphOptions) -> Any:
    return fn.crop_mirror_normalize(
        images,
        mirror=flips,
        mean=[255 * value for value in options.mean],
        std=[255 * value for value in options.std],
        dtype=_TYPES.get(options.dtype, types.FLOAT),
        output_layout="HWC" if options.channels_last else "CHW",
    )


def _normalized_by_rows(images: Any, options: GraphOptions) -> Any:
    """Gives the same pixels faster on a CPU, where crop_mirror_normalize is slow at channels-last output.

    Statistics as long as a row let `normalize` vectorize.
    """
    if options.dtype == torch.uint8:
        return images
    mean, std = (
        np.tile(np.float32(255) * row, (1, options.crop, 1))
        for row in np.array([options.mean, options.std], np.float32)
    )
    return fn.normalize(images, mean=mean, stddev=std, axes=[0])
