"""A method's figures over all images. Known images are the positives."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_TRUE_POSITIVE_RATE = 0.95


class Curves(NamedTuple):
    """As the threshold falls, the shares accepted: of unknown images, known ones, and known and right."""

    false_positives: NDArray
    true_positives: NDArray
    correct: NDArray


def curves_of(labels: NDArray, best_known: NDArray, scores: NDArray, unknown: int) -> Curves | None:
    """None unless there are images of both kinds."""
    is_known = labels != unknown
    if is_known.all() or not is_known.any():
        return None
    order = np.argsort(-scores, kind="stable")
    ends_a_tie = np.append(scores[order][1:] != scores[order][:-1], True)

    def rate(counted: NDArray, among: NDArray) -> NDArray:
        return np.append(0, np.cumsum(counted[order])[ends_a_tie]) / among.sum()

    return Curves(rate(~is_known, ~is_known), rate(is_known, is_known), rate(best_known == labels, is_known))


def figures_of(labels: NDArray, predictions: NDArray, curves: Curves | None) -> dict[str, float | None]:
    """F1 is over the labels that occur or are predicted, with unknown as one more class."""
    names, codes = np.unique(np.concatenate([labels, predictions]), return_inverse=True)
    true, predicted = np.split(codes, 2)
    hits, support, claims = (
        np.bincount(c, minlength=len(names)) for c in (true[true == predicted], true, predicted)
    )
    f1, accuracy = 2 * hits / (support + claims), float(hits.sum() / len(labels))
    figures: dict[str, float | None] = {
        **dict.fromkeys(("accuracy", "f1_micro"), accuracy),
        "f1_macro": float(f1.mean()),
        "f1_weighted": float(np.average(f1, weights=support)),
        **dict.fromkeys(("auroc", "fpr_at_95_tpr", "oscr")),
    }
    if curves is not None:
        false, found, correct = curves
        figures["auroc"], figures["oscr"] = (
            float(np.diff(false) @ (y[1:] + y[:-1]) / 2) for y in (found, correct)
        )
        figures["fpr_at_95_tpr"] = float(false[np.searchsorted(found, _TRUE_POSITIVE_RATE)])
    return figures
