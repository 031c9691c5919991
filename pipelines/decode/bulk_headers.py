"""The sizes in a batch's headers, without the GIL.

A decoder that is given another size than the indexed one would crop the wrong box, or crash.
"""

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.decode.compiled import compiled, inlined

Bytes = NDArray[np.uint8]

OTHER, JPEG, PNG = range(3)

_FIRST_FRAME, _LAST_FRAME, _SCAN = 0xC0, 0xC2, 0xDA


@compiled
def identify_each(memory: Bytes, spans: NDArray[np.int64], sizes: NDArray[np.int32], kinds: Bytes) -> None:
    """Set each image's kind. It is OTHER unless the header has the (width, height) in `sizes`."""
    for row in range(len(spans)):
        content, size = memory[spans[row, 0] : spans[row, 1]], (sizes[row, 0], sizes[row, 1])
        kinds[row] = JPEG if _jpeg_size(content) == size else PNG if _png_size(content) == size else OTHER


@inlined
def _jpeg_size(content: Bytes) -> tuple[int, int]:
    """As `formats.intact_jpeg_size`, with -1 for None."""
    size, at = (-1, -1), 2
    if (
        len(content) < 4
        or _number(content, 0, 2) != 0xFFD8
        or _number(content, len(content) - 2, 2) != 0xFFD9
    ):
        return size
    while at + 4 <= len(content) and content[at] == 0xFF:
        if content[at + 1] == _SCAN:
            return size
        if _FIRST_FRAME <= content[at + 1] <= _LAST_FRAME and at + 10 <= len(content):
            is_ordinary = content[at + 4] == 8 and content[at + 9] in (1, 3)  # its bits and channels
            size = (_number(content, at + 7, 2), _number(content, at + 5, 2)) if is_ordinary else (-1, -1)
        at += 2 + _number(content, at + 2, 2)
    return -1, -1


@inlined
def _png_size(content: Bytes) -> tuple[int, int]:
    if len(content) < 24 or _number(content, 0, 4) != 0x89504E47:  # "\x89PNG"
        return -1, -1
    return _number(content, 16, 4), _number(content, 20, 4)


@inlined
def _number(content: Bytes, at: int, length: int) -> int:
    """Big-endian."""
    value = 0
    for i in range(at, at + length):
        value = 256 * value + np.int64(content[i])  # type: ignore[assignment]
    return value
