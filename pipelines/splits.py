"""Opening a split, whichever layout it has."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dali_imagenet.pipelines.bad_files import BadFileLimit, check_bad_files
from dali_imagenet.pipelines.identity import how_copy_differs, sample_digests
from dali_imagenet.pipelines.index import BadFile, DatasetIndex, numbering
from dali_imagenet.pipelines.index_cache import load_index, save_index
from dali_imagenet.pipelines.layouts.class_folders import class_folders
from dali_imagenet.pipelines.packs.manifest import read_manifest
from dali_imagenet.pipelines.packs.opening import open_pack
from dali_imagenet.pipelines.probing import probe_unknown
from dali_imagenet.pipelines.sources.registry import Place, find_place, why_absent
from dali_imagenet.pipelines.team import Solo, Team
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import PathLike, cache_folder, explaining_os_errors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Indexing:
    """How splits are opened. Every member of `team` must open the same ones, in the same order."""

    cache: Path = field(default_factory=cache_folder)
    max_bad_files: BadFileLimit = None
    team: Team = field(default_factory=Solo)
    anew: bool = False  # trust nothing in the cache


def open_index(
    source: PathLike | DatasetIndex, classes: Sequence[str] | None = None, indexing: Indexing | None = None
) -> DatasetIndex:
    """`source` is DATASET/NAME, which need not be a folder if label files or tar shards carry that name."""
    if not isinstance(source, DatasetIndex):
        source = _open(Path(source).absolute(), indexing or Indexing())
    return source if classes is None else source.with_classes(classes)


def open_val_index(
    source: PathLike | DatasetIndex, classes: Sequence[str] | None = None, indexing: Indexing | None = None
) -> DatasetIndex:
    """Without `classes`, labels follow the training set beside it, if that has all of its classes."""
    if isinstance(source, DatasetIndex):
        return open_index(source, classes)
    indexing = indexing or Indexing()
    index = open_index(source, None, indexing)
    if classes is not None and not index.is_numbered:
        return index.with_classes(classes)
    trained = training_labels(Path(source).absolute().parent, indexing.cache)
    index = name_numbers(index, trained, classes)
    if classes is not None:
        return index.with_classes(classes)
    has_them_all = trained is not None and set(index.used_classes()) <= set(trained.classes)
    return index.with_classes(trained.classes) if trained is not None and has_them_all else index


def training_labels(dataset: Path, cache: Path) -> DatasetIndex | None:
    """An index with the training set's classes, and none of its images. They need not be there."""
    place = find_place(dataset / "train")
    if place is None:
        return None
    if place.folder and place.is_pack:
        return DatasetIndex.of(place.folder, read_manifest(place.folder).classes, [], None, [])
    if place.folder and not place.label_files and (classes := class_folders(place.folder)):
        return DatasetIndex.of(place.folder, classes, [], None, [])
    try:
        return replace(_listed(place, Indexing(cache)).subset(np.arange(0)), path_bytes=b"", bad_files=())
    except UserError as error:
        log.warning("The training set's classes are not known. %s", error)
        return None


def name_numbers(val: DatasetIndex, train: DatasetIndex | None, order: Sequence[str] | None) -> DatasetIndex:
    """Bare numbers mean what they do in the training set's label file; else places in the class order."""
    if not val.is_numbered or train is None or train.is_numbered:
        return val
    numbers = train.numbers or numbering(order or train.classes)
    if not all(int(name) in numbers for name in val.used_classes()):
        if train.numbers:
            return val.with_names(numbers)  # the unknown ones are refused by name, once classes are applied
        return val
    if not train.numbers:
        first = min(numbers)
        log.info(
            "The labels of %s are numbers, taken as classes in order: %d is %s.",
            val.root,
            first,
            numbers[first],
        )
    return val.with_names(numbers)


def _open(split: Path, indexing: Indexing) -> DatasetIndex:
    team = indexing.team
    index, leaders_split = team.from_leader(lambda: (_find_and_list(split, indexing), split))
    # Nodes may keep the dataset in different places.
    index = replace(index, root=split.parent / index.root.relative_to(leaders_split.parent))
    _check_copies(index, split, indexing)
    for note in index.notes:
        log.warning("%s: %s", index.root, note)

    unknown = np.count_nonzero(index.sizes[:, 0] == 0)  # bad files among them, which may have been mended
    if unknown == len(index) > 0:
        log.info("Checking the %d images of %s, once.", unknown, split)
    faults = probe_unknown(index, team)
    if team.rank == 0 and len(faults) < unknown:
        save_index(indexing.cache, index)
    if faults:
        found = (BadFile(index.path(image_id), reason) for image_id, reason in sorted(faults.items()))
        index = replace(index.subset(np.flatnonzero(index.sizes[:, 0])), bad_files=(*index.bad_files, *found))
    check_bad_files(index, indexing.max_bad_files)
    if index.bad_files:
        log.warning(
            "Left out %d bad file(s) of %s: %s.", len(index.bad_files), split, first_few(index.bad_files, 5)
        )
    return index


def _check_copies(index: DatasetIndex, split: Path, indexing: Indexing) -> None:
    """Where ranks read a copy of rank 0's files, one of them lists that copy too."""
    team = indexing.team
    if team.size == 1:
        return
    with explaining_os_errors(f"read {index.root}"):
        status = index.root.stat()
    folders = team.gather((status.st_ino, status.st_ctime_ns))  # alike on all clients of one file system
    if len(set(folders)) == 1:
        return
    sample = team.from_leader(lambda: sample_digests(index))
    is_first_reader = team.rank > 0 and folders.index(folders[team.rank]) == team.rank
    if is_first_reader and (fault := how_copy_differs(index, _find_and_list(split, indexing), sample)):
        raise UserError(f"{split} differs from the data of rank 0: {fault}. Give every rank the same files.")


def _find_and_list(split: Path, indexing: Indexing) -> DatasetIndex:
    place = find_place(split)
    if place is None:
        raise UserError(why_absent(split.parent, split.name))
    return open_pack(place.folder) if place.folder and place.is_pack else _listed(place, indexing)


def _listed(place: Place, indexing: Indexing) -> DatasetIndex:
    layout = place.layout()
    fingerprint = layout.fingerprint()
    cached = None if indexing.anew else load_index(indexing.cache, layout.root, fingerprint)
    if cached is not None:
        return cached
    index = replace(layout.listing(), fingerprint=fingerprint)
    if index.extents is not None:  # listing a tar file means reading through it
        save_index(indexing.cache, index)
    return index
