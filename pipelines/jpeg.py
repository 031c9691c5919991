"""Decoding no more of a JPEG than a crop needs."""

import struct

import numpy as np

from dali_imagenet.pipelines.decode.formats import Content, Pixels, read_jpeg_header

try:
    import simplejpeg
except ImportError:  # Pillow then decodes everything, to the same pixels
    simplejpeg = None

_ROWS_BELOW_THE_CUT = "extraneous bytes before marker 0xd9"


def decode_top(content: Content, size: tuple[int, int], rows: int, shrink: int) -> Pixels | None:
    """At least the first `rows` rows, at 1/`shrink` of the scale. None if it has to be left to Pillow.

    libjpeg's Python bindings have no region decoding. But a sequential JPEG whose header gives a lower
    height is decoded that far, and the decoder then only warns of the bytes that are left over.
    """
    header = read_jpeg_header(content)
    if simplejpeg is None or header is None or header.size != size:
        return None
    width, height = size
    source: Content | bytearray = content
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
