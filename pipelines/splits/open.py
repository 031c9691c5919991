"""Opening a split as an index: rank 0 lists it, and all ranks share reading the images' sizes."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from dali_imagenet.pipelines.bad_files import BadFileLimit, check_bad_files
from dali_imagenet.pipelines.decode.formats import is_unreadable_picture_name
from dali_imagenet.pipelines.index import BadFile, DatasetIndex, PixelRules, load_index, numbering, save_index
from dali_imagenet.pipelines.sources.dataset_splits import locate_split
from dali_imagenet.pipelines.sources.folder_rules import DoubtfulFoldersError, NoClassFoldersError
from dali_imagenet.pipelines.sources.labels import check_class_count, check_spellings
from dali_imagenet.pipelines.sources.names import TRAIN
from dali_imagenet.pipelines.sources.reading import SeveralReadingsError, doubt_of_folders
from dali_imagenet.pipelines.sources.registry import find_split
from dali_imagenet.pipelines.sources.shards import Shards
from dali_imagenet.pipelines.sources.split import ReadOptions, Source, Split
from dali_imagenet.pipelines.sources.tag_rules import TagRules, single_label_error
from dali_imagenet.pipelines.sources.unsupported import explain_missing_labels, explain_missing_split
from dali_imagenet.pipelines.splits.checks import describe_copy_difference, sample_digests
from dali_imagenet.pipelines.splits.content import content_keys, first_copies
from dali_imagenet.pipelines.splits.probe import probe_unknown, with_pixel_rules
from dali_imagenet.pipelines.tags import Tags
from dali_imagenet.utils.communicator import Communicator, SingleProcess
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import PathLike, cache_folder, explain_os_errors
from dali_imagenet.utils.terminal import escaped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexOptions:
    """How splits are opened. Every member of `comm` must open the same ones, in the same order."""

    cache: Path = field(default_factory=cache_folder)
    max_bad_files: BadFileLimit = None
    comm: Communicator = field(default_factory=SingleProcess)
    rescan: bool = False  # ignore the cache, and list the files again
    text_encoding: str | None = None
    pixels: PixelRules = field(default_factory=PixelRules)
    stage_to: Path | None = None
    labels_from: str | None = None
    label_column: str | None = None
    allow_missing_shards: bool = False
    only_pillow_types: bool = False  # for a run that began before HEIC and raw pictures were listed
    train_split: str = "train"  # the split beside a validation set that gives it its classes
    # For a split that --train-split or -v names: TRAIN or VAL, and the folder of -d.
    role: str | None = None
    dataset: Path | None = None
    multi_label: bool | None = None  # None leaves it to the labels
    uncertain_tags: str | None = None
    known_tags: tuple[str, ...] = ()

    def following(self, classes: Sequence[str], is_multi_label: bool) -> Self:
        """For a split whose labels must be of the same kind as a model's, or as the training split's."""
        return replace(self, multi_label=is_multi_label, known_tags=tuple(classes) if is_multi_label else ())

    def beside(self, train: DatasetIndex | None) -> Self:
        """For a validation set. If training has tags, so does it, even if each of its images has one."""
        return self.following(train.classes, True) if train is not None and train.is_multi_label else self

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(
            unpack_to=self.stage_to or self.cache,
            text_encoding=self.text_encoding,
            labels_from=self.labels_from,
            label_column=self.label_column,
            allow_missing_shards=self.allow_missing_shards,
            role=self.role,
            dataset=self.dataset,
            tags=TagRules(self.multi_label, self.uncertain_tags, self.known_tags),
        )


def open_split(path: Path, indexing: IndexOptions) -> DatasetIndex:
    """The split with its own classes. `path` is DATASET/NAME, which need not be a folder, or a label file."""
    return with_pixel_rules(_open_split(path, indexing), indexing.pixels, indexing.comm)


def open_index(
    source: PathLike | DatasetIndex,
    classes: Sequence[str] | None = None,
    indexing: IndexOptions | None = None,
) -> DatasetIndex:
    """Like `open_split`, for a loader. An open index only gets the classes and the pixel rules."""
    indexing = indexing or IndexOptions()
    if isinstance(source, DatasetIndex):
        index = with_pixel_rules(source, indexing.pixels, indexing.comm)
    else:
        index = open_split(Path(source).absolute(), indexing)
        if classes is None:
            check_spellings(index)
    return index if classes is None else index.with_classes(classes)


def open_val_index(
    source: PathLike | DatasetIndex,
    classes: Sequence[str] | None = None,
    indexing: IndexOptions | None = None,
) -> DatasetIndex:
    """Without `classes`, labels follow the dataset's training split, if that has every class in use."""
    if isinstance(source, DatasetIndex):
        return open_index(source, classes, indexing)
    indexing = indexing or IndexOptions()
    if classes is not None and indexing.multi_label:
        indexing = indexing.following(classes, True)
    index = open_split(Path(source).absolute(), indexing)
    if classes is not None and not index.is_numbered:
        return index.with_classes(classes)
    train = training_labels(Path(source).absolute().parent, indexing)
    tags = set(train.classes) if classes is None and train is not None and train.is_multi_label else None
    if tags and not (index.is_multi_label and tags.issuperset(index.classes)):
        index = open_split(Path(source).absolute(), indexing.beside(train))
    index = name_numeric_labels(index, train, classes)
    if classes is not None:
        return index.with_classes(classes)
    if train is not None and set(index.used_classes()) <= set(train.classes):
        return index.with_classes(train.classes)
    check_spellings(index)
    return index


def training_labels(dataset: Path, indexing: IndexOptions) -> DatasetIndex | None:
    """An index with the training split's classes and no images. The image files need not exist."""
    indexing = replace(
        indexing, role=TRAIN if indexing.dataset else None, rescan=False, allow_missing_shards=True
    )
    try:
        path: Path | None = dataset / indexing.train_split
        if indexing.dataset:  # otherwise `dataset` is only a set's parent, which may hold anything
            path = locate_split(dataset, indexing.train_split, TRAIN, indexing.reading)
        if path is None or (split := find_split(path, indexing.reading)) is None:
            return None
        source = split.source
        if source and hasattr(source, "class_names") and (classes := source.class_names()):
            return DatasetIndex.of(source.root, classes, [], None, [])
        listed = list_split(path, indexing, split)
        return replace(listed.subset(np.arange(0)), path_bytes=b"", bad_files=())
    except SeveralReadingsError:  # its readings may number the classes differently
        raise
    except UserError as error:
        log.warning("The training set's classes are not known. %s", error)
        return None


def name_numeric_labels(
    val: DatasetIndex, train: DatasetIndex | None, order: Sequence[str] | None
) -> DatasetIndex:
    """Give numeric labels the names from the training label file, or else from their place in `order`."""
    if not val.is_numbered or train is None or train.is_numbered:
        return val
    numbers = train.numbers or numbering(order or train.classes)
    if not all(int(name) in numbers for name in val.used_classes()):
        if train.numbers:
            return val.with_names(numbers)  # `with_classes` later refuses the numbers that have no name
        return val
    if not train.numbers:
        first = min(numbers)
        log.info(
            "The labels of %s are numbers, taken as classes in order: %d is %s.",
            val.root,
            first,
            escaped(numbers[first]),
        )
    return val.with_names(numbers)


def _open_split(split: Path, indexing: IndexOptions) -> DatasetIndex:
    comm = indexing.comm
    index, main_split = comm.from_main(lambda: (list_split(split, indexing), split))
    # Nodes may keep the dataset in different places.
    if index.extents and index.extents.is_unpacked:
        index = (
            replace(index, root=list_split(split, replace(indexing, rescan=False)).root)
            if comm.rank
            else index
        )
    else:
        index = replace(
            index, root=Path(os.path.normpath(split.parent / os.path.relpath(index.root, main_split.parent)))
        )
    check_class_count(len(index.classes), split)
    _check_copies(index, split, indexing)
    for note in index.notes:
        log.warning("%s: %s", index.root if index.extents is None else split, note)

    unknown = np.count_nonzero(index.sizes[:, 0] == 0)  # includes bad files, which may have been fixed
    if unknown == len(index) > 0:
        log.info("Checking the %d images of %s, once.", unknown, split)
    stamps = index.stamps.copy()
    errors = probe_unknown(index, comm)
    if comm.rank == 0 and not np.array_equal(stamps, index.stamps):  # some were probed
        save_index(indexing.cache, index)
    failed = [BadFile(index.path(image_id), reason) for image_id, reason in sorted(errors.items())]
    if indexing.only_pillow_types:
        failed = [file for file in failed if not is_unreadable_picture_name(file.path)]
    check_bad_files(index, indexing.max_bad_files, failed)
    if errors:
        index = replace(
            index.subset(np.flatnonzero(index.sizes[:, 0])), bad_files=(*index.bad_files, *failed)
        )
    if indexing.only_pillow_types:
        index = index.without_codec_images()
    if indexing.multi_label and index.tags is not None and (index.tags.counts() == 1).all():
        index = _with_copies_joined(index, indexing)
    if index.bad_files:
        log.warning(
            "Left out %d bad file(s) of %s: %s.", len(index.bad_files), split, first_few(index.bad_files, 5)
        )
    log.info(
        "Read %s: %d images %s (%s), with labels from %s.",
        escaped(str(split)),
        len(index),
        _class_summary(index),
        first_few(index.classes, 5),
        escaped(index.label_origin or ("the pack" if index.is_pack else "its source")),
    )
    return index


def _with_copies_joined(index: DatasetIndex, indexing: IndexOptions) -> DatasetIndex:
    """Class folders and shards give an image several tags by holding a copy of it for each."""
    firsts = indexing.comm.from_main(lambda: first_copies(content_keys(index, indexing.cache)))
    ids, labels = index.label_pairs()
    if np.array_equal(labels, labels[firsts]):
        return index
    joined = index.with_tags(Tags.from_pairs(firsts[ids], labels, len(index))).subset(np.unique(firsts))
    log.info("%d image(s) are copies of others, which get their tags.", len(index) - len(joined))
    return joined


def _class_summary(index: DatasetIndex) -> str:
    if index.tags is None:
        return f"in {len(index.classes)} classes"
    return f"with on average {index.tags.counts().mean():.1f} of {len(index.classes)} tags"


def _check_copies(index: DatasetIndex, split: Path, indexing: IndexOptions) -> None:
    """Check that each other copy of the dataset matches rank 0's. One rank lists each copy."""
    comm = indexing.comm
    if comm.size == 1:
        return
    with explain_os_errors(f"read {index.root}"):
        status = index.root.stat()
    folders = comm.gather((status.st_ino, status.st_ctime_ns))  # equal on all clients of one file system
    if len(set(folders)) == 1:
        return
    sample = comm.from_main(lambda: sample_digests(index))
    is_first_reader = comm.rank > 0 and folders.index(folders[comm.rank]) == comm.rank
    if is_first_reader and (
        difference := describe_copy_difference(index, list_split(split, indexing), sample)
    ):
        raise UserError(
            f"{split} differs from the data of rank 0: {difference}. Give every rank the same files."
        )


def list_split(path: Path, indexing: IndexOptions, split: Split | None = None) -> DatasetIndex:
    """List a split, from the cache if its files are unchanged. Pass `split` if it has been found already."""
    split = split or find_split(path, indexing.reading)
    if split is None or split.source is None:
        raise UserError(explain_missing_split(path.parent, path.name))
    if isinstance(split.source, Shards):
        split.source.unpack()
    try:
        return cached_listing(split.source, split.source.listing, indexing)
    except DoubtfulFoldersError as error:
        raise doubt_of_folders(split, error) from None
    except NoClassFoldersError as error:
        raise UserError(explain_missing_labels(split, error)) from None


def cached_listing(
    source: Source, listing: Callable[[], DatasetIndex], indexing: IndexOptions, key: str = ""
) -> DatasetIndex:
    """`key` sets another listing of the same source apart."""
    rules, files = indexing.reading.tags, source.fingerprint() + key
    fingerprint, unstated = files + rules.cache_key, files + TagRules(uncertain=rules.uncertain).cache_key
    # What was read with no flag about tags is also what a flag for that kind of labels gives.
    for name in [] if indexing.rescan else dict.fromkeys([fingerprint, unstated]):
        cached = load_index(indexing.cache, source.root, name)
        if cached is not None and rules.multi_label in (None, cached.is_multi_label):
            return cached
    index = replace(listing(), fingerprint=fingerprint)
    if index.is_multi_label and rules.multi_label is False:
        raise single_label_error(f"The images of {source.root} have tags.")
    index = index.as_multi_label() if rules.multi_label else index
    # Cache shards now, since listing them reads every file. A pack holds its own index.
    if index.extents is not None and not index.is_pack:
        save_index(indexing.cache, index)
    return index
