"""Putting a transparent image on a background.

The background is white, as in most viewers. But white ink would vanish on it, so an image with much light
ink gets black, and one with much light and much dark ink gets grey.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

BACKGROUNDS = (255, 0, 128)  # in order of preference
MIN_CONTRAST = 104  # ink that is closer to the background than this, in every channel, is hard to see
MAX_HIDDEN_SHARE = 0.25
_MAX_SAMPLES = 2**16


def on_background(colours: NDArray[np.uint8], alpha: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Blend H x W x RGB with a background, by an H x W alpha channel."""
    # Some programs write an alpha channel that they do not use as zeros.
    if alpha.min() == 255 or alpha.max() == 0:
        return np.ascontiguousarray(colours)
    sheet = Image.new("RGB", alpha.shape[::-1], (_background(colours, alpha),) * 3)
    sheet.paste(Image.fromarray(colours), mask=Image.fromarray(alpha))
    return np.asarray(sheet)


def _background(colours: NDArray[np.uint8], alpha: NDArray[np.uint8]) -> int:
    inked = np.flatnonzero(alpha)
    places = np.unravel_index(inked[:: len(inked) // _MAX_SAMPLES | 1], alpha.shape)
    ink, weights = colours[places].astype(np.int16), alpha[places]
    hidden = {}
    for level in BACKGROUNDS:
        is_hidden = np.abs(ink - level).max(axis=1) < MIN_CONTRAST
        hidden[level] = weights[is_hidden].sum() / weights.sum()
        if hidden[level] <= MAX_HIDDEN_SHARE:
            return level
    return min(hidden, key=hidden.__getitem__)
