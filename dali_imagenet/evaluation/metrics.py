"""Metrics that need every image's prediction: calibration, and accuracy under the ReaL labels."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.assembly.labels import in_order_of
from dali_imagenet.checkpoint.layouts import TIMM
from dali_imagenet.models.imagenet import imagenet_wordnet_ids, real_labels
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.meters import balanced_accuracy, is_imbalanced

_CALIBRATION_BINS = 15
_VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})(?!\d)[^/]*$", re.IGNORECASE)

_SUSPICIOUS_GAIN = 20  # points of top-1
_MAX_CHANCE = 0.01


class Predictions(NamedTuple):
    """A row for each image, in index order."""

    ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    best: NDArray[np.int64]  # up to five classes, the likeliest first; -1 for NaN logits
    confidence: NDArray[np.float32]
    loss: NDArray[np.float32]

    @property
    def is_right(self) -> NDArray[np.bool_]:
        return self.best[:, 0] == self.labels


def calibration_bins(predictions: Predictions) -> NDArray[np.int64]:
    """Each image's bin of confidence. There are 15 of equal width, which include their upper edge."""
    edges = np.linspace(0, 1, _CALIBRATION_BINS + 1)
    return np.digitize(predictions.confidence.astype(np.float64), edges, right=True)


def calibration_error(predictions: Predictions) -> float:
    """ECE (Guo et al., 2017) as a fraction."""
    gaps: NDArray[np.float64] = predictions.is_right - predictions.confidence.astype(np.float64)
    return float(np.abs(np.bincount(calibration_bins(predictions), gaps)).sum() / len(gaps))


def real_accuracy(
    predictions: Predictions, path_of: Callable[[int], str], classes: Sequence[str]
) -> dict[str, float] | None:
    """Beyer et al. (2020): any of an image's labels is right, and images that have none are skipped.

    None unless the model knows ImageNet, and every image has the name of one of its validation images.
    """
    found = [_VALIDATION_IMAGE.search(path_of(image_id)) for image_id in predictions.ids.tolist()]
    if not all(found):
        return None
    label_of, imagenet, listed = (
        {name: n for n, name in enumerate(classes)},
        imagenet_wordnet_ids(),
        real_labels(),
    )
    numbers = [int(match[1]) for match in found if match]
    if not (label_of.keys() >= set(imagenet) and all(1 <= number <= len(listed) for number in numbers)):
        return None
    accepted = ({label_of[imagenet[label]] for label in listed[number - 1]} for number in numbers)
    rows = zip(predictions.best.tolist(), accepted, strict=True)
    hits = np.array([(best[0] in own, not own.isdisjoint(best)) for best, own in rows if own])
    if not len(hits):
        return None
    top1, top5 = (100 * hits.mean(axis=0)).tolist()
    return {"top1": top1, "top5": top5, "samples": len(hits)}


def balanced_results(predictions: Predictions) -> dict[str, float]:
    """The mean of the classes' accuracies. Empty if the classes are of much the same size."""
    if not is_imbalanced(labels := predictions.labels):
        return {}
    return {
        "balanced_top1": balanced_accuracy(np.bincount(labels, predictions.is_right), np.bincount(labels))
    }


def check_no_other_order_fits(name: object, predictions: Predictions, classes: Sequence[str]) -> None:
    """Weights that name no classes may have been trained on this set's classes alone, in any sorted order."""
    used = np.unique(predictions.labels).tolist()
    label_of = {classes[label]: label for label in used}
    orders = {
        "in sorted order": [label_of[own] for own in sorted(label_of)],
        "in timm's natural order": [label_of[own] for own in in_order_of(TIMM, sorted(label_of))],
        "sorted as text": sorted(used, key=str),  # for folders that were read as numbers
    }
    places = np.searchsorted(used, predictions.labels)
    scores = {
        kind: 100 * np.mean(predictions.best[:, 0] == np.argsort(order)[places])
        for kind, order in orders.items()
    }
    best = max(scores, key=scores.__getitem__)
    own = max(predictions.is_right.mean(), 1 / len(classes))
    is_far_better = scores[best] > 100 * own + _SUSPICIOUS_GAIN
    if is_far_better and _chance_of_score(scores[best] / 100, own, len(places)) < _MAX_CHANCE:
        raise UserError(
            f"With its own classes {best}, {name} would score {scores[best]:.2f}, far more than as it was "
            "read. The weights name no classes, so list their names in a file, in the order of the outputs, "
            "and give it to --class-map."
        )


def _chance_of_score(score: float, accuracy: float, count: int) -> float:
    """Chernoff's bound on the chance that a model of this accuracy scores so high on `count` images."""
    right = (accuracy / score) ** score
    wrong = ((1 - accuracy) / (1 - score)) ** (1 - score) if score < 1 else 1.0
    return float((right * wrong) ** count)
