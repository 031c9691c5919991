"""All that `predict` does to an image, as values and as sentences, for a reader who lacks this project."""

from collections.abc import Mapping
from typing import Any

from dali_imagenet.pipelines.decode.transparency import BACKGROUNDS, MAX_HIDDEN_SHARE, MIN_CONTRAST
from dali_imagenet.pipelines.index import UNSCALED
from dali_imagenet.utils.preprocessing import UNSCALED_CROP

_SHORTER_SIDE = "Resize the shorter side to {size} px, and the longer one in proportion, rounded down"
_RESIZES = {
    "center": _SHORTER_SIDE,
    "center-floor": _SHORTER_SIDE,
    "squash": "Resize both sides to {size} px",
    "border": "Resize the longer side to {size} px, and the shorter one in proportion, and rounded",
}


def describe_preprocessing(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are a run's, with its preprocessing resolved."""
    pixel_range = settings["pixel_range"]
    values = {
        "exif_rotate": True,  # whether a run turned its photos was a matter of its dataset
        "pixel_range": None if pixel_range == list(UNSCALED) else pixel_range,
        "transparency": settings["transparency"],
        "resize_shorter_side": settings["val_size"],
        "center_crop": settings["val_crop_size"] or settings["crop_size"],
        **{name: settings[name] for name in ("crop_mode", "interpolation", "mean", "std")},
        "flip_average": settings["val_flip"],
    }
    return {**values, "steps": [*_colour_steps(values), *_size_steps(values), *_tensor_steps(values)]}


def _colour_steps(values: Mapping[str, Any]) -> list[str]:
    steps = ["Turn the image upright, as its EXIF orientation says."]
    if values["pixel_range"]:
        low, high = values["pixel_range"]
        steps.append(
            f"If it is 16-bit or float, scale it so that {low:g} is 0 and {high:g} is 255, and clip it."
        )
    if values["transparency"] == "drop":
        return [*steps, "Convert it to RGB, dropping any alpha channel."]
    return [
        *steps,
        "Convert it to RGB. If it is partly transparent, blend it with a grey level: the first of "
        f"{', '.join(map(str, BACKGROUNDS))} that hides at most {MAX_HIDDEN_SHARE:.0%} of its pixels, "
        "weighted by alpha, or else the one that hides least. A level hides a pixel whose channels all "
        f"differ from it by less than {MIN_CONTRAST}.",
    ]


def _size_steps(values: Mapping[str, Any]) -> list[str]:
    mode, crop = values["crop_mode"], values["center_crop"]
    resampling = f"with Pillow's {values['interpolation']} filter"
    if mode == "unscaled":
        return [
            f"Take the central square of at most {UNSCALED_CROP} px, and resize it to {crop} px {resampling}."
        ]
    rounding = "down" if mode == "center-floor" else "to the nearest, and a half to even"
    padding = " Pad a side that is too short with the mean colour." if mode == "border" else ""
    return [
        f"{_RESIZES[mode].format(size=values['resize_shorter_side'])}, {resampling}.",
        f"Crop the central {crop} x {crop} px. Round each offset, (side - {crop}) / 2, {rounding}.{padding}",
    ]


def _tensor_steps(values: Mapping[str, Any]) -> list[str]:
    return [
        f"Divide by 255, subtract the mean {list(values['mean'])}, and divide by {list(values['std'])}.",
        "Stack the images as float32, N x channels x height x width.",
    ]
