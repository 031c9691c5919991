"""Crop, resize, flip and normalize images of any sizes in two kernel launches, with Pillow's filters.

The arithmetic matches `resample`, the CPU path: rows are blended first, in float32, and then columns.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.kernels.common import IS_INTERPRETED, clipped, rounded
from dali_imagenet.pipelines.sampler import Samples
from dali_imagenet.utils.device import upload
from dali_imagenet.utils.preprocessing import FILTER_RADII

_SCRATCH_STEP = 2**22  # scratch memory comes in few sizes, so that torch's allocator can reuse it

# The offsets of the fields in an image's table row. The table is float64, which holds addresses exactly.
# _DOWN and _ACROSS each start the six values that `_axis` returns.
_ADDRESS, _STRIDES, _SCRATCH, _FLIP, _ROW_FLIP, _TRANSPOSE = map(tl.constexpr, (0, 1, 4, 5, 6, 7))
_DOWN, _ACROSS, _ROW = map(tl.constexpr, (8, 14, 20))
_START, _SCALE, _REACH, _LOW, _HIGH, _TAPS = map(tl.constexpr, range(6))


def resize_batch(
    images: Sequence[Tensor],
    samples: Samples,
    output: OutputSpec,
    confined: bool,
    row_flips: NDArray[np.bool_] | bool = False,
    transposes: NDArray[np.bool_] | bool = False,
) -> Tensor:
    """Resize uint8 RGB x H x W images. If `confined`, the filter reads nothing outside a sample's box.

    A result is transposed after its columns and rows have been flipped.
    """
    crop, device = output.crop, images[0].device
    addresses = np.array(list(map(Tensor.data_ptr, images)), np.float64)
    strides, shapes = np.array(list(map(Tensor.stride, images))), np.array([image.shape for image in images])
    layouts = np.column_stack([addresses, strides, shapes[:, 1:]])
    left, top, width, height = samples.boxes.T
    down = _axis(top, height, layouts[:, 4], output, confined)
    across = _axis(left, width, layouts[:, 5], output, confined)
    sizes = 3 * crop * (across[:, _HIGH.value] - across[:, _LOW.value])
    turns = np.broadcast_arrays(samples.flips, row_flips, transposes)
    rows = [layouts[:, :4], np.cumsum(sizes) - sizes, *turns, down, across]
    table = upload(np.column_stack(rows), device)

    scratch = torch.empty(triton.cdiv(int(sizes.sum()), _SCRATCH_STEP) * _SCRATCH_STEP, device=device)
    batch = torch.empty((len(images), crop, crop, 3), dtype=output.dtype, device=device)
    block_y, row_block, column_block = 8, 64, 64
    if IS_INTERPRETED:
        widest = int(sizes.max()) // (3 * crop)
        block_y, row_block, column_block = (
            min(triton.next_power_of_2(n), 1024) for n in (crop, widest, crop)
        )
    grid, shared = (len(images), triton.cdiv(crop, block_y)), (crop, output.interpolation, block_y)
    gain, bias = (values.tolist() for values in output.gain_and_bias())
    _blend_rows[grid](table, scratch, *shared, row_block)
    _blend_columns[grid](table, scratch, batch, *gain, *bias, *shared, column_block)
    return batch.permute(0, 3, 1, 2)


def _axis(start: NDArray, length: NDArray, extent: NDArray, output: OutputSpec, confined: bool) -> NDArray:
    """N x (start, scale, the filter's reach, the first pixel read, the one past the last, taps)."""
    low, high = (np.floor(start), np.ceil(start + length)) if confined else (0 * start, extent)
    low, high = np.clip(low, 0, extent - 1), np.clip(high, 1, extent)  # whatever the box, reads stay inside
    scale = length / output.crop
    radius = FILTER_RADII.get(output.interpolation)
    reach = radius * np.maximum(scale, 1) if radius else np.full_like(scale, 0.5)
    taps = np.minimum(np.ceil(2 * reach), high - low)
    first, last = (
        np.clip(np.floor(start + place * scale - reach + 0.5), low, high - taps)
        for place in (0.5, output.crop - 0.5)
    )
    return np.column_stack([start, scale, reach, first, last + taps, taps])


@triton.jit
def _window(axis: tl.tensor, coordinates: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each output pixel's first source pixel, its distance, and the distance between two taps."""
    scale = tl.load(axis + _SCALE)
    centres = tl.load(axis + _START) + (coordinates.to(tl.float64) + 0.5) * scale
    firsts = tl.floor(centres - tl.load(axis + _REACH) + 0.5)
    firsts = tl.minimum(
        tl.maximum(firsts, tl.load(axis + _LOW)), tl.load(axis + _HIGH) - tl.load(axis + _TAPS)
    )
    step = 1 / tl.maximum(scale, 1.0)  # this is the antialiasing
    return firsts.to(tl.int64), ((firsts + 0.5 - centres) * step).to(tl.float32), step.to(tl.float32)


@triton.jit
def _weights(distances: tl.tensor, interpolation: tl.constexpr) -> tl.tensor:
    x = tl.abs(distances)
    if interpolation == "bilinear":
        weights = tl.maximum(1 - x, 0.0)
    elif interpolation == "bicubic":
        outer = tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
        weights = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    elif interpolation == "lanczos":
        angle = tl.maximum(x, 1e-3) * 3.141592653589793
        weights = tl.where(x < 3, 3 * tl.sin(angle) * tl.sin(angle / 3) / (angle * angle), 0.0)
    else:
        weights = tl.full(x.shape, 1.0, tl.float32)
    return weights


@triton.jit
def _blend(
    sources: tl.tensor,
    tap_stride: tl.tensor,
    channel_stride: tl.tensor,
    distances: tl.tensor,
    step: tl.tensor,
    taps: tl.tensor,
    mask: tl.tensor,
    interpolation: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`sources` points at the red value of each output pixel's first tap."""
    red = tl.zeros(sources.shape, tl.float32)
    green, blue, total = red, red, tl.zeros(distances.shape, tl.float32)
    tap = taps * 0
    while tap < taps:
        weights = _weights(distances + tap.to(tl.float32) * step, interpolation)
        red += weights * tl.load(sources, mask, 0).to(tl.float32)
        green += weights * tl.load(sources + channel_stride, mask, 0).to(tl.float32)
        blue += weights * tl.load(sources + 2 * channel_stride, mask, 0).to(tl.float32)
        total += weights
        sources += tap_stride
        tap += 1
    scale = 1 / tl.where(total == 0, 1.0, total)  # zero only outside the mask
    return red * scale, green * scale, blue * scale


@triton.jit
def _integer(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int64)


@triton.jit(do_not_specialize=["crop"])
def _blend_rows(
    table: tl.tensor,
    scratch: tl.tensor,
    crop: tl.tensor,
    interpolation: tl.constexpr,
    block_y: tl.constexpr,
    block_x: tl.constexpr,
) -> None:
    """Resize vertically, into three planes for each image: `crop` high, and as wide as needed."""
    row = table + tl.program_id(0) * _ROW
    image = _integer(row + _ADDRESS).to(tl.pointer_type(tl.uint8))
    planes, lines, pixels = (
        _integer(row + _STRIDES),
        _integer(row + _STRIDES + 1),
        _integer(row + _STRIDES + 2),
    )
    left = _integer(row + _ACROSS + _LOW)
    width, taps = _integer(row + _ACROSS + _HIGH) - left, tl.load(row + _DOWN + _TAPS).to(tl.int32)
    y = tl.program_id(1) * block_y + tl.arange(0, block_y)[:, None]
    firsts, distances, step = _window(row + _DOWN, tl.where(tl.load(row + _ROW_FLIP) > 0, crop - 1 - y, y))
    start = width * 0
    while start < width:
        x = start + tl.arange(0, block_x)[None, :]
        mask = (y < crop) & (x < width)
        sources = image + firsts * lines + (left + x) * pixels
        red, green, blue = _blend(sources, lines, planes, distances, step, taps, mask, interpolation)
        targets = scratch + _integer(row + _SCRATCH) + y * width + x
        tl.store(targets, red, mask)
        tl.store(targets + crop * width, green, mask)
        tl.store(targets + 2 * crop * width, blue, mask)
        start += block_x


@triton.jit(do_not_specialize=["crop"])
def _blend_columns(
    table: tl.tensor,
    scratch: tl.tensor,
    batch: tl.tensor,
    red_gain: tl.tensor,
    green_gain: tl.tensor,
    blue_gain: tl.tensor,
    red_bias: tl.tensor,
    green_bias: tl.tensor,
    blue_bias: tl.tensor,
    crop: tl.tensor,
    interpolation: tl.constexpr,
    block_y: tl.constexpr,
    block_x: tl.constexpr,
) -> None:
    """Resize horizontally, flip, transpose and normalize."""
    number = tl.program_id(0).to(tl.int64)
    row = table + number * _ROW
    left = _integer(row + _ACROSS + _LOW)
    width, taps = _integer(row + _ACROSS + _HIGH) - left, tl.load(row + _ACROSS + _TAPS).to(tl.int32)
    y = tl.program_id(1) * block_y + tl.arange(0, block_y)[:, None]
    start = crop * 0
    while start < crop:
        x = start + tl.arange(0, block_x)[None, :]
        mask = (y < crop) & (x < crop)
        firsts, distances, step = _window(row + _ACROSS, tl.where(tl.load(row + _FLIP) > 0, crop - 1 - x, x))
        sources = scratch + _integer(row + _SCRATCH) + y * width + (firsts - left)
        red, green, blue = _blend(sources, 1, crop * width, distances, step, taps, mask, interpolation)
        places = tl.where(tl.load(row + _TRANSPOSE) > 0, x * crop + y, y * crop + x)
        targets = batch + 3 * (number * crop * crop + places)
        tl.store(targets, clipped(rounded(red)) * red_gain + red_bias, mask)
        tl.store(targets + 1, clipped(rounded(green)) * green_gain + green_bias, mask)
        tl.store(targets + 2, clipped(rounded(blue)) * blue_gain + blue_bias, mask)
        start += block_x
