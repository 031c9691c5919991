"""What a dataset holds: counts, sizes, formats, broken files, duplicates, and a contact sheet."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from dali_imagenet.pipelines.bad_files import BadFileLimit, check_bad_files
from dali_imagenet.pipelines.decode.formats import UnreadableError, opened
from dali_imagenet.pipelines.decode.reader import BadImageError, ImageReader
from dali_imagenet.pipelines.index import BadFile, DatasetIndex
from dali_imagenet.pipelines.loaders import train_loader
from dali_imagenet.pipelines.sources.labels import with_gap_names
from dali_imagenet.pipelines.sources.names import TRAIN, role_in_name
from dali_imagenet.pipelines.splits.checks import (
    check_splits_agree,
    check_two_classes,
    without_validation_images,
)
from dali_imagenet.pipelines.splits.content import first_copies, shared_keys
from dali_imagenet.pipelines.splits.near_duplicates import WIDE_GAP, groups_across
from dali_imagenet.pipelines.splits.probe import with_orientations
from dali_imagenet.pipelines.threads import map_with_progress
from dali_imagenet.pipelines.tools.access import Readers
from dali_imagenet.pipelines.tools.fonts import drawable
from dali_imagenet.utils.errors import shortened
from dali_imagenet.utils.files import atomic_write
from dali_imagenet.utils.preprocessing import PIXEL_MEAN, PIXEL_STD

_HEAD_BYTES = 4096
_MAX_LISTED_PAIRS = 100_000  # as JSON, a million would take 700 MB of memory

# The contact sheet's grid, and its sizes in pixels.
_COLUMNS, _ROWS, _SIDE, _CAPTION, _GAP = 8, 4, 160, 20, 4


@dataclass(frozen=True)
class Survey:
    index: DatasetIndex  # without the images that were found to be broken
    formats: Counter[str]
    byte_counts: NDArray[np.int64]


class Duplicates(NamedTuple):
    """Both fields have the keys "train" and "val"."""

    counts: dict[str, int]  # of the images that have a match in the other split
    pairs: list[dict[str, str]]  # of paths


def survey(index: DatasetIndex, decode_all: bool) -> Survey:
    index = with_orientations(index)
    reader = ImageReader(index)

    def inspect(image_id: int) -> tuple[str, int] | BadFile:
        try:
            if decode_all:
                reader.pixels(image_id)
            return _format(reader, image_id), reader.byte_count(image_id)
        except BadImageError as error:
            return BadFile(index.path(image_id), error.reason)
        except UnreadableError as error:
            return BadFile(index.path(image_id), str(error))

    formats: Counter[str] = Counter()
    bad, byte_counts = [], np.zeros(len(index), np.int64)
    for image_id, found in enumerate(map_with_progress(inspect, range(len(index)), "checking")):
        if isinstance(found, BadFile):
            bad.append(found)
        else:
            formats[found[0]] += 1
            byte_counts[image_id] = found[1]
    valid_ids = np.flatnonzero(byte_counts)
    return Survey(
        replace(index.subset(valid_ids), bad_files=(*index.bad_files, *bad)), formats, byte_counts[valid_ids]
    )


def summarize(split: Survey) -> dict[str, Any]:
    index = split.index
    counts = index.class_counts().tolist()
    return {
        "folder": str(index.root),
        "images": len(index),
        "bytes": int(split.byte_counts.sum()),
        "classes": dict(zip(index.classes, counts, strict=True)),
        "multi_label": index.is_multi_label,
        "untagged": 0 if index.tags is None else int((index.tags.counts() == 0).sum()),
        "labels_from": index.label_origin,
        "width": _min_median_max(index.sizes[:, 0]),
        "height": _min_median_max(index.sizes[:, 1]),
        "formats": dict(split.formats.most_common()),
        "exif_rotated": index.rotated_count,
        "broken": [file._asdict() for file in index.bad_files],
        "notes": list(index.notes),
    }


def find_duplicates(train: DatasetIndex, val: DatasetIndex, cache: Path) -> Duplicates:
    """Identical files in the two splits. Only those whose length and size occur in both are read."""
    numbers = first_copies(np.concatenate(shared_keys(train, val, cache)))
    return _pairs(train, val, numbers[: len(train)], numbers[len(train) :])


def find_near_duplicates(train: DatasetIndex, val: DatasetIndex, cache: Path) -> Duplicates:
    """Images of the two splits that show one picture, and are not identical files. It decodes every image."""
    in_train, _ = shared_keys(train, val, cache)
    train = train.subset(np.flatnonzero(in_train[:, 0] == 0))
    return _pairs(train, val, *groups_across([train, val], cache, WIDE_GAP))


def check_as_training_does(
    indexes: list[DatasetIndex], max_bad_files: BadFileLimit, cache: Path, unscored_class: str
) -> None:
    """Raise the error that would stop a run on one split, or on a training and a validation split.

    Validation leaves out `unscored_class`, unless training has it.
    """
    for index in indexes:
        check_bad_files(index, max_bad_files)
    if len(indexes) == 2:
        train, val = indexes
        if not val.is_multi_label and unscored_class in val.classes and unscored_class not in train.classes:
            val = val.subset(np.flatnonzero(val.labels != val.classes.index(unscored_class)))
        val = with_gap_names(val, train.classes).with_classes(train.classes, f"the classes of {train.root}")
        check_splits_agree(train, val)
        check_two_classes(without_validation_images(train, val, cache))
    elif role_in_name(indexes[0].root.name) == TRAIN:
        check_two_classes(indexes[0])


def draw_contact_sheet(index: DatasetIndex, path: Path, readers: Readers) -> None:
    count = min(len(index), _COLUMNS * _ROWS)
    loader = train_loader(
        index, count, _SIDE, backend="torch", mean=PIXEL_MEAN, std=PIXEL_STD, max_bad_files="100%"
    )
    images, _, ids = next(loader.epoch(0))
    step = (_SIDE + _GAP, _SIDE + _CAPTION + _GAP)
    sheet = Image.new(
        "RGB", (min(count, _COLUMNS) * step[0] + _GAP, -(-count // _COLUMNS) * step[1] + _GAP), "white"
    )
    crops = images.permute(0, 2, 3, 1).numpy()
    for place, (pixels, image_id) in enumerate(zip(crops, ids.tolist(), strict=True)):
        tile = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
        tile.paste(Image.fromarray(np.rint(pixels).astype(np.uint8)))
        caption, font = drawable(shortened(", ".join(index.classes_of(image_id))))
        ImageDraw.Draw(tile).text((2, _SIDE + 2), caption, "black", ImageFont.truetype(font, 13))
        sheet.paste(tile, (_GAP + place % _COLUMNS * step[0], _GAP + place // _COLUMNS * step[1]))
    with atomic_write(path, private=True) as temporary:
        sheet.save(temporary, "PNG")
        readers.grant(temporary)


def _pairs(
    train: DatasetIndex, val: DatasetIndex, ours: NDArray[np.int64], theirs: NDArray[np.int64]
) -> Duplicates:
    """Name each image that has the same number as one of the other split, beside the first such image.

    All the pairs of N copies in each split would be N x N. These are fewer than 2 N.
    """
    shared, first_in_train, first_in_val = np.intersect1d(ours, theirs, return_indices=True)
    val_ids = np.flatnonzero(np.isin(theirs, shared))
    train_ids = np.setdiff1d(np.flatnonzero(np.isin(ours, shared)), first_in_train)
    rows = chain(
        zip(first_in_train[np.searchsorted(shared, theirs[val_ids])], val_ids, strict=True),
        zip(train_ids, first_in_val[np.searchsorted(shared, ours[train_ids])], strict=True),
    )
    return Duplicates(
        {"train": len(shared) + len(train_ids), "val": len(val_ids)},
        [{"train": train.path(int(i)), "val": val.path(int(j))} for i, j in islice(rows, _MAX_LISTED_PAIRS)],
    )


def _format(reader: ImageReader, image_id: int) -> str:
    if reader.index.is_pack:  # read the whole image, so that its checksum is verified
        head = reader.read(image_id)
        if reader.index.is_raw:
            return "raw RGB"
    else:
        head, _ = reader.read_ends(image_id, _HEAD_BYTES)
    with suppress(UnreadableError), opened(head) as image:
        return f"{image.format} {image.mode}"
    with opened(reader.read(image_id)) as image:
        return f"{image.format} {image.mode}"


def _min_median_max(values: NDArray[np.int32]) -> dict[str, int]:
    percentiles = np.percentile(values, [0, 50, 100]) if len(values) else [0, 0, 0]
    return dict(zip(("min", "median", "max"), map(int, percentiles), strict=True))
