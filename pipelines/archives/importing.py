"""Small published datasets as raw packs."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from dali_imagenet.pipelines.archives.idx import is_idx_file, read_idx
from dali_imagenet.pipelines.archives.small import SmallDataset, Split, read_files
from dali_imagenet.pipelines.index import DatasetIndex, Extents
from dali_imagenet.pipelines.packs.manifest import PackSettings
from dali_imagenet.pipelines.tools.pack_writer import write_packs
from dali_imagenet.pipelines.tools.small_datasets import is_cifar_file, read_cifar
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import write_whole


def import_dataset(source: Path, target: Path) -> SmallDataset:
    dataset = _read(source)
    with tempfile.TemporaryDirectory() as scratch:
        splits = {
            target / name: _as_index(split, dataset.classes, Path(scratch, name))
            for name, split in dataset.splits.items()
        }
        write_packs(splits, PackSettings("raw"), threads=1)  # images this small are all Python's work
    return dataset


def _read(source: Path) -> SmallDataset:
    if not source.exists():
        raise UserError(f"There is no file or folder {source}.")
    if source.is_file() and is_idx_file(source.name.removesuffix(".gz")):
        source = source.parent
    files = read_files(source, lambda name: is_idx_file(name) or is_cifar_file(name))
    has_idx, has_cifar = any(map(is_idx_file, files)), any(map(is_cifar_file, files))
    if has_idx == has_cifar:
        what = (
            "both MNIST's and CIFAR's files"
            if has_idx
            else "no IDX files of MNIST or Fashion-MNIST, and no CIFAR batches"
        )
        raise UserError(f"{source} holds {what}. Name one dataset's archive or folder.")
    return read_idx(files) if has_idx else read_cifar(files)


def _as_index(split: Split, classes: list[str], file: Path) -> DatasetIndex:
    """The images keep their published order, and are named by their place in it."""
    count, height, width, _ = split.images.shape
    rows = np.ascontiguousarray(split.images).reshape(count, -1)
    write_whole(file, rows.data)
    starts = np.arange(count) * rows.shape[1]
    extents = Extents(
        (file.name,),
        np.column_stack([np.zeros(count, np.int64), starts, starts + rows.shape[1]]),
        np.array([xxh3_64_intdigest(row.data) for row in rows], np.uint64),
        is_raw=True,
    )
    names = [f"{number:05}" for number in range(count)]
    sizes = np.tile([width, height], (count, 1))
    return replace(
        DatasetIndex.of(file.parent, classes, names, sizes, split.labels.tolist()), extents=extents
    )
