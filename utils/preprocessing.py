"""The preprocessing settings that a model expects and a loader applies."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PIXEL_MEAN, PIXEL_STD = (0, 0, 0), (1 / 255,) * 3  # normalizing with these leaves pixels in 0..255
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
CROP_MODES = ("center", "center-floor", "squash", "border", "unscaled")
UNSCALED_CROP = 224  # ImageNet-C's corruptions are made for this size, and resizing would weaken them
CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)


@dataclass(frozen=True)
class Preprocessing:
    crop_size: int = 224
    val_size: int = 256
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop_mode: str = "center"
    crop_fraction: float | None = field(default=None, compare=False)  # timm's crop_pct, where it is known

    def val_size_for(self, crop: int) -> int:
        """The resize that goes with another crop size."""
        if self.crop_fraction:
            return max(crop, math.floor(crop / self.crop_fraction))
        return round(crop * self.val_size / self.crop_size)

    def settings(self) -> dict[str, Any]:
        """The fields that Config has too."""
        return {name: value for name, value in asdict(self).items() if name != "crop_fraction"}
