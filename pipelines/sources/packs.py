"""Packs: a split as a manifest and a few large shards. docs/packs.md gives the format."""

import json
import os
import struct
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import require_fields
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_hexdigest

from dali_imagenet.pipelines.decode.reader import DamagedPackError
from dali_imagenet.pipelines.index import DatasetIndex, Extents, PixelRange, PixelRules
from dali_imagenet.pipelines.tags import Tags
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import atomic_write, explain_os_errors, read_chunks, write_atomic

FORMAT_VERSION = 3
# Format 3 only adds tags, so a pack without them stays readable by earlier releases.
_SINGLE_LABEL_VERSION = 2
MANIFEST = "dali-imagenet-pack.json"

_MAGIC = b"DALIPACK"
_HEADER = struct.Struct("<8sQ")  # _MAGIC, and the format version
_INDEX_HEAD = struct.Struct("<Q8s")  # the number of images, and their origin
_FOOTER = struct.Struct("<Q8s")  # where the index starts, and its checksum
_FIELDS: list[Any] = [
    ("span", "<i8", 2),
    ("checksum", "<u8"),
    ("size", "<i4", 2),
    ("label", "<i4"),  # in format 3, the number of the image's tags, which follow the records
    ("path_length", "<i4"),
    ("table_length", "<i4"),
]
_RECORDS = {1: np.dtype(_FIELDS[:-1]), 2: np.dtype(_FIELDS), 3: np.dtype(_FIELDS)}  # by format version


@dataclass(frozen=True)
class PackSettings:
    encoding: str = "jpeg"
    size: int | None = None  # the maximum length of the shorter side
    quality: int | None = None  # of the JPEGs that had to be resized
    exif_rotate: bool = False  # the pack gives upright images, whatever its reader asks for

    @property
    def is_lossless(self) -> bool:
        return self.encoding == "jpeg" and self.size is None

    def flags(self) -> str:
        values = {"encoding": self.encoding, "size": self.size, "quality": self.quality}
        flags = [f"--{name} {value}" for name, value in values.items() if value is not None]
        return " ".join(flags + ["--exif-rotate"] * self.exif_rotate)


@dataclass(frozen=True)
class Manifest:
    settings: PackSettings
    classes: list[str]
    shards: list[str] | None  # the checksum of each shard's index; None until all shards are written
    format_version: int = _SINGLE_LABEL_VERSION
    rotated: dict[str, list[int]] = field(default_factory=dict)  # image ids by EXIF orientation, from 2 to 8
    pixel_range: PixelRange | None = None  # of the deep images, if the source had any


def format_for(index: DatasetIndex) -> int:
    return FORMAT_VERSION if index.is_multi_label else _SINGLE_LABEL_VERSION


def shard_name(number: int) -> str:
    return f"{number:05}.shard"


def is_pack(split: Path) -> bool:
    with explain_os_errors(f"list the folder {split}"):
        return (split / MANIFEST).exists() or (split / shard_name(0)).exists()


def write_manifest(split: Path, manifest: Manifest) -> None:
    content: dict[str, Any] = {"format_version": manifest.format_version, **asdict(manifest)}
    # These keys are optional, so that a repaired pack stays readable wherever it was before.
    if not manifest.settings.exif_rotate:
        del content["settings"]["exif_rotate"]
    if not manifest.rotated:
        del content["rotated"]
    if manifest.pixel_range is None:
        del content["pixel_range"]
    text = json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n"
    write_atomic(split / MANIFEST, text, private=True)  # the pack's writer opens it to others


def read_manifest(split: Path) -> Manifest:
    path = split / MANIFEST
    if not path.exists():
        raise DamagedPackError(path, "it is missing")
    with explain_os_errors(f"read {path}"):
        text = b"".join(read_chunks(path, "manifest"))
    try:
        content = dict(json.loads(text))
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DamagedPackError(path, "it is not a pack's manifest") from None
    checksum = content.pop("checksum", None)
    # A checksum that holds for a known version means that the number itself is damaged.
    if is_newer and all(checksum != _checksum(content | {"format_version": known}) for known in _RECORDS):
        raise UserError(
            f"The pack {split} has format {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade dali-imagenet."
        )
    if checksum != _checksum(content):
        raise DamagedPackError(path, "it fails its checksum")
    settings = PackSettings(**content["settings"])
    version, rotated = content["format_version"], content.get("rotated", {})
    pixel_range = PixelRules(pixel_range=content.get("pixel_range")).pixel_range
    return Manifest(settings, content["classes"], content["shards"], version, rotated, pixel_range)


def _checksum(content: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


class PackedImage(NamedTuple):
    content: bytes
    size: tuple[int, int]
    label: int | list[int]  # or its tags
    path: bytes
    seek_table: bytes = b""


class ShardIndex(NamedTuple):
    records: NDArray[np.void]  # as in the current format
    paths: bytes
    origin: bytes  # a digest of the shard's inputs, so that a repeated `data pack` can skip the shard
    checksum: str
    format_version: int
    tags: NDArray[np.int32]  # of all its images


def write_shard(path: Path, images: Iterable[PackedImage], origin: bytes, version: int) -> None:
    records, paths, record_type = [], [], _RECORDS[version]
    tags: list[int] = []
    with atomic_write(path, private=True) as temporary, temporary.open("wb") as file:
        end = file.write(_HEADER.pack(_MAGIC, version))
        for image in images:
            stored = image.content + image.seek_table
            span, checksum = (end, end + len(image.content)), xxh3_64_intdigest(stored)
            label = image.label
            if isinstance(label, list):
                tags += label
                label = len(label)
            record = (span, checksum, image.size, label, len(image.path), len(image.seek_table))
            records.append(record)
            paths.append(image.path)
            end += file.write(stored)
        head = _INDEX_HEAD.pack(len(records), origin)
        index = b"".join([head, np.array(records, record_type).data, np.array(tags, "<i4").data, *paths])
        file.write(index + _FOOTER.pack(end, xxh3_64_digest(index)))


def read_shard_index(path: Path) -> ShardIndex:
    if not path.exists():
        raise DamagedPackError(path, "it is missing")
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        end = os.fstat(file.fileno()).st_size - _FOOTER.size
        magic, version = _HEADER.unpack(file.read(_HEADER.size)) if end >= _HEADER.size else (b"", 0)
        if magic != _MAGIC or version not in _RECORDS:
            raise DamagedPackError(path, "it does not start as a shard does")
        file.seek(end)
        start, checksum = _FOOTER.unpack(file.read())
        if not _HEADER.size <= start < end:
            raise DamagedPackError(path, "its end is missing or altered")
        file.seek(start)
        index = file.read(end - start)
    if xxh3_64_digest(index) != checksum:
        raise DamagedPackError(path, "its index fails its checksum")
    count, origin = _INDEX_HEAD.unpack_from(index)
    rest = index[_INDEX_HEAD.size + count * _RECORDS[version].itemsize :]
    stored = np.frombuffer(index, _RECORDS[version], count if rest else 0, _INDEX_HEAD.size)
    tag_bytes = 4 * int(stored["label"].sum()) if version > _SINGLE_LABEL_VERSION else 0
    paths = rest[tag_bytes:]
    # No checksum covers the header, but with another version's records the paths do not add up.
    if len(stored) != count or stored["path_length"].sum() != len(paths):
        raise DamagedPackError(path, "it does not start as a shard does")
    records = require_fields(stored, _RECORDS[FORMAT_VERSION])
    return ShardIndex(records, paths, origin, checksum.hex(), version, np.frombuffer(rest[:tag_bytes], "<i4"))


def is_intact_shard(path: Path, origin: bytes, version: int) -> bool:
    """Whether the shard is of this format and from `origin`, and each of its images has its checksum."""
    try:
        index = read_shard_index(path)
    except DamagedPackError:
        return False
    records = index.records
    lengths = records["span"][:, 1] - records["span"][:, 0] + records["table_length"]
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        file.seek(_HEADER.size)
        return (index.format_version, index.origin) == (version, origin) and all(
            xxh3_64_intdigest(file.read(length)) == int(checksum)
            for length, checksum in zip(lengths, records["checksum"], strict=True)
        )


class Pack:
    """A packed split as a Source."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def fingerprint(self) -> str:
        return xxh3_128_hexdigest("".join(self._shard_checksums()).encode())

    def class_names(self) -> list[str]:
        return self._manifest.classes

    def listing(self) -> DatasetIndex:
        """Verifies the manifest and the shards' indexes. Each image is verified later, when it is read."""
        split, manifest, checksums = self.root, self._manifest, self._shard_checksums()
        names = tuple(map(shard_name, range(len(checksums))))
        shards = [read_shard_index(split / name) for name in names]
        for name, shard, expected in zip(names, shards, checksums, strict=True):
            if shard.checksum != expected:
                raise DamagedPackError(split / name, "it belongs to another pack, or has been renamed")
            if shard.format_version != manifest.format_version:
                raise DamagedPackError(split / name, "it does not start as a shard does")

        records = np.concatenate([shard.records for shard in shards])
        files = np.repeat(np.arange(len(shards)), [len(shard.records) for shard in shards])
        path_ends = np.cumsum(records["path_length"], dtype=np.int64)
        # An image whose shorter side equals the pack's size never needs Pillow.
        may_need_pillow = records["size"].min(axis=1) != (manifest.settings.size or 0)
        orientations = np.full(len(records), manifest.format_version > 1, np.uint8)
        for orientation, ids in manifest.rotated.items():
            orientations[ids] = int(orientation)
        index = DatasetIndex(
            root=split,
            classes=tuple(manifest.classes),
            path_bytes=b"".join(shard.paths for shard in shards),
            path_spans=np.column_stack([path_ends - records["path_length"], path_ends]),
            sizes=records["size"].copy(),
            labels=records["label"].copy(),
            needs_pillow=may_need_pillow,
            extents=Extents(
                files=names,
                spans=np.column_stack([files, records["span"]]),
                checksums=records["checksum"].copy(),
                is_raw=manifest.settings.encoding == "raw",
                table_bytes=records["table_length"].copy(),
                are_cut=bool(records["table_length"].any()),
                is_always_upright=manifest.settings.exif_rotate,
                scaled_range=None if manifest.settings.is_lossless else manifest.pixel_range,
            ),
            is_numbered=manifest.classes == [str(number) for number in range(len(manifest.classes))],
            fingerprint=self.fingerprint(),
            orientations=orientations,
            pixel_rules=PixelRules(pixel_range=manifest.pixel_range),
        )
        if manifest.format_version > _SINGLE_LABEL_VERSION:
            starts = np.concatenate([[0], records["label"].cumsum(dtype=np.int64)])
            index = index.with_tags(Tags(starts, np.concatenate([shard.tags for shard in shards])))
        return index.upright() if manifest.settings.exif_rotate else index

    @cached_property
    def _manifest(self) -> Manifest:
        return read_manifest(self.root)

    def _shard_checksums(self) -> list[str]:
        if self._manifest.shards is None:
            settings = self._manifest.settings
            # Validation is packed without loss, whatever the command's flags were.
            command = f"`dali-imagenet data pack SRC DST {settings.flags()}`"
            if settings.is_lossless and self.root.name == "val":
                command = "the `dali-imagenet data pack` command that began it"
            raise UserError(f"The pack {self.root} is unfinished. To finish it, repeat {command}.")
        return self._manifest.shards
