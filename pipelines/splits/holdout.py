"""Dividing one split into training and validation images, for --val-split.

Images move in groups: copies and near-copies of one picture, joined with the images that share a value of
--group-by. Most groups are a single image. The groups are put in an order that depends only on the seed and
on their names, so adding a few images moves few of the others. In that order, each group is held out if every
one of its classes still has room. If large groups leave a class far from its share, single groups then change
sides for as long as that brings the classes closer to their shares.

With tags, a group counts for many classes at once, and the common ones would fill up first. So the rarest tag
is divided first, then the images of the next that are still left, and so on. This is the iterative
stratification of Sechidis et al. (2011). A tag that cannot be on both sides is trained on.
"""

import logging
import os
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.randomness import hash_coordinates
from dali_imagenet.pipelines.splits.near_duplicates import WIDE_GAP, near_duplicate_groups
from dali_imagenet.pipelines.splits.neighbours import components
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)

_MAX_ORDERS = 20  # one order can lead to a dead end, if groups span classes
_ONE_SIDED_COST = 1000.0  # for a class that one side lacks; any other class costs less than 1
_MAX_ORDERED_GROUPS = 20_000  # over all orders; with many tags, some are one-sided in every order
_SLACK = 0.005  # the share of all images by which the validation set may be off, for its tags' sake
_TOLERATED_SHARE = 0.02  # of its images; a tag that is this near to its share starts no moves


def choose_held_out(
    index: DatasetIndex, fraction: float, seed: int, cache: Path, groups: Sequence[str] | None = None
) -> NDArray[np.bool_]:
    """Hold out about `fraction` of each class, and at least one image.

    Near-copies stay together, and so do images with the same value in `groups`, unless that is empty.
    """
    firsts, group_of = np.unique(_joined_groups(index, cache, groups), return_inverse=True)
    names = ((groups[i] if groups is not None else "") or index.path(i) for i in firsts.tolist())
    ranks = np.fromiter((xxh3_64_intdigest(os.fsencode(name), seed) for name in names), np.uint64)
    if index.is_multi_label:
        _report_groups(group_of, groups)
        return _divide_tags(index, group_of, ranks, fraction)
    _check_two_groups_in_each_class(index, group_of, groups)
    for _ in range(_MAX_ORDERS):
        division = _Division(group_of, index.labels, fraction)
        division.fill(np.argsort(ranks, kind="stable").tolist())
        if not (one_sided := division.one_sided_classes()):
            _report_groups(group_of, groups)
            return np.array(division.is_held_out)[group_of]
        ranks = hash_coordinates(ranks)
    cause = "Copies under different labels" if groups is None else "The groups of --group-by"
    advice = "Remove those copies" if groups is None else "Give --group-by smaller groups"
    raise UserError(
        f"{cause} tie the classes together, so --val-split found no way to put these on both sides: "
        f"{first_few([index.classes[label] for label in one_sided], 10)}. {advice}, or add images."
    )


def _divide_tags(
    index: DatasetIndex, group_of: NDArray[np.int64], ranks: NDArray[np.uint64], fraction: float
) -> NDArray[np.bool_]:
    if len(ranks) < 2:
        raise UserError(
            f"--val-split cannot divide {index.root}: its images are all copies of one picture, or all in "
            "one group of --group-by."
        )
    ids, labels = index.label_pairs()
    # One more class has every image, so that the whole gets its share too, and so do images with no tag.
    owners = np.append(group_of[ids], group_of)
    labels = np.append(labels, np.full(len(index), len(index.classes), np.int32))
    best: _TagDivision | None = None
    for _ in range(max(1, min(_MAX_ORDERS, _MAX_ORDERED_GROUPS // len(ranks)))):
        division = _TagDivision(owners, labels, fraction)
        division.fill(np.argsort(ranks, kind="stable").tolist())
        if best is None or len(division.one_sided_classes()) < len(best.one_sided_classes()):
            best = division
        if len(best.one_sided_classes()) == best.lonely_count:
            break
        ranks = hash_coordinates(ranks)
    assert best is not None
    if rare := [index.classes[label] for label in best.one_sided_classes()]:
        log.info("--val-split cannot put %d rare tag(s) on both sides: %s.", len(rare), first_few(rare, 10))
    return np.array(best.is_held_out)[group_of]


def extend_held_out(
    index: DatasetIndex,
    is_held_out: NDArray[np.bool_],
    is_trained: NDArray[np.bool_],
    cache: Path,
    groups: Sequence[str] | None = None,
) -> NDArray[np.bool_]:
    """Known images keep their sides. A new one is held out only if its group has a held-out image."""
    is_new = ~(is_held_out | is_trained)
    if not is_new.any():
        return is_held_out
    group_of = _joined_groups(index, cache, groups)
    return is_held_out | (is_new & np.isin(group_of, group_of[is_held_out]))


class _Division:
    """Which groups are held out, and how many images of each class that makes."""

    def __init__(self, group_of: NDArray[np.int64], labels: NDArray[np.int32], fraction: float) -> None:
        self._sizes = np.bincount(labels).tolist()
        self._wanted = [min(max(round(fraction * size), 1), size - 1) if size else 0 for size in self._sizes]
        self._taken = [0] * len(self._sizes)
        # A part is the images of one class in one group. The parts of a group are consecutive.
        owners, part_labels, counts = _parts(group_of, labels)
        # Arrays of the standard library are as quick to index as lists, in a fraction of the memory.
        self._labels, self._counts = (array("q", column.tobytes()) for column in (part_labels, counts))
        self._starts = np.searchsorted(owners, np.arange(owners[-1] + 2)).tolist()
        self.is_held_out = [False] * (len(self._starts) - 1)

    def fill(self, order: list[int]) -> None:
        for group in order:
            if all(taken <= self._wanted[label] for label, taken in self._after_move(group)):
                self._move(group)
        self._improve(order)

    def _improve(self, order: list[int]) -> None:
        has_moved = True
        while has_moved and self._taken != self._wanted:
            has_moved = False
            for group in order:
                if self._gain(group) > 1e-12:  # not a rounding error
                    self._move(group)
                    has_moved = True

    def one_sided_classes(self) -> list[int]:
        return [label for label, size in enumerate(self._sizes) if size and self._taken[label] in (0, size)]

    def _after_move(self, group: int) -> list[tuple[int, int]]:
        """Each class of the group, and its number of held-out images if the group changed sides."""
        sign = -1 if self.is_held_out[group] else 1
        parts = range(self._starts[group], self._starts[group + 1])
        return [(self._labels[i], self._taken[self._labels[i]] + sign * self._counts[i]) for i in parts]

    def _move(self, group: int) -> None:
        for label, taken in self._after_move(group):
            self._taken[label] = taken
        self.is_held_out[group] = not self.is_held_out[group]

    def _gain(self, group: int) -> float:
        changes = self._after_move(group)
        return sum(self._cost(label, self._taken[label]) - self._cost(label, new) for label, new in changes)

    def _cost(self, label: int, taken: int) -> float:
        size = self._sizes[label]
        cost = abs(taken - self._wanted[label]) / size
        return cost + _ONE_SIDED_COST if taken in (0, size) else cost


class _TagDivision(_Division):
    """`group_of` and `labels` have an entry for each tag of each image. The last class has every image."""

    def __init__(self, group_of: NDArray[np.int64], labels: NDArray[np.int32], fraction: float) -> None:
        super().__init__(group_of, labels, fraction)
        is_lonely = np.bincount(self._labels) == 1
        self.lonely_count = int(is_lonely.sum())  # the tags that only one group has
        for label in np.flatnonzero(is_lonely).tolist():
            self._wanted[label] = 0

    def fill(self, order: list[int]) -> None:
        labels, counts = np.asarray(self._labels), np.asarray(self._counts)
        owners = np.repeat(np.arange(len(order)), np.diff(self._starts))
        by_class = np.lexsort((np.argsort(order)[owners], labels))
        parts_of = np.split(by_class, np.bincount(labels).cumsum()[:-1])
        is_decided = np.zeros(len(order), bool)
        for label in np.argsort(self._sizes, kind="stable").tolist():
            parts = parts_of[label][~is_decided[owners[parts_of[label]]]]
            is_decided[owners[parts]] = True
            for group, count in zip(owners[parts].tolist(), counts[parts].tolist(), strict=True):
                if self._taken[label] + count <= self._wanted[label]:
                    self._move(group)
        is_far = np.array([self._is_far(label) for label in range(len(self._sizes))])
        may_move = np.bincount(owners, is_far[labels]) > 0
        self._improve([group for group in order if may_move[group]])

    def _is_far(self, label: int) -> bool:
        taken, wanted, size = self._taken[label], self._wanted[label], self._sizes[label]
        return taken != wanted and (taken in (0, size) or abs(taken - wanted) > _TOLERATED_SHARE * size)

    def _cost(self, label: int, taken: int) -> float:
        cost = super()._cost(label, taken)
        if label == len(self._sizes) - 1:
            # The whole outweighs all tags together. Without some slack, no single group could ever move.
            return 2 * len(self._sizes) * max(cost - _SLACK, 0)
        # A tag that is never trained on is worse than one that is never scored.
        return cost + _ONE_SIDED_COST if taken == self._sizes[label] else cost


def _parts(group_of: NDArray[np.int64], labels: NDArray[np.int32]) -> tuple[NDArray, NDArray, NDArray]:
    """The pairs of a group and a label that occur, in order, and the number of images of each pair."""
    class_count = int(labels.max()) + 1
    pairs, counts = np.unique(group_of * class_count + labels, return_counts=True)
    return pairs // class_count, pairs % class_count, counts


def _joined_groups(index: DatasetIndex, cache: Path, groups: Sequence[str] | None) -> NDArray[np.int64]:
    """For each image, the first image of its group."""
    if groups is None:
        return near_duplicate_groups(index, cache)
    # Each false match would join two whole patients or sites, and a few of them would join all.
    copies = near_duplicate_groups(index, cache, WIDE_GAP)
    first_with: dict[str, int] = {}
    mates = [first_with.setdefault(name, i) if name else i for i, name in enumerate(groups)]
    ids = np.arange(len(index))
    return components(len(index), np.column_stack([np.tile(ids, 2), np.append(copies, mates)]))


def _check_two_groups_in_each_class(
    index: DatasetIndex, group_of: NDArray[np.int64], groups: Sequence[str] | None
) -> None:
    lonely = np.flatnonzero(np.bincount(_parts(group_of, index.labels)[1]) == 1)
    if not len(lonely):
        return
    names = first_few([index.classes[label] for label in lonely], 10)
    members = np.flatnonzero(index.labels == lonely[np.bincount(index.labels)[lonely].argmax()]).tolist()
    if groups is not None and len(members) > 1 and (values := sorted({groups[i] for i in members} - {""})):
        joined = ", which share copies of a picture" if len(values) > 1 else ""
        raise UserError(
            f"--group-by leaves these classes with one group, so they cannot be both trained on and "
            f"validated: {names}. All images of {index.classes[index.labels[members[0]]]} belong to "
            f"{first_few(values)}{joined}. Give --group-by smaller groups, or remove those classes."
        )
    copies = first_few([index.path(i) for i in members])
    example = f" {copies} are copies or near-copies of one picture." if len(members) > 1 else ""
    raise UserError(
        f"--val-split needs two different images of each class, one to train on and one to validate. "
        f"These have fewer: {names}.{example} Add images, or remove those classes."
    )


def _report_groups(group_of: NDArray[np.int64], groups: Sequence[str] | None) -> None:
    sizes = np.bincount(group_of)
    if len(sizes := sizes[sizes > 1]):
        log.info(
            "--val-split keeps %d images together in %d group(s) of %s. The largest has %d.",
            sizes.sum(),
            len(sizes),
            "copies and near-copies" if groups is None else "--group-by and of near-copies",
            sizes.max(),
        )
