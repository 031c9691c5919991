"""What a loader is asked to deliver, whichever backend makes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import IMAGENET_MEAN, IMAGENET_STD, INTERPOLATIONS


@dataclass(frozen=True)
class Output:
    crop: int
    interpolation: str = "bilinear"
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS:
            raise UserError(
                f"Unknown interpolation {self.interpolation!r}. Use one of {', '.join(INTERPOLATIONS)}."
            )
        if self.crop < 1:
            raise UserError(f"The crop size must be at least 1, not {self.crop}.")

    @property
    def half(self) -> bool:
        return self.dtype == torch.float16

    def as_pixels(self) -> Self:
        """uint8, and not normalised."""
        return replace(self, mean=(0, 0, 0), std=(1 / 255,) * 3, dtype=torch.uint8)

    def gain_and_bias(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """For each channel: a uint8 value times the first, plus the second, is the normalised value."""
        mean, std = (np.broadcast_to(values, 3) for values in (self.mean, self.std))
        return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)
