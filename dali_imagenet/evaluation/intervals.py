"""95% intervals: how far a score might move on another sample of as many images."""

import math

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pages.report import Interval

_Z = 1.959964


def proportion_interval(share: float, count: float) -> Interval:
    """Wilson's interval, which stays useful for a few images, and for a share of 0 or 1."""
    weight = _Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Interval(share, max(centre - radius, 0.0), min(centre + radius, 1.0))


def mean_interval(mean: float, values: NDArray[np.floating], count: float) -> Interval:
    """The normal interval of a mean that cannot be negative. `count` of the values are independent."""
    if count < 2 or not np.isfinite(values).all():
        return Interval(mean, 0.0, math.inf)
    radius = _Z * float(values.std(ddof=1, dtype=np.float64)) / math.sqrt(count)
    return Interval(mean, max(mean - radius, 0.0), mean + radius)


def balanced_interval(shares: NDArray[np.floating], counts: NDArray[np.floating]) -> Interval:
    """For the mean of the classes' accuracies.

    Two right and two wrong images are shared out among the classes, as by Price and Bonett (2004). Without
    them, a class that is all right or all wrong would seem to be known exactly.
    """
    added = 2 / len(counts)
    adjusted = (shares * counts + added) / (counts + 2 * added)
    radius = _Z * math.sqrt(np.sum(adjusted * (1 - adjusted) / (counts + 2 * added))) / len(counts)
    mean, centre = float(shares.mean()), float(adjusted.mean())
    return Interval(mean, max(min(centre - radius, mean), 0.0), min(max(centre + radius, mean), 1.0))
