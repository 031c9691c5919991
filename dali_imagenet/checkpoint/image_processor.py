"""The preprocessing of a transformers model, found by measuring its image processor.

Each family's processor gives its own meaning to fields such as `size`, and some do more than their fields
say. So it is run on a few drawn images instead. Black and white give the mean and the deviation, and red the
order of the channels. A ramp of grey gives the resize: the slope that is left says how far each side shrank.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dali_imagenet.checkpoint.transformers_config import quiet_transformers
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.preprocessing import INTERPOLATIONS

_WIDTH, _HEIGHT = 600, 900
_RISE_ACROSS, _RISE_DOWN = 113, 139  # in grey levels. Primes, so that rounding errors form no pattern.


class Measured(NamedTuple):
    mean: list[float]  # in RGB order
    std: list[float]
    is_bgr: bool
    crop_size: int
    validation: dict[str, Any]  # as in Preprocessing; empty if that cannot express the resize


def measure_processor(folder: Path, origin: str) -> Measured:
    from transformers import AutoImageProcessor

    def processed(image: Image.Image) -> np.ndarray:
        return processor(images=image, return_tensors="pt")["pixel_values"][0].double().numpy()

    try:
        with quiet_transformers():
            processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            black, white, red = (
                processed(Image.new("RGB", (_WIDTH, _HEIGHT), colour)).mean((1, 2))
                for colour in ("black", "white", "red")
            )
            ramp = processed(_ramp())
    except Exception as error:  # each processor raises its own
        raise UserError(
            f"The image processor of {origin} cannot be used: {first_line(error).removesuffix('.')}."
        ) from error
    std = 1 / (white - black)
    mean = -black * std
    is_bgr = len(red) == 3 and bool(red[0] < (black[0] + white[0]) / 2)
    order = [0, 0, 0] if len(red) == 1 else [2, 1, 0] if is_bgr else [0, 1, 2]
    validation = _resize((ramp[0] * std[0] + mean[0]) * 255)
    interpolation = Image.Resampling(getattr(processor, "resample", None) or 0).name.lower()
    if validation:
        validation["interpolation"] = interpolation
    return Measured(
        _rounded(mean[order]),
        _rounded(std[order]),
        is_bgr,
        min(ramp.shape[1:]),
        validation if interpolation in INTERPOLATIONS else {},
    )


def _ramp() -> Image.Image:
    y, x = np.mgrid[:_HEIGHT, :_WIDTH] + 0.5
    levels = _RISE_ACROSS * x / _WIDTH + _RISE_DOWN * y / _HEIGHT
    return Image.fromarray(np.rint(levels).astype(np.uint8)).convert("RGB")


def _resize(levels: np.ndarray) -> dict[str, Any]:
    """`levels` is what has become of the ramp."""
    crop = len(levels)
    if levels.shape != (crop, crop) or crop < 8:
        return {}
    inner = levels[2:-2, 2:-2]  # a filter bends the ramp at the image's edges
    y, x = np.indices(inner.shape).reshape(2, -1)
    (across, down, _), *_ = np.linalg.lstsq(np.stack([x, y, np.ones_like(x)], 1), inner.ravel(), rcond=None)
    if min(across, down) <= 0:
        return {}
    width, height = _RISE_ACROSS / across, _RISE_DOWN / down
    size = round(width)
    # transformers rounds the crop's offset down, where torchvision rounds it to even.
    for mode, longer_side in (("squash", size), ("center-floor", size * _HEIGHT // _WIDTH)):
        if abs(height - longer_side) < 1 and size >= crop:
            return {"crop_size": crop, "val_size": size, "crop_mode": mode}
    return {}


def _rounded(values: np.ndarray) -> list[float]:
    """To the digits that float32 leaves. Adding 0 turns -0.0 into 0.0."""
    return [round(float(value), 6) + 0.0 for value in values]
