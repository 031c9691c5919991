"""The torch backend's CPU path: a thread pool decodes and resizes the planned samples."""

import math

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.decode.batches import BatchReader
from dali_imagenet.pipelines.decode.buffers import BufferPool
from dali_imagenet.pipelines.decode.formats import Pixels, decode_jpeg, decode_top
from dali_imagenet.pipelines.decode.orientation import stored_crops
from dali_imagenet.pipelines.decode.regions import CHROMA_MARGIN, needed_regions
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import Samples
from dali_imagenet.pipelines.torch_backend.resample import resample
from dali_imagenet.utils.preprocessing import INTERPOLATIONS

_MIN_SHRUNK_CROP = 64  # below this, a JPEG's 8 px blocks would show at the crop's edges
# Their bytes should still be in the CPU's cache when they are used.
_IMAGES_READ_TOGETHER, _RAW_IMAGES_READ_TOGETHER = 16, 4


class HostImages:
    """Makes batches on the CPU.

    With `region_decode`, pixels outside a crop box are ignored, and large crops are decoded at a
    reduced scale.
    """

    def __init__(self, index: DatasetIndex, output: OutputSpec, region_decode: bool, threads: int) -> None:
        self._index, self._reader = index, BatchReader(index.for_decoding(), threads, for_libjpeg=True)
        self._output, self._region_decode = output, region_decode
        self._threads = threads
        self._buffers = BufferPool()

    def normalized(self, samples: Samples) -> NDArray[np.float32]:
        """The normalized batch, N x H x W x RGB."""
        shape = (len(samples.ids), self._output.crop, self._output.crop, 3)
        images = self._buffers.take(4 * math.prod(shape)).view(np.float32).reshape(shape)
        self._fill(images, samples, *self._output.gain_and_bias())
        return images

    def fill_uint8(self, images: NDArray[np.uint8], samples: Samples) -> None:
        self._fill(images, samples, np.ones(3, np.float32), np.zeros(3, np.float32))

    def _fill(self, images: NDArray, samples: Samples, gain: NDArray, bias: NDArray) -> None:
        crop, interpolation = self._output.crop, INTERPOLATIONS.index(self._output.interpolation)
        crops = stored_crops(self._index, *samples)
        shrinks = self._shrinks(crops.boxes[:, 2:].min(axis=1))
        regions = needed_regions(crops.boxes, crop, self._output.interpolation, self._region_decode)
        margins = CHROMA_MARGIN * shrinks
        ids, boxes, flips, row_flips, transposes = (column.tolist() for column in crops)
        turns = list(zip(row_flips, transposes, strict=True))
        plans = list(zip(ids, boxes, (regions[:, 3] + margins).tolist(), shrinks.tolist(), strict=True))
        length = _RAW_IMAGES_READ_TOGETHER if self._index.is_raw else _IMAGES_READ_TOGETHER
        length = min(length, -(-len(ids) // self._threads))
        firsts, rows_of_images = iter(range(0, len(ids), length)), images.reshape(len(ids), crop, -1)

        def fill_groups(_: int) -> None:
            for first in firsts:  # the threads share this iterator
                group = slice(first, first + length)
                parts = self._reader.read_here(crops.ids[group], regions[group], margins[group])
                columns = (parts.is_cut.tolist(), parts.corners.tolist(), parts.sizes.tolist())
                for number, part in enumerate(zip(parts.contents, *columns, strict=True), first):
                    pixels, box = self._decode(*plans[number], *part)
                    rows = pixels.reshape(len(pixels), -1)
                    rows.setflags(write=False)  # like Pillow's, so that Numba compiles only one version
                    filtering = (self._region_decode, flips[number], interpolation, gain, bias)
                    resample(rows, box, *filtering, rows_of_images[number], *turns[number])

        self._reader.prefetch(crops.ids)
        list(self._reader.pool.map(fill_groups, range(min(self._threads, len(ids)))))

    def _decode(
        self,
        image_id: int,
        box: list[float],
        rows: int,
        shrink: int,
        content: NDArray[np.uint8],
        is_cut: bool,
        corner: list[int],
        size: list[int],
    ) -> tuple[Pixels, tuple[float, ...]]:
        """Return pixels that contain the box, which ends within `rows`, and the box's position in them."""
        single, (width, height), pixels = self._reader.single, size, None
        if is_cut:
            pixels = decode_jpeg(content.data, size, shrink)
        elif not single.index.is_turned(image_id):
            if single.index.is_raw:
                return content.reshape(height, width, 3), tuple(box)
            pixels = decode_top(content.data, (width, height), rows, shrink)
        if pixels is None:
            return single.pixels(image_id, None if is_cut else content.data), tuple(box)
        left, top = box[0] - corner[0], box[1] - corner[1]
        return pixels, (left / shrink, top / shrink, box[2] / shrink, box[3] / shrink)

    def _shrinks(self, shorter_sides: NDArray) -> NDArray[np.int64]:
        """The largest of libjpeg's fast reductions that leaves each crop no smaller than the output."""
        if not self._region_decode or self._output.interpolation == "nearest":
            return np.ones(len(shorter_sides), np.int64)
        excess = shorter_sides / max(self._output.crop, _MIN_SHRUNK_CROP)
        return 1 << np.digitize(excess, (2, 4, 8))
