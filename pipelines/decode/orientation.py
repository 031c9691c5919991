"""EXIF orientations, and turning a photo upright without decoding more of it.

Each of the 8 orientations is a choice of three things to do to the stored image: mirror its columns, mirror
its rows, and then transpose it. The sample plan gives crop boxes in the upright image. A loader maps each box
into the stored image, decodes and resizes that as any other crop, and turns only the small result. The
mirrors cost nothing, since a resize can read in either direction.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.index import FIRST_SIDEWAYS, DatasetIndex

# For each orientation, whether the stored image's (columns, rows) are mirrored. Orientation 0 is "not known".
_MIRRORS = np.array([(0, 0), (0, 0), (1, 0), (1, 1), (0, 1), (0, 0), (0, 1), (1, 1), (1, 0)], bool)


class Crops(NamedTuple):
    """A batch as decoders see it: resize each box, mirror the result, and then transpose that."""

    ids: NDArray[np.int64]
    boxes: NDArray[np.float64]  # N x (left, top, width, height) in the decoded image
    column_flips: NDArray[np.bool_]
    row_flips: NDArray[np.bool_]
    transposes: NDArray[np.bool_]


def stored_crops(
    index: DatasetIndex, ids: NDArray[np.int64], boxes: NDArray[np.float64], flips: NDArray[np.bool_]
) -> Crops:
    """Map planned samples of `index` into the images of `index.for_decoding()`."""
    orientations = index.orientations[ids]
    if not index.turns_crops or orientations.max(initial=0) <= 1:
        never = np.zeros(len(ids), bool)
        return Crops(ids, boxes, flips, never, never)
    mirrors, transposes = _MIRRORS[orientations], orientations >= FIRST_SIDEWAYS
    is_sideways = transposes[:, None]
    sizes = np.where(is_sideways, index.sizes[ids, ::-1], index.sizes[ids])
    boxes = np.where(is_sideways, boxes[:, [1, 0, 3, 2]], boxes)
    corners, lengths = boxes[:, :2], boxes[:, 2:]
    boxes = np.hstack([np.where(mirrors, sizes - corners - lengths, corners), lengths])
    # The plan's flip mirrors the upright crop's columns, which are the rows of a sideways image.
    column_flips, row_flips = mirrors[:, 0] ^ (flips & ~transposes), mirrors[:, 1] ^ (flips & transposes)
    return Crops(ids, boxes, column_flips, row_flips, transposes)


def turned(pixels: NDArray, orientation: int) -> NDArray:
    """The upright image, given the stored one (H x W x channels) and its EXIF orientation."""
    across, down = _MIRRORS[orientation]
    pixels = pixels[:: -1 if down else 1, :: -1 if across else 1]
    return np.ascontiguousarray(pixels.swapaxes(0, 1) if orientation >= FIRST_SIDEWAYS else pixels)
