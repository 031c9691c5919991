"""A packed split as a dataset index."""

from pathlib import Path

import numpy as np
from xxhash import xxh3_128_hexdigest

from dali_imagenet.pipelines.index import DatasetIndex, Extents
from dali_imagenet.pipelines.packs.manifest import DamagedPackError, read_manifest, shard_name
from dali_imagenet.pipelines.sources.packs import read_shard_index
from dali_imagenet.utils.errors import UserError


def open_pack(split: Path) -> DatasetIndex:
    """Checks all but the images themselves, which are checked as they are read."""
    manifest = read_manifest(split)
    if manifest.shards is None:
        raise UserError(
            f"The pack {split} is unfinished. To go on with it, repeat "
            f"`dali-imagenet data pack SRC DST {manifest.settings.flags()}`."
        )
    names = tuple(map(shard_name, range(len(manifest.shards))))
    shards = [read_shard_index(split / name) for name in names]
    for name, shard, expected in zip(names, shards, manifest.shards, strict=True):
        if shard.checksum != expected:
            raise DamagedPackError(split / name, "it belongs to another pack, or has been renamed")

    records = np.concatenate([shard.records for shard in shards])
    files = np.repeat(np.arange(len(shards)), [len(shard.records) for shard in shards])
    path_ends = np.cumsum(records["path_length"], dtype=np.int64)
    return DatasetIndex(
        split,
        tuple(manifest.classes),
        b"".join(shard.paths for shard in shards),
        np.column_stack([path_ends - records["path_length"], path_ends]),
        records["size"].copy(),
        records["label"].copy(),
        records["size"].min(axis=1) != (manifest.settings.size or 0),  # at the cap, none does
        Extents(
            names,
            np.column_stack([files, records["span"]]),
            records["checksum"].copy(),
            is_raw=manifest.settings.encoding == "raw",
        ),
        is_numbered=manifest.classes == [str(number) for number in range(len(manifest.classes))],
        fingerprint=xxh3_128_hexdigest("".join(manifest.shards).encode()),
    )
