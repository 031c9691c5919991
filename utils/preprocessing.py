"""The preprocessing settings that a model expects and a loader applies."""

from dataclasses import dataclass

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PIXEL_MEAN, PIXEL_STD = (0, 0, 0), (1 / 255,) * 3  # normalizing with these leaves pixels in 0..255
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)


@dataclass(frozen=True)
class Preprocessing:
    crop_size: int = 224
    val_size: int = 256
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
