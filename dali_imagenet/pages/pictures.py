"""Pictures for a page: taken from a loader, and made small enough to fit a budget of bytes together."""

import base64
import io
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from dali_imagenet.pipelines.threads import map_with_progress

Pixels = NDArray[np.uint8]
"""Height x width x 3."""

_MAX_SIDE, _MIN_SIDE = 224, 16
_FEWEST_BYTES_PER_PIXEL = 0.15  # of a photograph, once it is encoded
_SMALL_SIDE = 64  # a smaller picture is shown enlarged, and so are its compression errors
_QUALITY, _SMALL_QUALITY = 55, 80
_SAMPLE = 48
_SHRINK = 0.93

# The heat map's colours and opacity, from cold to hot. They also differ in brightness, for any eyesight.
_HEAT = np.array([(10, 10, 40, 165), (110, 30, 140, 120), (240, 90, 40, 120), (255, 235, 90, 150)])


def largest_side(count: int, budget: int) -> int:
    """A larger side than this would not fit, so there is no need to keep more pixels."""
    side = math.isqrt(int(budget / max(count, 1) / _FEWEST_BYTES_PER_PIXEL))
    return max(min(side, _MAX_SIDE), _MIN_SIDE)


def pixels_of(images: Tensor, mean: Sequence[float], std: Sequence[float], side: int) -> list[Pixels]:
    """Undo the normalization of a loader's batch, and shrink it to at most `side`."""
    images = images.detach().float()
    if images.shape[-1] > side:
        images = functional.interpolate(images, side, mode="bilinear", antialias=True)
    gain, bias = (images.new_tensor(values).view(-1, 1, 1) for values in (std, mean))
    pixels = ((images * gain + bias) * 255).round().clamp(0, 255).to(torch.uint8)
    return list(pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous().cpu().numpy())


def with_heat(pixels: Pixels, heat: NDArray[np.float32]) -> Pixels:
    """Lay a small grid of values from 0 to 1 over the picture. It turns grey, so only heat has colour."""
    picture = Image.fromarray(pixels).convert("L")
    smooth = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BICUBIC))
    stops = np.linspace(0, 1, len(_HEAT))
    layer = np.stack([np.interp(smooth, stops, channel) for channel in _HEAT.T], axis=2).astype(np.uint8)
    return np.asarray(Image.alpha_composite(picture.convert("RGBA"), Image.fromarray(layer)).convert("RGB"))


def data_urls(pictures: Sequence[Pixels], budget: int) -> list[str]:
    """WebP at the largest common size at which all of them together take at most `budget` characters."""
    if not pictures:
        return []
    side = max(max(pixels.shape[:2]) for pixels in pictures)
    # A sample finds the size, so that the whole set is usually encoded once.
    step = len(pictures) // _SAMPLE
    for chosen in (pictures[::step], pictures) if step > 1 else (pictures,):
        allowed = budget if chosen is pictures else _SHRINK * budget * len(chosen) / len(pictures)
        while True:
            urls = list(map_with_progress(partial(_data_url, side), chosen, "pictures"))
            excess = sum(map(len, urls)) / allowed
            if excess <= 1 or side <= _MIN_SIDE:
                break
            side = max(int(side * min(excess**-0.5, _SHRINK)), _MIN_SIDE)
    return urls


def _data_url(side: int, pixels: Pixels) -> str:
    picture, file = Image.fromarray(pixels), io.BytesIO()
    quality = _SMALL_QUALITY if max(picture.size) <= _SMALL_SIDE else _QUALITY
    picture.thumbnail((side, side), Image.Resampling.LANCZOS)
    picture.save(file, "WEBP", quality=quality, method=2)  # twice as fast as the default, and 3% larger
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
