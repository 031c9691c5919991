"""Decoding no more of a JPEG than a crop needs."""

import struct
from typing import NamedTuple

import numpy as np

from dali_imagenet.pipelines.reader import Pixels

try:
    import simplejpeg
except ImportError:  # Pillow then decodes everything, to the same pixels
    simplejpeg = None

_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME, _RESTART_INTERVAL, _SCAN = (0xC0, 0xC1), 0xC2, 0xDD, 0xDA
_ROWS_BELOW_THE_CUT = "extraneous bytes before marker 0xd9"


class JpegHeader(NamedTuple):
    size: tuple[int, int]
    height_offset: int | None  # where the height is written, if the rows can be cut off by lowering it


def read_header(content: bytes | memoryview) -> JpegHeader | None:
    """None unless it is an ordinary 8-bit grey or colour JPEG."""
    if content[:2] != b"\xff\xd8":
        return None
    offset, size, height_offset, restarts = 2, None, None, False
    try:
        while content[offset] == 0xFF:
            marker, length = struct.unpack_from(">BH", content, offset + 1)
            if marker == _SCAN:
                return size and JpegHeader(size, None if restarts else height_offset)
            if marker in _SEQUENTIAL_FRAMES or marker == _PROGRESSIVE_FRAME:
                bits, height, width, channels = struct.unpack_from(">BHHB", content, offset + 4)
                size = (width, height) if bits == 8 and channels in (1, 3) else None
                height_offset = offset + 5 if marker in _SEQUENTIAL_FRAMES else None
            restarts |= marker == _RESTART_INTERVAL
            offset += 2 + length
    except (IndexError, struct.error):
        pass
    return None


def decode_top(content: bytes | memoryview, size: tuple[int, int], rows: int, shrink: int) -> Pixels | None:
    """At least the first `rows` rows, at 1/`shrink` of the scale. None if it has to be left to Pillow.

    libjpeg's Python bindings have no region decoding. But a sequential JPEG whose header gives a lower
    height is decoded that far, and the decoder then only warns of the bytes that are left over.
    """
    header = read_header(content)
    if simplejpeg is None or header is None or header.size != size:
        return None
    width, height = size
    source: bytes | memoryview | bytearray = content
    if header.height_offset is not None and rows < height:
        source, height = bytearray(content), rows
        struct.pack_into(">H", source, header.height_offset, height)
    pixels = np.empty((-(-height // shrink), -(-width // shrink), 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(source, min_height=pixels.shape[0], min_width=pixels.shape[1], buffer=pixels)
    except ValueError as error:
        if source is content or _ROWS_BELOW_THE_CUT not in str(error):
            return None
    return pixels
