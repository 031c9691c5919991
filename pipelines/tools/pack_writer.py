"""Writing packs: in parallel, shard by shard, and resuming an interrupted attempt."""

import fcntl
import io
import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm
from xxhash import xxh3_64_digest

from dali_imagenet.pipelines.decode.formats import intact_jpeg_size, needs_pillow
from dali_imagenet.pipelines.decode.reader import DamagedPackError, ImageReader
from dali_imagenet.pipelines.decode.value_range import range_flag
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.packs import (
    MANIFEST,
    Manifest,
    PackedImage,
    PackSettings,
    format_for,
    is_intact_shard,
    is_pack,
    read_manifest,
    read_shard_index,
    shard_name,
    write_manifest,
    write_shard,
)
from dali_imagenet.pipelines.threads import map_ahead
from dali_imagenet.pipelines.tools.access import OWNER, Readers
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import check_free_space, explain_os_errors, remove_partial_files

log = logging.getLogger(__name__)

_MAX_SHARDS = 64  # each stays open while the pack is read, and macOS allows a process 256 files
_MIN_IMAGES_PER_SHARD = 64

DEFAULT_QUALITY = 90
_MAX_JPEG_SIDE = 65500
_MAX_TABLE_SHARE = 0.08  # of its image's bytes


class _Shard(NamedTuple):
    path: Path
    reader: ImageReader
    ids: range
    settings: PackSettings
    origin: bytes  # a hash of the source images and the settings
    version: int  # of the format


def write_packs(
    splits: Mapping[Path, DatasetIndex],
    settings: PackSettings,
    threads: int,
    unresized: Collection[Path] = (),
    readers: Readers = OWNER,
) -> None:
    """Pack each index into its folder. Intact shards from an earlier attempt are kept.

    The splits in the folders `unresized` lose nothing, whatever size `settings` has. Once a split is
    finished, `readers` may read it.
    """
    # Unless the settings say otherwise, photos are packed as they are stored, and turned when they are read.
    splits = {folder: index.upright(settings.exif_rotate) for folder, index in splits.items()}
    unfinished = {}
    for folder, index in splits.items():
        own = _without_loss(settings, index) if folder in unresized else settings
        unfinished[folder] = Manifest(
            own, list(index.classes), None, format_for(index), pixel_range=index.pixel_rules.pixel_range
        )
    shards = {folder: _plan_shards(folder, index, unfinished[folder]) for folder, index in splits.items()}
    with _locked(list(splits), readers), ThreadPoolExecutor(threads) as pool:
        for folder in splits:
            _check_target(folder, shards[folder], unfinished[folder].settings)
            remove_partial_files(folder)
        planned = [shard for folder in splits for shard in shards[folder]]
        is_intact = map_ahead(pool, lambda s: is_intact_shard(s.path, s.origin, s.version), planned, threads)
        missing = [shard for shard, intact in zip(planned, is_intact, strict=True) if not intact]
        if len(missing) < len(planned):
            log.info(
                "%d of %d shards are there already, and intact.", len(planned) - len(missing), len(planned)
            )
        estimates = map_ahead(pool, lambda s: _estimate_bytes(s.reader, s.ids, s.settings), missing, threads)
        check_free_space(next(iter(splits)), sum(estimates), "The pack", "Free some space, or lower --size.")

        for folder in {shard.path.parent for shard in missing}:
            write_manifest(folder, unfinished[folder])
        total = sum(len(shard.ids) for shard in planned)
        to_write = sum(len(shard.ids) for shard in missing)
        done, started = total - to_write, time.perf_counter()
        with tqdm(total=total, initial=done, desc="packing", unit="img", disable=None, leave=False) as bar:
            for shard in missing:
                images = _converted(shard, pool, 4 * threads, bar)
                write_shard(shard.path, images, shard.origin, shard.version)
                done += len(shard.ids)
                if bar.disable:
                    log.info("Packed %d of %d images.", done, total)
        if to_write:
            seconds = time.perf_counter() - started
            log.info("Wrote %d images in %.1f s, at %.0f images/s.", to_write, seconds, to_write / seconds)
        for folder in splits:
            _finish(folder, shards[folder], unfinished[folder], splits[folder])
            with explain_os_errors(f"write in {folder}"):
                for file in (folder / MANIFEST, *(shard.path for shard in shards[folder])):
                    readers.grant(file)


def convert(reader: ImageReader, image_id: int, settings: PackSettings) -> PackedImage:
    """Resize and encode one image for a pack, or keep its bytes if it needs no change."""
    index = reader.index
    original_size = tuple(index.sizes[image_id].tolist())
    size = _capped_size(original_size, settings.size)
    content = reader.read(image_id)
    is_kept = settings.encoding == "jpeg" and size == original_size and not index.is_raw
    if index.is_turned(image_id):  # a lossless pack leaves the turning to its readers
        is_kept = is_kept and settings.is_lossless
        size = index.stored_size(image_id) if is_kept else size
    if not is_kept or (min(size) == settings.size and needs_pillow(content)):
        image = Image.fromarray(reader.pixels(image_id, content)).resize(size, Image.Resampling.BILINEAR)
        content = image.tobytes() if settings.encoding == "raw" else _encoded(image, settings.quality)
    else:  # a loader trusts the size in a pack, and the file may have been overwritten since it was indexed
        reader.check_header(image_id, content)
    return PackedImage(bytes(content), size, _label(index, image_id), os.fsencode(index.path(image_id)))


def _label(index: DatasetIndex, image_id: int) -> int | list[int]:
    return int(index.labels[image_id]) if index.tags is None else index.tags.of_image(image_id)


def _without_loss(settings: PackSettings, index: DatasetIndex) -> PackSettings:
    """Keep the files' bytes, unless the source has none, or raw pixels of the full size were asked for."""
    is_raw = index.is_raw or (settings.encoding == "raw" and settings.size is None)
    return PackSettings("raw" if is_raw else "jpeg", exif_rotate=settings.exif_rotate)


def _plan_shards(folder: Path, index: DatasetIndex, manifest: Manifest) -> list[_Shard]:
    settings, flags = manifest.settings, manifest.settings.flags()
    if manifest.pixel_range and not settings.is_lossless:
        flags += f" {range_flag(manifest.pixel_range)}"
    # A power of two, so that removing a bad file does not move the edges of the shards before it.
    length = max(_MIN_IMAGES_PER_SHARD, 1 << ((len(index) - 1) // _MAX_SHARDS).bit_length())
    reader, shards = ImageReader(index), []
    for number, first in enumerate(range(0, len(index), length)):
        ids = range(first, min(first + length, len(index)))
        sources = [(index.path(i), _label(index, i), reader.version(i)) for i in ids]
        origin = xxh3_64_digest(ascii((flags, sources)).encode())
        shards.append(
            _Shard(folder / shard_name(number), reader, ids, settings, origin, manifest.format_version)
        )
    return shards


def _with_seek_table(image: PackedImage) -> PackedImage:
    if intact_jpeg_size(image.content, image.content) != image.size:
        return image
    from dali_imagenet.pipelines.decode.cutter import seek_table  # slow to import

    jpeg = np.frombuffer(bytearray(image.content), np.uint8)
    return image._replace(seek_table=seek_table(jpeg, int(_MAX_TABLE_SHARE * len(jpeg))).tobytes())


def _converted(shard: _Shard, pool: ThreadPoolExecutor, ahead: int, bar: tqdm) -> Iterator[PackedImage]:
    has_tables = shard.settings.encoding == "jpeg"

    def packed(image_id: int) -> PackedImage:
        image = convert(shard.reader, image_id, shard.settings)
        return _with_seek_table(image) if has_tables else image

    for image in map_ahead(pool, packed, shard.ids, ahead):
        yield image
        bar.update()


def _finish(folder: Path, shards: list[_Shard], unfinished: Manifest, index: DatasetIndex) -> None:
    for stale in set(folder.glob("*.shard")) - {shard.path for shard in shards}:
        stale.unlink()
    checksums = [read_shard_index(shard.path).checksum for shard in shards]
    rotated = {}
    are_turned = index.is_upright and (index.is_raw or not unfinished.settings.is_lossless)
    if not are_turned:
        found = np.unique(index.orientations[index.orientations > 1])
        rotated = {str(value): np.flatnonzero(index.orientations == value).tolist() for value in found}
    write_manifest(folder, replace(unfinished, shards=checksums, rotated=rotated))


def _check_target(folder: Path, shards: list[_Shard], settings: PackSettings) -> None:
    """Refuse to overwrite anything except damaged shards and the shards of an unfinished pack."""
    advice = "Name another folder, or delete this one."
    if not is_pack(folder):
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UserError(f"{folder} is not empty, and is not a pack. Name a new or empty folder.")
        return
    with suppress(DamagedPackError):
        manifest = read_manifest(folder)
        if manifest.settings != settings:
            raise UserError(f"{folder} holds a pack made with {manifest.settings.flags()}. {advice}")
        if manifest.shards is None:
            return
    origins = {shard.origin for shard in shards}
    for path in folder.glob("*.shard"):
        with suppress(DamagedPackError):
            if read_shard_index(path).origin not in origins:
                raise UserError(f"{folder} holds a pack of other images, or with other settings. {advice}")


@contextmanager
def _locked(folders: list[Path], readers: Readers) -> Iterator[None]:
    """Create and lock the folders. New folders that stay empty are removed afterwards."""
    descriptors = []
    created = [folder for folder in folders if not folder.exists()]
    try:
        for folder in folders:
            with explain_os_errors(f"write in {folder}"):
                readers.make_folder(folder)
                descriptors.append(os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptors[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another process is writing the pack {folder}.") from None
            except OSError:  # some network file systems have no locks
                continue
        yield
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


def _capped_size(size: tuple[int, ...], cap: int | None) -> tuple[int, int]:
    """Cap the shorter side, rounding as torchvision's Resize does, so that validation only has to crop."""
    (width, height), shorter = size, min(size)
    if cap is None or shorter <= cap:
        return width, height
    return cap * width // shorter, cap * height // shorter


def _estimate_bytes(reader: ImageReader, ids: range, settings: PackSettings) -> int:
    """Convert a sample and scale by the total area, so that a few very large images are not missed."""
    sample = [convert(reader, image_id, settings) for image_id in ids[:: -(-len(ids) // 8)]]
    pixels = sum(np.prod(_capped_size(size, settings.size)) for size in reader.index.sizes[ids].tolist())
    per_pixel = sum(len(image.content) for image in sample) / sum(np.prod(image.size) for image in sample)
    return int(pixels * per_pixel * (1 + _MAX_TABLE_SHARE * (settings.encoding == "jpeg")))


def _encoded(image: Image.Image, quality: int | None) -> bytes:
    file = io.BytesIO()
    if max(image.size) > _MAX_JPEG_SIDE:
        image.save(file, "PNG")
    else:
        image.save(file, "JPEG", quality=quality or DEFAULT_QUALITY)
    return file.getvalue()
