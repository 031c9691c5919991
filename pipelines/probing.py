"""Learning each image's size, and whether it can be read at all."""

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.decode.formats import (
    UnreadableError,
    check_pixel_count,
    decode,
    needs_pillow,
    whole_jpeg_size,
)
from dali_imagenet.pipelines.decode.reader import BadImageError, ImageReader
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.team import Team
from dali_imagenet.utils.threads import run_with_progress

_HEAD_BYTES = 4096


def probe_unknown(index: DatasetIndex, team: Team) -> dict[int, str]:
    """Fill in the sizes that are zero, each rank taking a share. Return why some stay zero."""
    shares = np.array_split(np.flatnonzero(index.sizes[:, 0] == 0), team.size)
    faults: dict[int, str] = {}
    reports = team.gather(_probe_all(index, shares[team.rank], team))
    for share, (found, their_faults) in zip(shares, reports, strict=True):
        index.sizes[share], index.needs_pillow[share] = found[:, :2], found[:, 2]
        faults |= their_faults
    return faults


def probe(reader: ImageReader, image_id: int) -> tuple[int, int, bool]:
    """Width, height, and whether it needs Pillow. All but a JPEG with a sound start and end is decoded."""
    try:
        size = whole_jpeg_size(*reader.read_ends(image_id, _HEAD_BYTES))
        if size is None:
            content = reader.read(image_id)
            size = whole_jpeg_size(content, content)  # the header may be long
            if size is None:
                height, width, _ = decode(content).shape
                return width, height, needs_pillow(content)
        check_pixel_count(size)
    except UnreadableError as error:
        raise BadImageError(image_id, reader.describe(image_id), str(error)) from None
    return *size, False


def _probe_all(index: DatasetIndex, ids: NDArray[np.int64], team: Team) -> tuple[NDArray, dict[int, str]]:
    reader, found, faults = ImageReader(index), np.zeros((len(ids), 3), np.int32), {}

    def probe_one(place: int) -> None:
        try:
            found[place] = probe(reader, ids[place])
        except BadImageError as error:
            faults[error.image_id] = error.reason

    run_with_progress(probe_one, range(len(ids)), "indexing", is_shown=team.rank == 0)
    return found, faults
