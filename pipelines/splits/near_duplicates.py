"""Grouping the images that show one picture: identical, saved again, resized, cropped, or shot in a burst.

No fixed distance tells copies from other images. Two different trousers in Fashion-MNIST are nearer to each
other than a photograph is to its own crop. So a group is a set of images that are near each other, and much
further from the rest:

1. Files with the same bytes count as one image, and are always a group.
2. Each image is paired with the few others whose outlines are nearest. A pair's distance is measured against
   its class's spread, the usual distance between two images of that class.
3. For each limit on a falling scale, the pairs within the limit join the images into clusters. A cluster is a
   group if it would hardly grow at twice the limit. Look-alike images fail that test, because they form a
   crowd with no gap around any part of it. A burst of any length passes it.
4. A cluster with a large part of a class must also be compact. Otherwise it is a chain of look-alikes.

A large group can fill all its members' pairs. Those then get a pair outside it, and the steps are repeated.
"""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.randomness import hash_coordinates
from dali_imagenet.pipelines.splits.content import content_keys, first_copies
from dali_imagenet.pipelines.splits.neighbours import components, nearest_pairs
from dali_imagenet.pipelines.splits.thumbnails import (
    Thumbnails,
    outlines,
    read_thumbnails,
    thumbnail_distances,
)

_NEIGHBOURS = 4
_MAX_SEARCHES = 4
_MIN_COSINE = 0.5  # of the outlines of two near-copies
_MAX_DISTANCE = 0.12  # between two near-copies, as a part of the spread
_LIMITS_PER_DOUBLING, _DOUBLINGS = 2, 10  # the last limit is as small as a thumbnail's rounding errors
_GROWTH = 1.25  # of a group, across its gap

_MIN_SAMPLE, _MAX_SAMPLE = 8, 64  # images from which a spread is measured
_MIN_SPREAD = 1e-4
_LARGE_PART = 1 / 3  # of a class
_LONGEST_BURST = 100  # that is a whole class


class Gap(NamedTuple):
    """How clearly a group stands apart from the other images."""

    doublings: int  # of the limit
    strays: int  # images that may lie in the gap


NARROW_GAP = Gap(doublings=1, strays=3)  # misses few copies, and also joins a few percent of look-alikes
WIDE_GAP = Gap(doublings=3, strays=0)  # for where a false match is costly


def near_duplicate_groups(index: DatasetIndex, cache: Path, gap: Gap = NARROW_GAP) -> NDArray[np.int64]:
    """For each image, the number of its group, which is the id of the group's first image."""
    return groups_across([index], cache, gap)[0]


def groups_across(indexes: Sequence[DatasetIndex], cache: Path, gap: Gap) -> list[NDArray[np.int64]]:
    """Like `near_duplicate_groups`, for each of several indexes. Their images are numbered in a row."""
    keys = np.concatenate([content_keys(index, cache) for index in indexes])
    originals, original_of = np.unique(first_copies(keys), return_inverse=True)
    starts = np.cumsum([0, *map(len, indexes)])
    thumbnails, labels, first_label = [], [], 0
    for index, start, end in zip(indexes, starts, starts[1:], strict=False):
        part = index.subset(originals[(originals >= start) & (originals < end)] - start)
        thumbnails.append(read_thumbnails(part, cache))
        labels.append(np.maximum(part.labels, 0) + first_label)  # images with tags count as one class
        first_label += len(index.classes)
    joined = np.concatenate(thumbnails)
    thumbnails.clear()  # a million take 256 MB
    groups = group_thumbnails(joined, np.concatenate(labels), gap)
    return np.split(originals[groups][original_of], starts[1:-1])


def group_thumbnails(
    thumbnails: Thumbnails, labels: NDArray[np.int32], gap: Gap = NARROW_GAP
) -> NDArray[np.int64]:
    """For each thumbnail, the position of the first in its group."""
    groups, is_asked = np.arange(len(thumbnails)), np.asarray(thumbnails.any(axis=(1, 2)))
    if not is_asked.any():
        return groups
    graph, vectors = _Graph(thumbnails, labels, gap), outlines(thumbnails)
    for search in range(_MAX_SEARCHES):
        graph.add(nearest_pairs(vectors, 1 if search else _NEIGHBOURS, groups, is_asked, _MIN_COSINE))
        earlier_sizes, groups = _sizes(groups), graph.groups()
        is_asked = _sizes(groups) > np.maximum(earlier_sizes, _NEIGHBOURS)
        if not is_asked.any():
            break
    return groups


class _Graph:
    """Pairs of images that are near each other."""

    def __init__(self, thumbnails: Thumbnails, labels: NDArray[np.int32], gap: Gap) -> None:
        self._thumbnails, self._labels, self._gap = thumbnails, labels.astype(np.int64), gap
        self._pairs, self._distances = np.zeros((0, 2), np.int32), np.zeros(0, np.float32)
        # Samples are taken in an order that goes by content, so that adding a few images changes them little.
        sums = thumbnails.reshape(len(labels), -1).view(np.uint64).sum(axis=1)
        self._shuffled = np.argsort(hash_coordinates(sums))
        self._class_spreads = self._measure_classes()

    def add(self, pairs: NDArray[np.int32]) -> None:
        spreads = self._class_spreads[self._labels][pairs].min(axis=1)
        distances = thumbnail_distances(self._thumbnails, pairs) / spreads
        is_near = distances <= _MAX_DISTANCE * 2**self._gap.doublings
        self._pairs = np.vstack([self._pairs, pairs[is_near]])
        self._distances = np.append(self._distances, distances[is_near])

    def groups(self) -> NDArray[np.int64]:
        """For each image, the first image of the largest cluster around it that is a group."""
        count = len(self._labels)
        groups, is_settled = np.arange(count), np.zeros(count, bool)
        wider_sizes: deque[NDArray[np.int64]] = deque()
        for step in range(-_LIMITS_PER_DOUBLING * self._gap.doublings, _LIMITS_PER_DOUBLING * _DOUBLINGS):
            limit = _MAX_DISTANCE / 2 ** (step / _LIMITS_PER_DOUBLING)
            is_near = (self._distances <= limit) & ~is_settled[self._pairs[:, 0]]
            if not is_near.any():
                break
            clusters = components(count, self._pairs[is_near])
            sizes = _sizes(clusters)
            wider_sizes.append(sizes)
            if step >= 0:
                is_group = (sizes > 1) & (wider_sizes.popleft() <= sizes * _GROWTH + self._gap.strays)
                is_group &= ~np.isin(clusters, self._long_chains(clusters, is_group))
                groups[is_group] = clusters[is_group]
                is_settled |= is_group
        return groups

    def _measure_classes(self) -> NDArray[np.float32]:
        """Each class's spread. It is 1 for photographs, and for a class that is too small to tell."""
        sizes = np.bincount(self._labels)
        spreads = np.ones(len(sizes), np.float32)
        for members in self._samples(self._labels, sizes[self._labels] >= _MIN_SAMPLE):
            spreads[self._labels[members[0]]] = self._spread(members)
        if np.median(spreads[sizes > 0]) > 2 * _MAX_DISTANCE:
            # Beside classes of varied pictures, a small class of one picture is a burst, and not look-alikes.
            spreads[(spreads < _MAX_DISTANCE / 2) & (sizes <= _LONGEST_BURST)] = 1
        return spreads

    def _long_chains(self, clusters: NDArray[np.int64], is_asked: NDArray[np.bool_]) -> list[int]:
        """The clusters that have a large part of some class, and whose images are mostly far apart."""
        _, parts = np.unique(clusters * len(self._class_spreads) + self._labels, return_inverse=True)
        is_large = _sizes(parts) >= np.maximum(_LARGE_PART * _sizes(self._labels), _MIN_SAMPLE)
        return [
            clusters[members[0]]
            for members in self._samples(parts, is_large & is_asked)
            if self._spread(members) > 2 * _MAX_DISTANCE * self._class_spreads[self._labels[members[0]]]
        ]

    def _samples(self, numbers: NDArray[np.int64], is_asked: NDArray[np.bool_]) -> list[NDArray[np.int64]]:
        """For each number among the images that are asked for, a sample of those that have it."""
        ids = self._shuffled[is_asked[self._shuffled]]
        ids = ids[np.argsort(numbers[ids], kind="stable")]
        runs = np.split(ids, np.flatnonzero(np.diff(numbers[ids])) + 1)
        return [run[:_MAX_SAMPLE] for run in runs if len(run)]

    def _spread(self, ids: NDArray[np.int64]) -> float:
        """The distances' upper quartile. Unlike the median, it stays high if most images are a burst."""
        distances = thumbnail_distances(self._thumbnails, np.column_stack([ids, np.roll(ids, 1)]))
        return float(np.quantile(distances, 0.75).clip(_MIN_SPREAD, 1))


def _sizes(numbers: NDArray[np.integer]) -> NDArray[np.int64]:
    """For each item, how many have its number."""
    return np.bincount(numbers)[numbers]
