"""What a DALI graph is fed for each batch: where the images are, and what to do with them."""

import io
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import fn, types
from PIL import Image

from dali_imagenet.pipelines.image_formats import Content, needs_pillow
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.plan import Samples
from dali_imagenet.pipelines.reader import ImageReader
from dali_imagenet.utils.files import explaining_os_errors

_MOST_BATCHES_IN_FLIGHT = 6


class Inputs(NamedTuple):
    ids: NDArray[np.int64]
    arrays: tuple[Any, ...]


class Feed:
    """The graph's external source. It hands over `inputs`, which `prepare` makes in any thread.

    An image that needs Pillow is decoded here, and DALI gets its pixels as a BMP file.
    """

    def __init__(self, index: DatasetIndex, batches: Iterator[Samples], threads: int) -> None:
        self.index, self._reader = index, ImageReader(index)
        self.inputs: Iterator[Inputs] = map(self.prepare, batches)
        self._root = os.fsencode(index.root) + b"/"
        self._pool = ThreadPoolExecutor(threads, "feed")
        self._lent: deque[Inputs] = deque(maxlen=_MOST_BATCHES_IN_FLIGHT)  # DALI reads them in place

    def __call__(self) -> tuple[Any, ...]:
        self._lent.append(next(self.inputs))
        return self._lent[-1].arrays

    def prepare(self, samples: Samples, all_through_pillow: bool = False) -> Inputs:
        ids, boxes, flips = samples
        sources = self._paths if self.index.extents is None else self._contents
        top_left = boxes[:, [1, 0]]
        arrays = (
            sources(ids, all_through_pillow),
            np.ascontiguousarray(top_left, np.float32),
            np.ascontiguousarray(top_left + boxes[:, [3, 2]], np.float32),
            flips.astype(np.int32),
            self.index.labels[ids, None].astype(np.int64),
        )
        return Inputs(ids, arrays)

    def define_nodes(self) -> tuple[Any, ...]:
        """Each image's bytes (or pixels, from a raw pack), its box's two corners, its flip and its label."""
        sources, *rest = fn.external_source(
            source=self,
            num_outputs=5,
            dtype=[types.UINT8, types.FLOAT, types.FLOAT, types.INT32, types.INT64],
            layout=["HWC" if self.index.is_raw else "", "", "", "", ""],
            no_copy=True,
        )
        if self.index.extents is None:
            # A mapped file that shrinks or goes stale on a network file system kills the process with SIGBUS.
            sources = fn.io.file.read(sources, dont_use_mmap=True)
        return sources, *rest

    def _paths(self, ids: NDArray[np.int64], all_through_pillow: bool) -> list[Any]:
        paths = [np.frombuffer(self._root + path, np.uint8) for path in self.index.encoded_paths(ids)]
        places = np.flatnonzero(self.index.needs_pillow[ids] | all_through_pillow)
        for place, path in zip(places, self._pool.map(self._as_temporary_file, ids[places]), strict=True):
            paths[place] = path
        return paths

    def _contents(self, ids: NDArray[np.int64], all_through_pillow: bool) -> list[Any]:
        numbers = ids.tolist()
        self._reader.announce(numbers)
        if self.index.is_raw:
            return list(map(self._reader.pixels, numbers))
        contents = list(
            map(self._reader.read, numbers)
            if self.index.is_pack
            else self._pool.map(self._reader.read, numbers)
        )
        suspects = np.flatnonzero(self.index.needs_pillow[ids] | all_through_pillow)
        places = [place for place in suspects if all_through_pillow or needs_pillow(contents[place])]
        bitmaps = self._pool.map(lambda place: self._as_bitmap(numbers[place], contents[place]), places)
        for place, bitmap in zip(places, bitmaps, strict=True):
            contents[place] = bitmap
        return [np.frombuffer(content, np.uint8) for content in contents]

    def _as_bitmap(self, image_id: int, content: Content | None = None) -> Content:
        file = io.BytesIO()
        Image.fromarray(self._reader.pixels(image_id, content)).save(file, "BMP")
        return file.getbuffer()

    def _as_temporary_file(self, image_id: int) -> NDArray[np.uint8]:
        """Its path. The file lasts as long as that array does."""
        bitmap = self._as_bitmap(image_id)
        with explaining_os_errors(f"write in {tempfile.gettempdir()} (TMPDIR names another place)"):
            descriptor, name = tempfile.mkstemp(".bmp", "dali-imagenet-")
            path = np.frombuffer(os.fsencode(name), np.uint8)
            weakref.finalize(path, Path(name).unlink, missing_ok=True)
            with os.fdopen(descriptor, "wb") as file:
                file.write(bitmap)
        return path
