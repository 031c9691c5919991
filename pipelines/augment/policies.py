"""Augmentation policies: which operations each image gets, and how strongly, from uniform draws."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.sampler import Draw, Positions
from dali_imagenet.utils.randomness import uniform

Values = NDArray[np.float64]
Amounts = Mapping[str, Callable[[Values, Values], Values]]
"""For each operation, a function from a strength (0 to 1) and a sign to the operation's amount."""
Choice = tuple[str, NDArray[np.int64], Values]
"""An operation, the images that get it, and their amounts."""

DRAWS = 5  # random numbers for one operation on one image
_ENHANCEMENTS = ("brightness", "color", "contrast", "sharpness")
_TRIVIAL_BINS = 31
_MAGNITUDE_STD = 0.5

# torchvision's RandomErasing
_ERASED_AREA, _ERASED_ASPECT, _ERASE_ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10


class AugmentPlan(NamedTuple):
    """Everything to apply to a batch, in the order of the fields."""

    shifts: NDArray[np.int64] | None  # N x (right, down) offsets of each crop; the padding is black
    rounds: list[list[Choice]]  # in a round, an image gets one operation at most
    fill: NDArray[np.float32]  # RGB, for the pixels that an affine operation leaves empty
    erased: NDArray[np.int64]  # N x (left, top, right, bottom); all zero if nothing is erased


def plan_augmentation(
    settings: Augmentation, output: OutputSpec, seed: int, epoch: int, positions: Positions
) -> AugmentPlan:
    def draw(purpose: Draw, count: int) -> NDArray[np.float64]:
        return uniform(seed, epoch, purpose, positions[:, None], np.arange(count))

    shifts, rounds, fill, erased = None, [], np.zeros(3), np.zeros((len(positions), 4), np.int64)
    if padding := settings.crop_padding:
        shifts = (draw(Draw.SHIFT, 2) * (2 * padding + 1)).astype(np.int64) - padding
    if settings.auto_augment == "trivialaugment":
        rounds = [list(trivial_augment(draw(Draw.OPERATION, DRAWS)))]
    elif settings.auto_augment == "randaugment":
        count, fill = settings.randaugment_ops, np.rint(255 * np.broadcast_to(output.mean, 3))
        rounds = [
            list(rand_augment(draws, settings.randaugment_magnitude, output.crop))
            for draws in np.split(draw(Draw.OPERATION, count * DRAWS), count, axis=1)
        ]
    if settings.random_erase:
        erased = _erased_boxes(output.crop, settings.random_erase, draw(Draw.ERASE, 3 + 2 * _ERASE_ATTEMPTS))
    return AugmentPlan(shifts, rounds, fill.astype(np.float32), erased)


def _signed(limit: float) -> Callable[[Values, Values], Values]:
    return lambda strength, sign: limit * strength * sign


def _bin(first: float, last: float, strength: Values) -> Values:
    """Look up torchvision's float32 magnitude table, whose rounding decides shifts and thresholds."""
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
    """One round of timm's rand-mN-mstd0.5-inc1, which skips half of the operations that it draws."""
    normal = np.sqrt(-2 * np.log1p(-draws[:, 2])) * np.cos(2 * np.pi * draws[:, 3])
    strength = np.clip((magnitude + _MAGNITUDE_STD * normal) / 10, 0, 1)
    return _choices(rand_amounts(side), draws, strength, draws[:, 4] < 0.5)


def _choices(
    amounts: Amounts, draws: Values, strength: Values, applies: NDArray[np.bool_]
) -> Iterator[Choice]:
    picks, sign = (draws[:, 0] * len(amounts)).astype(np.int64), np.where(draws[:, 1] < 0.5, -1.0, 1.0)
    for number, (name, amount) in enumerate(amounts.items()):
        if name != "identity" and len(chosen := np.flatnonzero(applies & (picks == number))):
            yield name, chosen, amount(strength[chosen], sign[chosen])


def _erased_boxes(side: int, probability: float, draws: NDArray[np.float64]) -> NDArray[np.int64]:
    """The box to erase in each image: its first attempt that fits."""
    (min_area, max_area), (min_aspect, max_aspect) = _ERASED_AREA, _ERASED_ASPECT
    areas, aspects = np.split(draws[:, 3:], 2, axis=1)
    area, aspect = (
        side**2 * (min_area + (max_area - min_area) * areas),
        min_aspect * (max_aspect / min_aspect) ** aspects,
    )
    attempts = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=2))).astype(np.int64)
    fits = attempts.max(axis=2) < side
    sizes = attempts[np.arange(len(draws)), fits.argmax(axis=1)]
    corners = (draws[:, [2, 1]] * (side - sizes + 1)).astype(np.int64)
    is_erased = (draws[:, 0] < probability) & fits.any(axis=1)
    return np.hstack([corners, corners + sizes]) * is_erased[:, None]
