"""The measures of images that have several labels, or tags. They equal scikit-learn's.

A class's average precision (AP) is the mean, over its positive images, of the precision among all images that
are at least as likely. So tied images count together, and their order cannot matter. A class with no positive
image has no AP and no recall, and is left out of mAP and of macro F1.

An image gets a tag if its probability is above the class's threshold. A tuned threshold lies in the middle of
the gap that gives the best F1.

Classes are measured one at a time, so the only large array is that of the logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from dali_imagenet.checkpoint.schema import DEFAULT_THRESHOLD

Floats = NDArray[np.float64]


def tag_probabilities(logits: NDArray[np.floating]) -> Floats:
    """In float64, since float32 would round all logits above 17 to one probability."""
    return expit(logits, dtype=np.float64)


class TagBatch(NamedTuple):
    ids: NDArray[np.int64]
    logits: NDArray[np.float32]  # images x classes
    tags: NDArray[np.int64]  # a row for each tag: the image's id, and the class


@dataclass(frozen=True)
class TagPredictions:
    """The images are in index order, and an image's row is its place in that order."""

    ids: NDArray[np.int64]
    logits: NDArray[np.float32]  # classes x images
    positives: list[NDArray[np.int64]]  # for each class, the rows that have it

    @classmethod
    def joined(cls, batches: list[TagBatch]) -> Self:
        """It empties `batches` as it goes."""
        ids, classes = np.sort(np.concatenate([batch.ids for batch in batches])), batches[0].logits.shape[1]
        tags = np.concatenate([batch.tags for batch in batches])
        tags = tags[np.lexsort(tags.T)]
        starts = np.searchsorted(tags[:, 1], np.arange(1, classes))
        logits = np.empty((classes, len(ids)), np.float32)
        while batches:
            batch = batches.pop()
            logits[:, np.searchsorted(ids, batch.ids)] = batch.logits.T
        return cls(ids, logits, np.split(np.searchsorted(ids, tags[:, 0]), starts))

    def by_class(self) -> Iterator[tuple[Floats, NDArray[np.int64]]]:
        """Each class's probability for every image, with its positive rows."""
        return zip(map(tag_probabilities, self.logits), self.positives, strict=True)

    def count_not_finite(self) -> int:
        """How many images have a NaN or infinite logit."""
        return int(np.count_nonzero(~np.isfinite(self.logits.sum(axis=0, dtype=np.float64))))


@dataclass(frozen=True)
class ClassScores:
    """Each array has a value for each class. Scores are in percent."""

    images: NDArray[np.int64]  # that have the tag
    given: NDArray[np.int64]  # images that the model gives it to
    right: NDArray[np.int64]  # both
    ap: Floats  # NaN without images
    thresholds: Floats  # of those counts
    tuned: Floats  # the thresholds that would give the best F1

    @property
    def precision(self) -> Floats:
        """0 for a tag that is never given, as in scikit-learn."""
        return 100 * self.right / self.given.clip(1)

    @property
    def recall(self) -> Floats:
        return np.where(self.images, 100 * self.right / self.images.clip(1), np.nan)

    @property
    def f1(self) -> Floats:
        return np.where(self.images, 200 * self.right / (self.images + self.given).clip(1), np.nan)

    def figures(self) -> dict[str, float]:
        """Micro F1 pools all tags, so it also counts those given for a class that has no image."""
        has_images = self.images > 0
        if not has_images.any():
            return dict.fromkeys(("map", "micro_f1", "macro_f1"), float("nan"))
        return {
            "map": float(self.ap[has_images].mean()),
            "micro_f1": float(200 * self.right.sum() / (self.images.sum() + self.given.sum())),
            "macro_f1": float(self.f1[has_images].mean()),
        }

    def rows(self) -> list[dict[str, float | None]]:
        """Each class's figures as plain values, with None for those that it does not have."""
        columns = {name: getattr(self, name) for name in ("images", "ap", "precision", "recall", "f1")}
        return [
            {name: None if np.isnan(value) else value for name, value in zip(columns, row, strict=True)}
            for row in zip(*(column.tolist() for column in columns.values()), strict=True)
        ]


def score_tags(predictions: TagPredictions, thresholds: Sequence[float] | None = None) -> ClassScores:
    """Without `thresholds`, a tag is given if it is more likely than not."""
    thresholds = thresholds or [DEFAULT_THRESHOLD] * len(predictions.logits)
    rows = []
    for (probabilities, positives), threshold in zip(predictions.by_class(), thresholds, strict=True):
        everything, positive = np.sort(probabilities), np.sort(probabilities[positives])
        given, right = np.count_nonzero(everything > threshold), np.count_nonzero(positive > threshold)
        ap, tuned = _ap_and_best_threshold(everything, positive)
        rows.append((len(positive), given, right, ap, threshold, tuned))
    return ClassScores(*map(np.array, zip(*rows, strict=True)))


def _ap_and_best_threshold(everything: Floats, positive: Floats) -> tuple[float, float]:
    """The probabilities of all images and of the positive ones, both ascending, with any NaN last."""
    if not len(positive) or np.isnan(everything[-1]):
        return np.nan, DEFAULT_THRESHOLD
    # For each positive image: how many images, and how many positive ones, are at least as likely.
    below = np.searchsorted(everything, positive)
    given, right = len(everything) - below, len(positive) - np.searchsorted(positive, positive)
    ap = 100 * float(np.mean(right / given))
    best = np.argmax(right / (given + len(positive)))
    if below[best] == 0:  # giving every image the tag is best, so there is no gap to choose
        return ap, DEFAULT_THRESHOLD
    low, high = everything[below[best] - 1 : below[best] + 1].tolist()
    middle = (low + high) / 2
    return ap, middle if middle < high else low  # two neighbouring floats have no middle
