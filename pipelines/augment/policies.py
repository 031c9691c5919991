"""Which operation each image gets, and how much of it, from uniform draws."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Values = NDArray[np.float64]
Amounts = Mapping[str, Callable[[Values, Values], Values]]
"""For each operation: from a strength between 0 and 1, and a sign."""
Choice = tuple[str, NDArray[np.int64], Values]
"""An operation, the images that get it, and their amounts."""

DRAWS = 5  # for one operation on one image
_ENHANCEMENTS = ("brightness", "color", "contrast", "sharpness")
_TRIVIAL_BINS = 31
_MAGNITUDE_DEVIATION = 0.5


class Edits(NamedTuple):
    """All that is to be done to a batch, in this order."""

    shifts: NDArray[np.int64] | None  # N x (right, down) of each image's window; beyond the image it is black
    rounds: list[list[Choice]]  # in a round, an image gets one operation at most
    fill: NDArray[np.float32]  # RGB, for the places that a moved image leaves empty
    erased: NDArray[np.int64]  # N x (left, top, right, bottom), mostly empty


def _signed(most: float) -> Callable[[Values, Values], Values]:
    return lambda strength, sign: most * strength * sign


def _bin(first: float, last: float, strength: Values) -> Values:
    """From torchvision's float32 table, whose rounding decides whole pixels and levels."""
    table = torch.linspace(first, last, _TRIVIAL_BINS).double().numpy()
    return table[np.rint(strength * (_TRIVIAL_BINS - 1)).astype(np.int64)]


TRIVIAL_AMOUNTS: Amounts = {
    **dict.fromkeys(("identity", "autocontrast", "equalize"), _signed(0)),
    **dict.fromkeys(("shear_x", "shear_y", *_ENHANCEMENTS), _signed(0.99)),
    **dict.fromkeys(
        ("translate_x", "translate_y"), lambda strength, sign: np.floor(_bin(0, 32, strength)) * sign
    ),
    "rotate": _signed(135),
    "posterize": lambda strength, _: np.rint(8 - 6 * strength),
    "solarize": lambda strength, _: np.ceil(255 * _bin(1, 0, strength)),
}


def rand_amounts(side: int) -> Amounts:
    return {
        **dict.fromkeys(("autocontrast", "equalize", "invert"), _signed(0)),
        **dict.fromkeys(("shear_x", "shear_y"), _signed(0.3)),
        **dict.fromkeys(("translate_x", "translate_y"), _signed(0.45 * side)),
        **dict.fromkeys(_ENHANCEMENTS, _signed(0.9)),
        "rotate": _signed(30),
        "posterize": lambda strength, _: 4 - np.floor(4 * strength),
        "solarize": lambda strength, _: 256 - np.floor(256 * strength),
        "solarize_add": lambda strength, _: np.floor(110 * strength),
    }


def trivial_augment(draws: Values) -> Iterator[Choice]:
    """torchvision's TrivialAugmentWide. `draws` is N x DRAWS."""
    strength = np.floor(draws[:, 2] * _TRIVIAL_BINS) / (_TRIVIAL_BINS - 1)
    return _choices(TRIVIAL_AMOUNTS, draws, strength, np.ones(len(draws), bool))


def rand_augment(draws: Values, magnitude: float, side: int) -> Iterator[Choice]:
    """One round of timm's rand-mN-mstd0.5-inc1, which passes over half of the operations that it draws."""
    normal = np.sqrt(-2 * np.log1p(-draws[:, 2])) * np.cos(2 * np.pi * draws[:, 3])
    strength = np.clip((magnitude + _MAGNITUDE_DEVIATION * normal) / 10, 0, 1)
    return _choices(rand_amounts(side), draws, strength, draws[:, 4] < 0.5)


def _choices(
    amounts: Amounts, draws: Values, strength: Values, applies: NDArray[np.bool_]
) -> Iterator[Choice]:
    picks, sign = (draws[:, 0] * len(amounts)).astype(np.int64), np.where(draws[:, 1] < 0.5, -1.0, 1.0)
    for number, (name, amount) in enumerate(amounts.items()):
        if name != "identity" and len(chosen := np.flatnonzero(applies & (picks == number))):
            yield name, chosen, amount(strength[chosen], sign[chosen])
