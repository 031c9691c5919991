"""Keeping a resumed run's images: its reading of the dataset, and the places of those that it has lost.

Today's rules may read a folder otherwise than those that the run began with, or refuse it. So unless the
usual reading has the run's number of images and its classes, the other readings are listed too. Where several
come close, the checkpoint's digest of all paths and labels decides.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.bad_files import check_bad_files
from dali_imagenet.pipelines.index import BadFile, DatasetIndex, load_index, numbering, save_index
from dali_imagenet.pipelines.sources.class_map import with_mapped_names
from dali_imagenet.pipelines.sources.undivided import UNDIVIDED
from dali_imagenet.pipelines.splits.checks import listing_digest
from dali_imagenet.pipelines.splits.open import IndexOptions, list_split, open_split
from dali_imagenet.pipelines.splits.probe import probe_unknown, with_pixel_rules
from dali_imagenet.utils.communicator import SingleProcess
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)

_MAX_COLUMNS = 16


@dataclass(frozen=True)
class EarlierSplit:
    """What a checkpoint says of a split."""

    identities: Sequence[Mapping[str, Any]]  # results of `identify`: its own, or those of its two sides
    classes: Sequence[str]
    first_number: int | None = None  # if a class map names the dataset's numbered classes
    held_out: Callable[[DatasetIndex], NDArray[np.bool_]] | None = None  # marks the second side

    @property
    def is_multi_label(self) -> bool:
        return bool(self.identities[0].get("is_multi_label"))

    def labelled(self, index: DatasetIndex) -> DatasetIndex:
        """The images of the run's classes, with the run's labels."""
        with suppress(UserError):
            index = with_mapped_names(index, self.classes, self.first_number)
        index = index.with_names(numbering(self.classes)) if index.is_numbered else index
        label_of = {name: label for label, name in enumerate(self.classes)}
        return index.relabelled(self.classes, [label_of.get(name, -1) for name in index.classes])

    def is_read_by(self, listed: DatasetIndex, indexing: IndexOptions) -> bool:
        """Whether `listed` has exactly the run's paths and labels. This reads the images' sizes."""
        alone = SingleProcess()
        probe_unknown(listed, alone)
        save_index(indexing.cache, listed)
        index = listed.subset(np.flatnonzero(listed.sizes[:, 0]))
        index = index.without_codec_images() if indexing.only_pillow_types else index
        index = self.labelled(with_pixel_rules(index, indexing.pixels, alone))
        if self.held_out:
            index = index.subset(np.flatnonzero(self.held_out(index)))
        return bool(listing_digest(index) == self.identities[-1].get("listing"))


class _Candidate(NamedTuple):
    place: int  # among the paths
    options: dict[str, Any]
    listing: DatasetIndex
    distance: int  # from the run's number of images
    has_classes: bool  # it has images of the run's classes


def open_as_before(
    paths: Sequence[Path], indexing: IndexOptions, earlier: EarlierSplit | None
) -> DatasetIndex:
    """Open the reading that the run began with. The first of `paths` is where a new run would look."""
    if earlier is None:
        return open_split(paths[0], indexing)
    if indexing.multi_label not in (None, earlier.is_multi_label):
        kind, flag = (
            ("tags", "--no-multi-label") if earlier.is_multi_label else ("one class", "--multi-label")
        )
        raise UserError(
            f"The run began with {kind} for each image, so it cannot go on with {flag}. Leave that out, or "
            "start a new run with -c."
        )
    # Earlier releases took text that looks like tags as class names, with no flag.
    indexing = replace(
        indexing, multi_label=earlier.is_multi_label, only_pillow_types=indexing.pixels.is_unconverted
    )
    place, options = indexing.comm.from_main(lambda: _earlier_reading(paths, indexing, earlier))
    return open_split(paths[place], replace(indexing, **options))


def _earlier_reading(
    paths: Sequence[Path], indexing: IndexOptions, earlier: EarlierSplit
) -> tuple[int, dict[str, Any]]:
    """Its place among `paths`, and its options. The usual reading, if the checkpoint points to no other."""
    count = sum(identity["images"] for identity in earlier.identities)

    def listed(place: int, options: dict[str, Any]) -> _Candidate | None:
        try:
            index = list_split(paths[place], replace(indexing, **options))
        except UserError:
            return None
        known = earlier.labelled(index)
        distance = min(abs(len(index) - count), abs(len(known) - count))
        return _Candidate(place, options, index, distance, bool(known.used_classes()))

    usual = listed(0, {})
    is_usable = usual is not None and usual.has_classes
    fingerprint = earlier.identities[0].get("fingerprint")
    if usual and is_usable and (usual.distance == 0 or usual.listing.fingerprint == fingerprint):
        return 0, {}
    close = [usual] if usual and is_usable else []
    for place, options in _other_readings(paths, indexing, tries_columns=not is_usable):
        found = listed(place, options)
        is_close = found and found.has_classes and found.distance <= max(10, count // 100)  # for bad files
        if found and is_close and not any(_are_same(found.listing, other.listing) for other in close):
            close.append(found)
    if len(close) > 1:
        close.sort(key=lambda candidate: candidate.distance)
        for candidate in close:
            if earlier.is_read_by(candidate.listing, indexing):
                return candidate.place, candidate.options
        # The data has changed too, so only the count is left to go by.
        if close[0].distance == close[1].distance or (is_usable and close[0].distance > count // 100):
            return 0, {}
    return (close[0].place, close[0].options) if close else (0, {})


def _other_readings(
    paths: Sequence[Path], indexing: IndexOptions, tries_columns: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    if indexing.labels_from or indexing.label_column:  # the user has chosen
        yield 0, {"allow_missing_shards": True}
        return
    for place in range(len(paths)):
        for labels_from in (None, "folders", "file", UNDIVIDED):
            yield place, {"labels_from": labels_from, "allow_missing_shards": True}
        for column in range(_MAX_COLUMNS if tries_columns else 0):
            yield place, {"labels_from": UNDIVIDED, "label_column": str(column + 1)}


def _are_same(first: DatasetIndex, second: DatasetIndex) -> bool:
    return (
        len(first) == len(second)
        and first.encoded_paths(np.arange(len(first))) == second.encoded_paths(np.arange(len(second)))
        and all(first.classes_of(i) == second.classes_of(i) for i in range(len(first)))
    )


def with_lost_images(
    index: DatasetIndex, identity: Mapping[str, Any], indexing: IndexOptions
) -> DatasetIndex:
    """The index that the run began with, if `index` differs only by a few lost images. Call it on every rank.

    An index without them would be shuffled differently, while a run that was never stopped keeps their
    places and fills them with other images. `identity` is the checkpoint's result of `identify`.
    """
    fingerprint = identity.get("fingerprint")
    if fingerprint in (None, index.fingerprint) or index.extents is not None:
        return index
    earlier = indexing.comm.from_main(lambda: _earlier_index(index, str(fingerprint), indexing))
    return index if earlier is None else replace(earlier, root=index.root)


def _earlier_index(index: DatasetIndex, fingerprint: str, indexing: IndexOptions) -> DatasetIndex | None:
    cached = load_index(indexing.cache, index.root, fingerprint)
    if cached is None or cached.extents is not None:
        return None
    earlier = cached.subset(np.flatnonzero(cached.sizes[:, 0]))
    earlier = earlier.with_rules(index.pixel_rules)
    before, now = _images(earlier), _images(index)
    if not now < before:
        return None
    lost = {path for path, *_ in before - now}
    earlier = replace(earlier, bad_files=tuple(file for file in index.bad_files if file.path not in lost))
    try:
        check_bad_files(earlier, indexing.max_bad_files, [BadFile(path, "lost") for path in lost])
    except UserError:  # too many to replace: they have probably been removed on purpose
        return None
    log.warning(
        "The training data has changed since the checkpoint: it had %d images, and has %d. Those that have "
        "gone bad or vanished keep their places in the shuffle, and others are used instead: %s.",
        len(before),
        len(now),
        first_few(sorted(lost)),
    )
    return earlier


def _images(index: DatasetIndex) -> set[tuple[str, tuple[str, ...], int, int]]:
    sizes = enumerate(index.sizes.tolist())
    return {(index.path(i), index.classes_of(i), width, height) for i, (width, height) in sizes}
