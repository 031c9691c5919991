"""The inputs of the DALI graph for each batch: the images' bytes, crop boxes, flips and labels."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import fn, types
from nvidia.dali.tensors import TensorListCPU
from PIL import Image

from dali_imagenet.pipelines.decode.batches import BATCHES_AT_ONCE, BatchReader, Parts
from dali_imagenet.pipelines.decode.bulk_headers import OTHER, PNG
from dali_imagenet.pipelines.decode.formats import needs_pillow
from dali_imagenet.pipelines.decode.orientation import stored_crops
from dali_imagenet.pipelines.decode.regions import CHROMA_MARGIN
from dali_imagenet.pipelines.index import FIRST_SIDEWAYS, DatasetIndex
from dali_imagenet.pipelines.sampler import Samples
from dali_imagenet.pipelines.threads import map_ahead

_MAX_BATCHES_IN_FLIGHT = 6

DALI_ERRORS = (RuntimeError, ValueError, IndexError)  # what a pipeline raises for a batch that fails


class Care(Enum):
    """How much is done in Python for a batch. A batch that DALI fails goes through these in order."""

    NONE = auto()
    CHECK_PIXELS = auto()
    DECODE = auto()  # for a file that Pillow can decode and DALI cannot


class Inputs(NamedTuple):
    ids: NDArray[np.int64]
    sources: list[NDArray]  # a loader clears it once the batch is decoded, to free its memory
    arrays: tuple[NDArray, ...]


class Feed:
    """The graph's external source. It yields from `inputs`; any thread may `prepare` them.

    An image that needs Pillow is decoded here, and DALI gets its pixels as a BMP file. `regions` says, given
    the boxes, what to cut out of a pack's images. With `in_windows`, the graph gets those regions too.
    """

    def __init__(
        self,
        index: DatasetIndex,
        batches: Iterator[Samples],
        threads: int,
        regions: Callable[..., NDArray],
        in_windows: bool,
    ) -> None:
        self._planned_index, self.index = index, index.for_decoding()
        self._reader = BatchReader(self.index, threads)
        self.turns = index.turns_crops and index.rotated_count > 0
        self.transposes = self.turns and bool((index.orientations >= FIRST_SIDEWAYS).any())
        self._regions, self._in_windows = regions, in_windows
        self.preparers = ThreadPoolExecutor(min(threads, BATCHES_AT_ONCE), "feed")
        self.inputs: Iterator[Inputs] = map_ahead(self.preparers, self.prepare, batches, BATCHES_AT_ONCE)
        self._in_flight: deque[Inputs] = deque(maxlen=_MAX_BATCHES_IN_FLIGHT)  # DALI does not copy them

    def __call__(self) -> tuple[Any, ...]:
        inputs = next(self.inputs)
        self._in_flight.append(inputs)
        # DALI would convert a plain list in Python, image by image.
        layout = "HWC" if self.index.is_raw else ""
        sources = TensorListCPU.from_dlpack_list(inputs.sources, layout)  # type: ignore[attr-defined]
        return sources, *inputs.arrays

    def prepare(self, samples: Samples, care: Care = Care.NONE) -> Inputs:
        ids, boxes, flips, row_flips, transposes = stored_crops(self._planned_index, *samples)
        if care is Care.CHECK_PIXELS:
            self._check_pixels(ids)
        regions = None
        if self._in_windows or self.index.is_cut:
            regions = self._regions(boxes, margin=CHROMA_MARGIN if self._in_windows else 0)
        all_through_pillow = care is Care.DECODE
        parts = self._reader.read(ids, regions if self.index.is_cut and not all_through_pillow else None)
        sources, corners = self._sources(ids, parts, all_through_pillow), parts.corners
        origins, window = corners, []
        if self._in_windows:
            assert regions is not None
            origins, ends = regions[:, :2].clip(0), np.minimum(regions[:, 2:], self.index.sizes[ids])
            window = [_row_first(edge - corners, np.int32) for edge in (origins, ends)]
        arrays = [
            _row_first(boxes[:, :2] - origins, np.float32),
            _row_first(boxes[:, :2] + boxes[:, 2:] - origins, np.float32),
            (np.column_stack([flips, row_flips, transposes]) if self.turns else flips).astype(np.int32),
            self.index.labels[ids, None].astype(np.int64),
            *window,
        ]
        return Inputs(ids, sources, tuple(arrays))

    def define_nodes(self) -> tuple[Any, ...]:
        """Each image's bytes (or pixels, from a raw pack), its box's two corners, its flip and its label.

        With `turns`, the flip is three numbers: whether to mirror the columns and the rows, and to transpose.
        With `in_windows`, the two corners of the window follow, and the box's are relative to it.
        """
        dtypes = [types.UINT8, types.FLOAT, types.FLOAT, types.INT32, types.INT64]
        dtypes += [types.INT32, types.INT32] if self._in_windows else []
        return tuple(fn.external_source(source=self, num_outputs=len(dtypes), dtype=dtypes, no_copy=True))

    @contextmanager
    def name_bad_images(self) -> Iterator[None]:
        """DALI fails a whole batch without naming the image, so find it with Pillow and raise its error."""
        try:
            yield
        except DALI_ERRORS:
            for inputs in list(self._in_flight):
                self._check_pixels(inputs.ids)
            raise

    def _check_pixels(self, ids: NDArray[np.int64]) -> None:
        for _ in self._reader.pool.map(self._reader.single.pixels, ids.tolist()):
            pass

    def _sources(self, ids: NDArray[np.int64], parts: Parts, all_through_pillow: bool) -> list[NDArray]:
        """What DALI is to decode, or from a raw pack the pixels."""
        contents, is_turned = parts.contents, self.index.is_turned(ids)
        if self.index.is_raw:
            shapes = parts.sizes[:, ::-1].tolist()
            pixels = [content.reshape(*shape, 3) for content, shape in zip(contents, shapes, strict=True)]
            for slot in np.flatnonzero(is_turned).tolist():
                pixels[slot] = self._reader.single.pixels(ids.item(slot), contents[slot].data)
            return pixels
        is_certain = (parts.kinds == OTHER) | (is_turned | all_through_pillow)
        is_doubtful = (parts.kinds == PNG) & self.index.needs_pillow[ids]
        candidates = (is_certain | is_doubtful).nonzero()[0].tolist()
        slots = [slot for slot in candidates if is_certain[slot] or needs_pillow(contents[slot].data)]
        bitmaps = self._reader.pool.map(lambda slot: self._as_bitmap(ids.item(slot), contents[slot]), slots)
        for slot, bitmap in zip(slots, bitmaps, strict=True):
            contents[slot] = bitmap
        return contents

    def _as_bitmap(self, image_id: int, content: NDArray[np.uint8]) -> NDArray[np.uint8]:
        file = io.BytesIO()
        Image.fromarray(self._reader.single.pixels(image_id, content.data)).save(file, "BMP")
        return np.frombuffer(file.getbuffer(), np.uint8)


def _row_first(points: NDArray, dtype: type) -> NDArray:
    return np.ascontiguousarray(points[:, ::-1], dtype)
