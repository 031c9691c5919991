"""Which part of each image its crop needs."""

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.utils.preprocessing import FILTER_RADII

CHROMA_MARGIN = 2  # if a JPEG's chroma is subsampled, a pixel's is blended with its neighbours'


def needed_regions(
    boxes: NDArray[np.float64], crop: int, interpolation: str, confined: bool, margin: int = 0
) -> NDArray[np.int64]:
    """The (left, top, right, bottom) of the pixels that resizing each box reads, and `margin` more.

    If `confined`, the resize filter reads nothing outside the box.
    """
    corners, lengths = boxes[:, :2], boxes[:, 2:]
    radius = FILTER_RADII.get(interpolation, 0)
    reach = margin + (0 if confined else radius * np.maximum(lengths / crop, 1) + 1)
    return np.hstack([np.floor(corners - reach), np.ceil(corners + lengths + reach)]).astype(np.int64)
