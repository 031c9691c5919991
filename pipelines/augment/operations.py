"""The operations of RandAugment and TrivialAugment, as Pillow does them, for a batch on any device.

Images are uint8, N x RGB x H x W, and each has its own amount. torchvision's functions take one for all.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2 import functional as vision

Operation = Callable[[Tensor, Tensor], Tensor]
"""Of the images, and their amounts as N x 1 x 1 x 1."""


Matrix = Callable[[Tensor, int], Sequence[Tensor | float]]
"""Of the amounts and the image's side. See `_moved`."""


def _rotation(degrees: Tensor, side: int) -> tuple[Tensor, ...]:
    cos, sin, middle = degrees.deg2rad().cos(), degrees.deg2rad().sin(), side / 2
    return cos, -sin, middle * (1 - cos + sin), sin, cos, middle * (1 - sin - cos)


MATRICES: dict[str, Matrix] = {
    "shear_x": lambda slope, _: (1, slope, 0, 0, 1, 0),
    "shear_y": lambda slope, _: (1, 0, 0, slope, 1, 0),
    "translate_x": lambda pixels, _: (1, 0, pixels, 0, 1, 0),
    "translate_y": lambda pixels, _: (1, 0, 0, 0, 1, pixels),
    "rotate": _rotation,
}


def operations(fill: Tensor) -> dict[str, Operation]:
    """`fill` (RGB x 1 x 1) is for the places that a moved image leaves empty."""

    def moving(matrix: Matrix) -> Operation:
        return lambda images, amounts: _moved(images, matrix(amounts[:, 0], images.shape[-1]), fill)

    return {
        **{name: moving(matrix) for name, matrix in MATRICES.items()},
        "brightness": lambda images, more: _away_from(0, images, more),
        "color": lambda images, more: _away_from(_grey(images), images, more),
        "contrast": lambda images, more: _away_from(_grey(images).mean((2, 3), True).round(), images, more),
        "sharpness": lambda images, more: _away_from(_smooth(images), images, more),
        "posterize": lambda images, bits: images & (256 - 2 ** (8 - bits)).round().to(torch.uint8),
        "solarize": lambda images, threshold: torch.where(images >= threshold, ~images, images),
        "solarize_add": lambda images, more: torch.where(images < 128, images + more.to(torch.uint8), images),
        "autocontrast": lambda images, _: vision.autocontrast(images),
        "equalize": lambda images, _: vision.equalize(images),
        "invert": lambda images, _: ~images,
    }


def _moved(images: Tensor, matrix: Sequence[Tensor | float], fill: Tensor) -> Tensor:
    """The pixel at (x, y) of a square image comes from (ax + by + c, dx + ey + f)."""
    a, b, c, d, e, f = matrix
    side = images.shape[-1]
    x = torch.arange(0.5, side, device=images.device)
    sources = torch.stack(torch.broadcast_tensors(a * x + b * x[:, None] + c, d * x + e * x[:, None] + f), -1)
    moved = functional.grid_sample(images.float(), sources * (2 / side) - 1, "bilinear", "border", False)
    is_inside = ((sources >= 0) & (sources < side)).all(-1)[:, None]
    return torch.where(is_inside, moved.round_(), fill).to(torch.uint8)


def _away_from(plain: Tensor | float, images: Tensor, more: Tensor) -> Tensor:
    values = images.float()
    return values.addcmul(values - plain, more).clamp_(0, 255).to(torch.uint8)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.float().split(1, dim=1)
    return (0.299 * red + 0.587 * green + 0.114 * blue).round_()


def _smooth(images: Tensor) -> Tensor:
    """A 3 x 3 mean in which the centre counts five times. The border stays."""
    values = images.float()
    if min(values.shape[2:]) >= 3:
        inner = values[..., 1:-1, 1:-1]
        inner.copy_(((functional.avg_pool2d(values, 3, 1, divisor_override=1) + 4 * inner) / 13).round_())
    return values
