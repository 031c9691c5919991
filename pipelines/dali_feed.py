"""What a DALI graph is fed for each batch: where the images are, and what to do with them."""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.plan import Samples
from dali_imagenet.pipelines.reader import ImageReader

Inputs = tuple[Any, ...]
_MOST_BATCHES_IN_FLIGHT = 16


class Feed:
    """The graph's external source. It hands over `inputs`, which `prepare` makes in any thread."""

    def __init__(self, index: DatasetIndex, batches: Iterator[Samples]) -> None:
        self.index, self.reader = index, ImageReader(index)
        self.inputs: Iterator[Inputs] = map(self.prepare, batches)
        self._root = os.fsencode(index.root) + b"/"
        self._lent: deque[Inputs] = deque(maxlen=_MOST_BATCHES_IN_FLIGHT)  # DALI reads them in place

    def __call__(self) -> Inputs:
        self._lent.append(next(self.inputs))
        return self._lent[-1]

    def prepare(self, samples: Samples) -> Inputs:
        ids, boxes, flips = samples
        top_left = boxes[:, [1, 0]]
        return (
            self._sources(ids),
            np.ascontiguousarray(top_left, np.float32),
            np.ascontiguousarray(top_left + boxes[:, [3, 2]], np.float32),
            flips.astype(np.int32),
            self.index.labels[ids, None].astype(np.int64),
        )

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

    def _sources(self, ids: Any) -> list[Any]:
        if self.index.extents is None:
            return [np.frombuffer(self._root + path, np.uint8) for path in self.index.encoded_paths(ids)]
        ids = ids.tolist()
        self.reader.announce(ids)
        if self.index.is_raw:
            return [self.reader.pixels(image_id) for image_id in ids]
        return [np.frombuffer(self.reader.read(image_id), np.uint8) for image_id in ids]
