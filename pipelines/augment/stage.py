"""An executor that shifts, distorts, normalises and erases the grey levels of another."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dali_imagenet.pipelines.augment import policies
from dali_imagenet.pipelines.augment.operations import operations
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.executing import Batch, Executor
from dali_imagenet.pipelines.output import Output
from dali_imagenet.pipelines.plan import Draw
from dali_imagenet.pipelines.sharding import Positions
from dali_imagenet.utils.randomness import uniform

# torchvision's RandomErasing
_ERASED_AREA, _ERASED_ASPECT, _ERASE_ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10


class Augmented:
    """Every choice is made on the host, so nothing here waits for a GPU."""

    def __init__(
        self, make: Callable[[Output], Executor], output: Output, settings: Augmentation, seed: int
    ) -> None:
        self._source = make(replace(output, mean=(0, 0, 0), std=(1 / 255,) * 3))
        self._output, self._settings, self._seed = output, settings, seed

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        planned = list(batches)
        for (levels, labels, ids), positions in zip(
            self._source.run(epoch, iter(planned)), planned, strict=True
        ):
            yield self.apply(levels.round().to(torch.uint8), epoch, positions), labels, ids

    def apply(self, images: Tensor, epoch: int, positions: Positions) -> Tensor:
        def draw(purpose: Draw, count: int) -> NDArray[np.float64]:
            return uniform(self._seed, epoch, purpose, positions[:, None], np.arange(count))

        settings, output = self._settings, self._output
        if settings.crop_padding:
            images = _shifted(images, settings.crop_padding, draw(Draw.SHIFT, 2))
        if settings.auto_augment != "none":
            self._distort(images, draw(Draw.OPERATION, settings.randaugment_ops * policies.DRAWS))
        gain, bias = (_beside(images, values)[:, None, None] for values in output.gain_and_bias())
        dtype = torch.float16 if output.half else torch.float32
        normalised = torch.empty_like(images, dtype=dtype, memory_format=torch.channels_last)
        torch.addcmul(bias, images, gain, out=normalised)
        if settings.random_erase:
            _erase(normalised, settings.random_erase, draw(Draw.ERASE, 3 + 2 * _ERASE_ATTEMPTS))
        return normalised

    def _distort(self, images: Tensor, draws: NDArray[np.float64]) -> None:
        settings, rounds = self._settings, np.split(draws, self._settings.randaugment_ops, axis=1)
        if settings.auto_augment == "trivialaugment":
            fill, choices = np.zeros(3), list(policies.trivial_augment(rounds[0]))
        else:
            fill, magnitude = (
                np.rint(255 * np.broadcast_to(self._output.mean, 3)),
                settings.randaugment_magnitude,
            )
            choices = [c for own in rounds for c in policies.rand_augment(own, magnitude, images.shape[-1])]
        operation = operations(_beside(images, fill.astype(np.float32))[:, None, None])
        for name, chosen, amounts in choices:
            rows = _beside(images, chosen)
            images[rows] = operation[name](
                images[rows], _beside(images, amounts.astype(np.float32)).view(-1, 1, 1, 1)
            )


def _shifted(images: Tensor, padding: int, draws: NDArray[np.float64]) -> Tensor:
    """A crop of the same size from the image with a black border."""
    side = images.shape[-1]
    left, top = _beside(images, (draws.T * (2 * padding + 1)).astype(np.int64))
    windows = functional.pad(images, [padding] * 4).unfold(2, side, 1).unfold(3, side, 1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]


def _erase(images: Tensor, chance: float, draws: NDArray[np.float64]) -> None:
    side, (least, most), (flattest, tallest) = images.shape[-1], _ERASED_AREA, _ERASED_ASPECT
    for number in np.flatnonzero(draws[:, 0] < chance):
        corner, (areas, aspects) = draws[number, 1:3], np.split(draws[number, 3:], 2)
        area, aspect = side**2 * (least + (most - least) * areas), flattest * (tallest / flattest) ** aspects
        attempts = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=1))).astype(np.int64)
        for height, width in attempts[(attempts < side).all(axis=1)][:1]:
            top, left = (corner * (side - height + 1, side - width + 1)).astype(np.int64)
            images[number, :, top : top + height, left : left + width].zero_()


def _beside(images: Tensor, values: NDArray) -> Tensor:
    """A copy from pageable memory could make the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(images.device, non_blocking=True) if images.is_cuda else tensor
