"""ROC and OSCR curves, and the scores of known and unknown images."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.openset.metrics import Curves
from dali_imagenet.utils.files import replacing

# `threshold` ranks as softmax does.
_SCORES = {
    "softmax": "log-odds of the top class",
    "openmax": "log-odds of being known",
    "max_logit": "top logit",
    "energy": "log-sum-exp",
}


def draw_open_set(
    scores: Mapping[str, NDArray], curves: Mapping[str, Curves | None], is_known: NDArray, path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 8), layout="constrained")
    panels = figure.subplot_mosaic([["ROC", "ROC", "OSCR", "OSCR"], list(_SCORES)], height_ratios=[3, 2])
    for name, meaning in _SCORES.items():
        if (own := curves[name]) is not None:
            panels["ROC"].plot(own.false_positives, own.true_positives, label=name)
            panels["OSCR"].plot(own.false_positives, own.correct, label=name)
        is_finite = np.isfinite(scores[name])
        bins = np.histogram_bin_edges(scores[name][is_finite], 40).tolist()
        for kind, chosen in (("known", is_known & is_finite), ("unknown", ~is_known & is_finite)):
            colour = "dimgrey" if kind == "known" else "crimson"
            panels[name].hist(scores[name][chosen], bins, alpha=0.55, color=colour, label=kind)
        panels[name].set(title=name, xlabel=meaning)
    panels["softmax"].set(ylabel="images")
    panels["softmax"].legend()
    for title, meaning in (("ROC", "known images accepted"), ("OSCR", "known images accepted and right")):
        panels[title].set(
            title=title, xlabel="unknown images accepted", ylabel=meaning, xlim=(0, 1), ylim=(0, 1.01)
        )
        panels[title].grid(alpha=0.3)
        if panels[title].lines:
            panels[title].legend(loc="lower right")
        else:
            panels[title].text(0.5, 0.5, "needs known and unknown images", ha="center")
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png")
