"""Reading many images into one array, without the GIL. Numba calls the C library and xxHash directly.

Each function reads the images `ids[first:]` one behind the other into `memory`, and notes in `spans` where
each starts, where it ends, and where its seek table ends. It stops at the first image that is not plainly
right, or does not fit, and returns that image's row. It never says why: `ImageReader` then reads that image
alone, and retries or names the fault.
"""

import ctypes
import os
from typing import Any

import numpy as np
import xxhash
from llvmlite.binding import add_symbol
from numba import types
from numpy.typing import NDArray

from dali_imagenet.pipelines.decode.compiled import compiled, internal
from dali_imagenet.pipelines.decode.formats import TAIL_BYTES
from dali_imagenet.pipelines.decode.reader import HEAD_BYTES, LARGE_FILE_BYTES

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

_READ_ONLY, _WILL_NEED = os.O_RDONLY | os.O_CLOEXEC, getattr(os, "POSIX_FADV_WILLNEED", 0)
_SEEK_END = os.SEEK_END


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint64)
def _xxh3_with_the_gil(address: int, length: int, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(ctypes.string_at(address, length), seed)


def _xxh3_address() -> int | None:
    """The xxhash package's wheels export the C functions, but it does not promise to."""
    library = ctypes.CDLL(xxhash._xxhash.__file__)  # type: ignore[attr-defined]
    names = ("XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed")  # the first picks the widest vectors
    function = next((getattr(library, name) for name in names if hasattr(library, name)), _xxh3_with_the_gil)
    return ctypes.cast(function, ctypes.c_void_p).value


add_symbol("dali_imagenet_xxh3", _xxh3_address())

_INT, _LONG, _ADDRESS = types.intc, types.int64, types.voidptr
_xxh3: Any = types.ExternalFunction("dali_imagenet_xxh3", types.uint64(_ADDRESS, _LONG, types.uint64))
_open: Any = types.ExternalFunction("open", _INT(_ADDRESS, _INT))
_close: Any = types.ExternalFunction("close", _INT(_INT))
_lseek: Any = types.ExternalFunction("lseek", _LONG(_INT, _LONG, _INT))
_pread: Any = types.ExternalFunction("pread", _LONG(_INT, _ADDRESS, _LONG, _LONG))
_fadvise: Any = types.ExternalFunction("posix_fadvise", _INT(_INT, _LONG, _LONG, _INT))


@compiled
def read_files(
    root: Bytes, names: Bytes, name_spans: Ints, ids: Ints, first: int, memory: Bytes, spans: Ints
) -> int:
    """Each image is a file, whose path is `root` and then its span of `names`."""
    for row in range(first, len(ids)):
        file = _open_path(root, names[name_spans[ids[row], 0] : name_spans[ids[row], 1]])
        if file < 0:
            return row
        length = _lseek(file, 0, _SEEK_END)
        is_read = _append(file, 0, length, 0, row, memory, spans)
        _close(file)
        if not is_read:
            return row
    return len(ids)


@compiled
def read_shards(
    names: Bytes,
    name_spans: Ints,
    shard_sizes: Ints,
    extents: Ints,
    stamps: NDArray[np.uint32],
    has_gaps: NDArray[np.bool_],
    ids: Ints,
    first: int,
    memory: Bytes,
    spans: Ints,
) -> int:
    """A shard must keep the size that it is first seen with, and an image its `ImageReader.stamp`."""
    for row in range(first, len(ids)):
        shard, start, end = extents[ids[row], 0], extents[ids[row], 1], extents[ids[row], 2]
        if has_gaps[ids[row]]:
            return row
        file = _open_path(names[:0], names[name_spans[shard, 0] : name_spans[shard, 1]])
        if file < 0:
            return row
        is_read = _append(file, start, end - start, 0, row, memory, spans)
        size = _lseek(file, 0, _SEEK_END)
        _close(file)
        if not is_read or size < end or shard_sizes[shard] not in (0, size):
            return row
        shard_sizes[shard] = size
        content = memory[spans[row, 0] : spans[row, 1]]
        digest = _digest(content[:HEAD_BYTES], _digest(content[-TAIL_BYTES:], np.uint64(0)))
        if stamps[ids[row]] and stamps[ids[row]] != np.uint32(digest) | 1:
            return row
    return len(ids)


@compiled
def read_pack(
    files: NDArray[np.intc],
    extents: Ints,
    table_bytes: NDArray[np.int32],
    checksums: NDArray[np.uint64],
    ids: Ints,
    first: int,
    memory: Bytes,
    spans: Ints,
) -> int:
    """`files` has each shard's descriptor, or -1 if it is not open yet."""
    for row in range(first, len(ids)):
        shard, start, end = extents[ids[row], 0], extents[ids[row], 1], extents[ids[row], 2]
        if not _append(files[shard], start, end - start, table_bytes[ids[row]], row, memory, spans):
            return row
        if _digest(memory[spans[row, 0] : spans[row, 2]], np.uint64(0)) != checksums[ids[row]]:
            return row
    return len(ids)


@compiled
def prefetch_pack(files: NDArray[np.intc], extents: Ints, table_bytes: NDArray[np.int32], ids: Ints) -> None:
    """Ask the OS for all the images at once, so that a slow disk does not serve one after another."""
    for image_id in ids:
        start, end = extents[image_id, 1], extents[image_id, 2] + table_bytes[image_id]
        _fadvise(files[extents[image_id, 0]], start, end - start, _WILL_NEED)


@internal
def _open_path(folder: Bytes, name: Bytes) -> int:
    path = np.zeros(len(folder) + len(name) + 1, np.uint8)
    for i in range(len(folder)):
        path[i] = folder[i]
    for i in range(len(name)):
        path[len(folder) + i] = name[i]
    return _open(path.ctypes, _READ_ONLY)


@internal
def _append(file: int, start: int, length: int, table: int, row: int, memory: Bytes, spans: Ints) -> bool:
    """Read an image and its seek table behind the image before. Return whether all of it came."""
    at = spans[row - 1, 2] if row else 0
    if not 0 < length <= LARGE_FILE_BYTES or at + length + table > len(memory):
        return False
    spans[row, 0], spans[row, 1], spans[row, 2] = at, at + length, at + length + table
    return _pread(file, memory[at:].ctypes, length + table, start) == length + table


@internal
def _digest(content: Bytes, seed: np.uint64) -> np.uint64:
    return _xxh3(content.ctypes, len(content), seed)
