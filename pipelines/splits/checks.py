"""Comparing splits: with an earlier run's, with another node's copy, and training with validation."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_128

from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.threads import map_with_progress

log = logging.getLogger(__name__)

_MOST_IMAGES_READ = 256


def identify(index: DatasetIndex) -> dict[str, Any]:
    """Of every path, label and size, and of the bytes of an even sample."""
    digest = xxh3_128()
    for ids in np.array_split(np.arange(len(index)), 64):
        digest.update(b"\0".join(index.encoded_paths(ids)))
    for column in (index.labels, index.sizes):
        digest.update(column.astype("<i4").tobytes())
    return {"images": len(index), "listing": digest.hexdigest(), "sample": sample_digests(index)}


def how_changed(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    if earlier["images"] != now["images"]:
        return f"it had {earlier['images']} images, and has {now['images']}"
    if earlier["listing"] != now["listing"]:
        return "images have other names, labels or sizes"
    return "images have other content" if _differing(earlier["sample"], now["sample"]) else None


def how_copy_differs(original: DatasetIndex, copy: DatasetIndex, sample: list[str]) -> str | None:
    """Both are as listed. `sample` is the original's, whose files this process may be unable to reach."""
    if original.fingerprint == copy.fingerprint:
        return None
    theirs, ours = (_classes_by_path(index) for index in (original, copy))
    faults = {
        "it lacks": [path for path in theirs if path not in ours],
        "it also has": [path for path in ours if path not in theirs],
        "it has another label for": [path for path in ours if theirs.get(path, ours[path]) != ours[path]],
    }
    if any(faults.values()):
        return "; ".join(f"{fault} {first_few(paths)}" for fault, paths in faults.items() if paths)
    if list(theirs) != list(ours) or _places(original) != _places(copy):
        return "its images are stored in another order or form"
    changed = [copy.path(_sampled_ids(copy)[number]) for number in _differing(sample, sample_digests(copy))]
    return f"it has other content in {first_few(changed)}" if changed else None


def _classes_by_path(index: DatasetIndex) -> dict[str, str]:
    return {
        index.path(image_id): index.classes[label] for image_id, label in enumerate(index.labels.tolist())
    }


def _places(index: DatasetIndex) -> object:
    return index.extents and (index.extents.files, index.extents.spans.tobytes())


def _sampled_ids(index: DatasetIndex) -> list[int]:
    count = min(len(index), _MOST_IMAGES_READ)
    return [number * len(index) // count for number in range(count)]


def sample_digests(index: DatasetIndex) -> list[str]:
    """An image that cannot be read just now has an empty digest, which matches any."""
    reader = ImageReader(index)

    def digest(image_id: int) -> str:
        with suppress(UserError):
            return xxh3_64_hexdigest(reader.read(image_id))
        return ""

    return list(map_with_progress(digest, _sampled_ids(index), "sampling", is_shown=False))


def _differing(first: list[str], second: list[str]) -> list[int]:
    return [
        number
        for number, pair in enumerate(zip(first, second, strict=True))
        if all(pair) and pair[0] != pair[1]
    ]


def check_agreement(train: DatasetIndex, val: DatasetIndex) -> None:
    """Both must have the same classes already."""
    if train.is_numbered:  # numbers that training skips have a place, but are no classes
        trained = set(train.used_classes())
        if unknown := [name for name in val.used_classes() if name not in trained]:
            raise UserError(
                f"The validation set has classes that the training set lacks: {first_few(unknown)}."
            )
    if (
        train.extents
        or val.extents
        or not (train.root.is_relative_to(val.root) or val.root.is_relative_to(train.root))
    ):
        return
    label_of = dict(zip(_whole_paths(val), val.labels.tolist(), strict=True))
    shared = [(i, label_of[path]) for i, path in enumerate(_whole_paths(train)) if path in label_of]
    if differing := [train.path(i) for i, label in shared if label != train.labels[i]]:
        raise UserError(
            f"The two splits list the same images under different labels: {first_few(differing)}."
        )
    if shared:
        names = first_few([train.path(i) for i, _ in shared])
        log.warning("%d validation image(s) are trained on as well: %s.", len(shared), names)


def _whole_paths(index: DatasetIndex) -> Iterator[bytes]:
    root = bytes(index.root) + b"/"
    for ids in np.array_split(np.arange(len(index)), 64):
        yield from (root + path for path in index.encoded_paths(ids))
