"""Telling whether a resumed run has the images that it began with, from a sample of them.

A checkpoint has hashes of the paths and of the bytes of 256 evenly spaced images. They are looked up by path,
which reads only those. If the paths have changed, they are searched for by content: among all images of a
small split, and near their old places in a large one. A resized pack has other bytes, so its paths decide.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.splits.checks import image_digests, listing_digest, sample_digests, sampled_ids

_MAX_READ_IMAGES = 20_000
_SEARCHED_SAMPLES = 16  # in a large split


class Change(NamedTuple):
    description: str
    shared: float  # an estimate of the share of the larger of the two splits that both have


def identify(index: DatasetIndex) -> dict[str, Any]:
    """What a checkpoint keeps of a split. It has no file names."""
    ids = sampled_ids(index)
    return {
        "images": len(index),
        "listing": listing_digest(index),
        "labels": xxh3_64_hexdigest(index.label_bytes()),
        "sample": sample_digests(index),
        "sample_paths": [xxh3_64_hexdigest(os.fsencode(index.path(image_id))) for image_id in ids],
        "is_resized": index.is_raw or (index.is_pack and not index.needs_pillow.all()),  # see `Pack.listing`
        "fingerprint": index.fingerprint,  # finds this index in the cache again
        **({"is_multi_label": True} if index.is_multi_label else {}),
    }


def find_change(earlier: Mapping[str, Any], now: Mapping[str, Any], index: DatasetIndex) -> Change | None:
    """`earlier` and `now` are results of `identify`, and `now` that of `index`. None for the same images."""
    before, after = earlier["images"], now["images"]
    if earlier["listing"] == now["listing"] and before == after:
        pairs = [pair for pair in zip(earlier["sample"], now["sample"], strict=True) if all(pair)]
        found = np.mean([first == second for first, second in pairs] or [1]).item()
        if found == 1 or earlier.get("is_resized") or now["is_resized"]:
            return None
    else:
        found = _share_by_path(earlier, now, index)
        if found < 1:
            found = max(found, _share_by_content(earlier, index))
    shared = min(found * before, after) / max(before, after)
    if before != after:
        return Change(f"it had {before} images, and has {after}", shared)
    if found < 1:
        return Change("images have other content", shared)
    return (
        None
        if earlier.get("labels") == now["labels"]
        else Change("images have other names or labels", shared)
    )


def are_same_images(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two results of `identify` have the same images and labels, when neither split is at hand."""
    pairs = [pair for pair in zip(first["sample"], second["sample"], strict=False) if all(pair)]
    has_same_bytes = all(one == other for one, other in pairs)
    is_resized = bool(first.get("is_resized") or second.get("is_resized"))
    if first["images"] != second["images"]:
        return False
    if first["listing"] == second["listing"]:
        return has_same_bytes or is_resized
    if "labels" not in first or first["labels"] != second.get("labels"):
        return False
    if first["sample_paths"] == second["sample_paths"]:  # so sizes differ, or images that were not sampled
        return is_resized
    is_renamed = not set(first["sample_paths"]) & set(second["sample_paths"])
    return is_renamed and bool(pairs) and has_same_bytes


def _share_by_path(earlier: Mapping[str, Any], now: Mapping[str, Any], index: DatasetIndex) -> float:
    is_resized = earlier.get("is_resized") or now["is_resized"]
    if "sample_paths" not in earlier:  # checkpoint format 2, which has nothing to compare with such a pack
        return 1.0 if is_resized and earlier["images"] == now["images"] else 0.0
    wanted = dict(zip(earlier["sample_paths"], earlier["sample"], strict=True))
    digest_of = {}
    for ids in np.array_split(np.arange(len(index)), 64):
        for image_id, path in zip(ids.tolist(), index.encoded_paths(ids), strict=True):
            if (digest := wanted.get(xxh3_64_hexdigest(path))) is not None:
                digest_of[image_id] = digest
    if is_resized:
        return len(digest_of) / len(wanted)
    pairs = zip(digest_of.values(), image_digests(index, list(digest_of)), strict=True)
    return sum(not all(pair) or pair[0] == pair[1] for pair in pairs) / len(wanted)


def _share_by_content(earlier: Mapping[str, Any], index: DatasetIndex) -> float:
    sample, count = earlier["sample"], len(index)
    ids: Sequence[int] = range(count)
    if count > _MAX_READ_IMAGES:
        step, reach = max(len(sample) // _SEARCHED_SAMPLES, 1), _MAX_READ_IMAGES // _SEARCHED_SAMPLES // 2
        centres = [number * count // len(sample) for number in range(0, len(sample), step)]
        ids = sorted(
            {i for centre in centres for i in range(max(centre - reach, 0), min(centre + reach, count))}
        )
        sample = sample[::step]
    found = set(image_digests(index, ids))
    return np.mean([digest in found for digest in sample if digest] or [False]).item()
