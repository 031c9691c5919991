"""The feed of every loader: a batch's images are read, checked and cut to their crops, on arrays.

Python runs a few times for each batch, and compiled loops that release the GIL do the rest. Only an image
that those loops pass over goes through `ImageReader`, which retries it or names its fault. Either way, the
same bytes come out.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.decode import bulk_read
from dali_imagenet.pipelines.decode.buffers import BufferPool
from dali_imagenet.pipelines.decode.bulk_headers import JPEG, identify_each
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.decode.regions import CHROMA_MARGIN
from dali_imagenet.pipelines.index import DatasetIndex, Extents
from dali_imagenet.utils.limits import MIB

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

SPARE_BYTES = 4096  # libjpeg leaves its fast path when it is this close to the end of its input
BATCHES_AT_ONCE = 2  # one thread's Python then runs while another is in compiled code
_MIN_IMAGES_PER_SHARE = 16  # fewer take less time than waking a thread does
_MAX_SHARES = 8  # of a batch; each costs some Python
_SPARE_BATCHES = 6  # whose memory is kept for reuse; as many as a loader has under way
_MAX_REUSED_BYTES = 64 * MIB  # larger shares are of photographs whose decoding dwarfs their page faults


class Parts(NamedTuple):
    """A batch of encoded images, some or all of which have been cut."""

    contents: list[Bytes]
    kinds: Bytes  # JPEG or PNG if that is the format, and the header has the indexed size; else OTHER
    is_cut: NDArray[np.bool_]
    corners: Ints  # N x (left, top) of each part in its image
    sizes: NDArray[np.int32]  # N x (width, height) of each part


class BatchReader:
    """Reads the images of an index by the batch. It is thread-safe.

    With `for_libjpeg`, it also cuts JPEGs that have no seek table, where finding the crop takes less time
    than decoding the rest would. SPARE_BYTES then follow each cut.
    """

    def __init__(self, index: DatasetIndex, threads: int, for_libjpeg: bool = False) -> None:
        self.index, self.single = index, ImageReader(index)
        self.pool = ThreadPoolExecutor(threads, "loader")
        self._shares, self._for_libjpeg = min(-(-threads // BATCHES_AT_ONCE), _MAX_SHARES), for_libjpeg
        self._buffers = BufferPool(max(_SPARE_BATCHES * self._shares, threads))
        self._read_in_bulk = _bulk_reader(self.single)
        self._mean_bytes = 2**17  # of the images that were read last

    def read(self, ids: Ints, regions: Ints | None = None) -> Parts:
        """Read a batch with this thread and the pool's. Cut each image to its region, if those are given."""
        count = max(1, min(self._shares, len(ids) // _MIN_IMAGES_PER_SHARE))
        edges = [len(ids) * number // count for number in range(count + 1)]
        first, *others = map(slice, edges, edges[1:])
        results = _Results(self.index, ids, regions, np.full(len(ids), CHROMA_MARGIN))
        self.prefetch(ids)
        pending = [self.pool.submit(self._read_share, results, share) for share in others]
        contents = self._read_share(results, first)
        for future in pending:
            contents += future.result()
        return results.parts(contents)

    def read_here(self, ids: Ints, regions: Ints, chroma_margins: Ints) -> Parts:
        """Like `read`, in the calling thread, and without `prefetch`."""
        results = _Results(self.index, ids, regions, chroma_margins)
        return results.parts(self._read_share(results, slice(None)))

    def prefetch(self, ids: Ints) -> None:
        if self.index.extents and self.index.is_pack and hasattr(os, "posix_fadvise"):
            single = self.single
            bulk_read.prefetch_pack(single.descriptors, self.index.extents.spans, single.table_bytes, ids)

    def _read_share(self, results: "_Results", share: slice) -> list[Bytes]:
        memory, spans = self._read_whole(results.ids[share])
        sizes, kinds, cuts = results.sizes[share], results.kinds[share], results.cuts[share]
        if not self.index.is_raw:
            identify_each(memory, spans, sizes, kinds)
        ends = spans[:, 1]
        if results.regions is not None and not self.index.is_raw:
            from dali_imagenet.pipelines.decode.cutter import cut_each  # slow to import

            regions, margins = results.regions[share], results.chroma_margins[share]
            may_cut = (kinds == JPEG) & np.logical_not(self.index.is_turned(results.ids[share]))
            cut_each(memory, spans, sizes, regions, margins, may_cut, self._for_libjpeg, cuts)
            spare = SPARE_BYTES if self._for_libjpeg else 0
            ends = np.where(cuts[:, 0], spans[:, 0] + cuts[:, 0] + spare, ends)
        return [memory[start:end] for start, end in zip(spans[:, 0].tolist(), ends.tolist(), strict=True)]

    def _read_whole(self, ids: Ints) -> tuple[Bytes, Ints]:
        """The images' bytes, and for each where it starts, where it ends, and where its seek table ends."""
        spans, row = np.empty((len(ids), 3), np.int64), 0
        memory = self._memory(3 * len(ids) * self._mean_bytes // 2)
        while (row := self._read_in_bulk(ids, row, memory[:-SPARE_BYTES], spans)) < len(ids):
            image_id = ids.item(row)
            stored = np.frombuffer(self.single.read_with_table(image_id), np.uint8)
            start = spans.item(row - 1, 2) if row else 0
            end = start + len(stored)
            if end + SPARE_BYTES > len(memory):
                larger = self._memory(2 * end)
                larger[:start] = memory[:start]
                memory = larger
            memory[start:end] = stored
            spans[row] = start, end - self.single.table_bytes[image_id], end
            row += 1
        self._mean_bytes = spans.item(-1, 2) // len(ids) + 1
        return memory, spans

    def _memory(self, size: int) -> Bytes:
        size += SPARE_BYTES
        return self._buffers.take(size) if size <= _MAX_REUSED_BYTES else np.empty(size, np.uint8)


class _Results:
    """A batch's arrays, of which each thread fills a slice."""

    def __init__(self, index: DatasetIndex, ids: Ints, regions: Ints | None, chroma_margins: Ints) -> None:
        self.ids, self.regions, self.chroma_margins = ids, regions, chroma_margins
        self.sizes = index.sizes[ids]
        self.kinds = np.zeros(len(ids), np.uint8)
        self.cuts = np.zeros((len(ids), 5), np.int64)  # as `cutter.cut` returns them

    def parts(self, contents: list[Bytes]) -> Parts:
        is_cut = self.cuts[:, 0] > 0
        np.copyto(self.sizes, self.cuts[:, 3:], where=is_cut[:, None])
        return Parts(contents, self.kinds, is_cut, self.cuts[:, 1:3], self.sizes)


def _bulk_reader(single: ImageReader) -> Callable[[Ints, int, Bytes, Ints], int]:
    index, extents = single.index, single.index.extents
    if extents is None:
        root, names = _as_array(os.fsencode(index.root) + b"/"), _as_array(index.path_bytes)
        return partial(bulk_read.read_files, root, names, index.path_spans)
    if index.is_pack:
        return partial(
            bulk_read.read_pack, single.descriptors, extents.spans, single.table_bytes, extents.checksums
        )
    paths = [os.fsencode(index.root / name) for name in extents.files]
    edges = np.cumsum([0, *map(len, paths)])
    shards = (_as_array(b"".join(paths)), np.column_stack([edges[:-1], edges[1:]]), single.shard_sizes)
    return partial(bulk_read.read_shards, *shards, extents.spans, index.stamps, _has_gaps(extents))


def _has_gaps(extents: Extents) -> NDArray[np.bool_]:
    """By the image's start alone. A false match only sends an image to `ImageReader`."""
    return np.isin(extents.spans[:, 1], [start for _, start in extents.gaps])


def _as_array(content: bytes) -> Bytes:
    return np.frombuffer(content, np.uint8)
