"""One shard file: a header, the images end to end, their index, and a footer that finds the index."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from dali_imagenet.pipelines.packs.manifest import FORMAT_VERSION, DamagedPackError
from dali_imagenet.utils.files import explaining_os_errors, replacing

_HEADER = b"DALIPACK" + struct.pack("<Q", FORMAT_VERSION)
_INDEX_HEAD = struct.Struct("<Q8s")  # the number of images, and their origin
_FOOTER = struct.Struct("<Q8s")  # where the index starts, and its checksum
_RECORD = np.dtype(
    [("span", "<i8", 2), ("checksum", "<u8"), ("size", "<i4", 2), ("label", "<i4"), ("path_length", "<i4")]
)


class PackedImage(NamedTuple):
    content: bytes
    size: tuple[int, int]
    label: int
    path: bytes


class ShardIndex(NamedTuple):
    records: NDArray[np.void]
    paths: bytes
    origin: bytes  # a digest of what the shard was made from, by which packing can skip it
    checksum: str


def write_shard(path: Path, images: Iterable[PackedImage], origin: bytes) -> None:
    records, paths = [], []
    with replacing(path) as scratch, scratch.open("wb") as file:
        end = file.write(_HEADER)
        for image in images:
            start, end = end, end + file.write(image.content)
            checksum = xxh3_64_intdigest(image.content)
            records.append(((start, end), checksum, image.size, image.label, len(image.path)))
            paths.append(image.path)
        index = b"".join([_INDEX_HEAD.pack(len(records), origin), np.array(records, _RECORD).data, *paths])
        file.write(index + _FOOTER.pack(end, xxh3_64_digest(index)))


def read_shard_index(path: Path) -> ShardIndex:
    if not path.exists():
        raise DamagedPackError(path, "it is missing")
    with explaining_os_errors(f"read {path}"), path.open("rb") as file:
        end = os.fstat(file.fileno()).st_size - _FOOTER.size
        if end < len(_HEADER) or file.read(len(_HEADER)) != _HEADER:
            raise DamagedPackError(path, "it does not start as a shard does")
        file.seek(end)
        start, checksum = _FOOTER.unpack(file.read())
        if not len(_HEADER) <= start < end:
            raise DamagedPackError(path, "its end is missing or altered")
        file.seek(start)
        index = file.read(end - start)
    if xxh3_64_digest(index) != checksum:
        raise DamagedPackError(path, "its index fails its checksum")
    count, origin = _INDEX_HEAD.unpack_from(index)
    records = np.frombuffer(index, _RECORD, count, _INDEX_HEAD.size)
    return ShardIndex(records, index[_INDEX_HEAD.size + records.nbytes :], origin, checksum.hex())


def is_sound_shard(path: Path, origin: bytes) -> bool:
    """Whether it was made from `origin`, and every image in it still has its checksum."""
    try:
        index = read_shard_index(path)
    except DamagedPackError:
        return False
    with explaining_os_errors(f"read {path}"), path.open("rb") as file:
        file.seek(len(_HEADER))
        return index.origin == origin and all(
            xxh3_64_intdigest(file.read(end - start)) == int(checksum)
            for (start, end), checksum in zip(index.records["span"], index.records["checksum"], strict=True)
        )
