"""Comparing splits: with another node's copy, and training with validation."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_128

from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.splits.content import shared_keys
from dali_imagenet.pipelines.splits.image_cache import image_stamps, load_arrays, save_arrays
from dali_imagenet.pipelines.threads import map_with_progress
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)

_MAX_SAMPLED_IMAGES = 256
_MAX_STAMPED_FILES = 200_000

_IMAGENET_CLASSES = 1000
_IMAGENET_TRAINING_IMAGES = range(1_281_000, 1_281_167 + 1)
_IMAGENET_VALIDATION_IMAGES = range(48_000, 50_000 + 1)  # 48,238 without the 2014 devkit's blacklist


def describe_copy_difference(original: DatasetIndex, copy: DatasetIndex, sample: list[str]) -> str | None:
    """Describe how a node's copy of a split differs from the original; None if it does not.

    Both indexes are as their sources list them. `sample` is `sample_digests(original)`, because this
    process may be unable to read the original's files.
    """
    if original.fingerprint == copy.fingerprint:
        return None
    theirs, ours = (_classes_by_path(index) for index in (original, copy))
    differences = {
        "it lacks": [path for path in theirs if path not in ours],
        "it also has": [path for path in ours if path not in theirs],
        "it has another label for": [path for path in ours if theirs.get(path, ours[path]) != ours[path]],
    }
    if any(differences.values()):
        return "; ".join(f"{what} {first_few(paths)}" for what, paths in differences.items() if paths)
    if list(theirs) != list(ours) or _storage_layout(original) != _storage_layout(copy):
        return "its images are stored in another order or form"
    changed = [copy.path(sampled_ids(copy)[number]) for number in _differing(sample, sample_digests(copy))]
    return f"it has other content in {first_few(changed)}" if changed else None


def sample_digests(index: DatasetIndex) -> list[str]:
    """The digests of evenly spaced images."""
    return image_digests(index, sampled_ids(index))


def image_digests(index: DatasetIndex, ids: Sequence[int]) -> list[str]:
    """An unreadable image gets an empty digest, which matches any other."""
    reader = ImageReader(index)

    def digest(image_id: int) -> str:
        with suppress(UserError):
            return xxh3_64_hexdigest(reader.read(image_id))
        return ""

    return list(map_with_progress(digest, ids, "sampling", is_shown=False))


def check_splits_agree(train: DatasetIndex, val: DatasetIndex) -> None:
    """Refuse validation classes that training lacks, and a file with two labels. `classes` must match."""
    if val.is_multi_label and not train.is_multi_label:
        raise UserError(
            "The validation images have tags, but each training image has one label. Give --multi-label to "
            "take those as tags too."
        )
    # A number that training skips has a label, but is not a real class.
    if train.is_numbered and not train.is_multi_label:
        trained = set(train.used_classes())
        if unknown := [name for name in val.used_classes() if name not in trained]:
            raise UserError(
                f"The validation set has classes that the training set lacks: {first_few(unknown)}."
            )
    may_share_files = train.root.is_relative_to(val.root) or val.root.is_relative_to(train.root)
    if train.extents or val.extents or not may_share_files:
        return
    val_id_of = {path: image_id for image_id, path in enumerate(_full_paths(val))}
    shared = [(i, val_id_of[path]) for i, path in enumerate(_full_paths(train)) if path in val_id_of]
    if differing := [train.path(i) for i, val_id in shared if train.classes_of(i) != val.classes_of(val_id)]:
        raise UserError(
            f"The two splits list the same images under different labels: {first_few(differing)}."
        )


def check_two_classes(train: DatasetIndex) -> None:
    if train.is_multi_label:
        if np.isin(train.class_counts(), (0, len(train))).all():
            raise UserError("All training images have the same tags, so there is nothing to tell apart.")
    elif len(used := train.used_classes()) < 2:
        raise UserError(
            f"All training images are of one class, {first_few(used)}, so there is nothing to tell apart. "
            "Give each class a folder of its own, or list the labels in train.csv."
        )


def without_validation_images(train: DatasetIndex, val: DatasetIndex, cache: Path) -> DatasetIndex:
    """The training split, without the images whose bytes are in the validation split too."""
    if _keeps_published_lists(train, val):
        return train
    in_train, in_val = _find_shared_images(train, val, cache)
    _check_overlap(train, val, in_train, in_val)
    if not in_train.any():
        return train
    log.info(
        "Left out %d training image(s) that are identical to validation images: %s.",
        in_train.sum(),
        _first_paths(train, in_train),
    )
    return train.subset(np.flatnonzero(~in_train))


def _keeps_published_lists(train: DatasetIndex, val: DatasetIndex) -> bool:
    """Whether these are ImageNet-1k's splits. They share some images, and all published results have them.

    Names differ between its formats, so it is known by its counts. Many copies of it lack a few files.
    """
    return (
        len(train) in _IMAGENET_TRAINING_IMAGES
        and len(val) in _IMAGENET_VALIDATION_IMAGES
        and len(train.used_classes()) == _IMAGENET_CLASSES
    )


def _check_overlap(
    train: DatasetIndex, val: DatasetIndex, in_train: NDArray[np.bool_], in_val: NDArray[np.bool_]
) -> None:
    """Refuse splits that are not really two. The masks mark the images that the other split has too."""
    if 2 * in_val.sum() > len(val):
        problem = f"{in_val.sum()} of the {len(val)} validation images are identical to training images"
        examples = _first_paths(val, in_val)
    elif in_train.all():
        problem = f"All {len(train)} training images are identical to validation images"
        examples = _first_paths(train, in_train)
    else:
        return
    raise UserError(
        f"{problem}: {examples}. Validation needs images that are not trained on. Add --val-split 0.2 to "
        "hold out a part of the training set instead, or name another split with -v."
    )


def _find_shared_images(
    train: DatasetIndex, val: DatasetIndex, cache: Path
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each split, the images that the other has too. The answer is cached."""
    digest = xxh3_128()
    for index in (train, val):
        digest.update(f"{index.root} {index.fingerprint} {listing_digest(index)}".encode(errors="replace"))
        # A large tree's fingerprint has only some of the files' times. Take them all where that is quick.
        if index.extents is not None or len(index) <= _MAX_STAMPED_FILES:
            digest.update(image_stamps(index).tobytes())
    key = f"shared-{digest.hexdigest()}"
    if stored := load_arrays(cache, key):
        return stored["in_train"], stored["in_val"]
    in_train, in_val = (keys[:, 0] > 0 for keys in shared_keys(train, val, cache))
    if train.fingerprint and val.fingerprint:
        save_arrays(cache, key, in_train=in_train, in_val=in_val)
    return in_train, in_val


def _first_paths(index: DatasetIndex, is_chosen: NDArray[np.bool_]) -> str:
    return first_few([index.path(image_id) for image_id in np.flatnonzero(is_chosen).tolist()])


def listing_digest(index: DatasetIndex) -> str:
    digest = xxh3_128()
    for ids in np.array_split(np.arange(len(index)), 64):
        digest.update(b"\0".join(index.encoded_paths(ids)))
    digest.update(index.label_bytes())
    digest.update(index.sizes.astype("<i4").tobytes())
    return digest.hexdigest()


def _classes_by_path(index: DatasetIndex) -> dict[str, tuple[str, ...]]:
    return {index.path(image_id): index.classes_of(image_id) for image_id in range(len(index))}


def _storage_layout(index: DatasetIndex) -> object:
    if index.extents is None:
        return None
    return (index.extents.files, index.extents.spans.tobytes())


def sampled_ids(index: DatasetIndex) -> list[int]:
    count = min(len(index), _MAX_SAMPLED_IMAGES)
    return [number * len(index) // count for number in range(count)]


def _differing(first: list[str], second: list[str]) -> list[int]:
    return [
        number
        for number, pair in enumerate(zip(first, second, strict=True))
        if all(pair) and pair[0] != pair[1]
    ]


def _full_paths(index: DatasetIndex) -> Iterator[bytes]:
    root = bytes(index.root) + b"/"
    for ids in np.array_split(np.arange(len(index)), 64):
        yield from (root + path for path in index.encoded_paths(ids))
