"""An executor that shifts, distorts, normalises and erases the uint8 pixels of another."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dali_imagenet.pipelines import kernels
from dali_imagenet.pipelines.augment import policies
from dali_imagenet.pipelines.augment.operations import operations
from dali_imagenet.pipelines.augment.policies import Edits
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.executing import Batch, Executor
from dali_imagenet.pipelines.executor import Output
from dali_imagenet.pipelines.sampler import Draw
from dali_imagenet.pipelines.sharding import Positions
from dali_imagenet.utils.device import upload
from dali_imagenet.utils.randomness import uniform

# torchvision's RandomErasing
_ERASED_AREA, _ERASED_ASPECT, _ERASE_ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10


class Augmented:
    """Every choice is made on the host, so nothing here waits for a GPU."""

    def __init__(
        self,
        make: Callable[[Output], Executor],
        output: Output,
        settings: Augmentation,
        seed: int,
        triton: bool = True,
    ) -> None:
        self._source = make(output.as_pixels())
        self._output, self._settings, self._seed, self._triton = output, settings, seed, triton

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        planned = list(batches)
        for (pixels, labels, ids), positions in zip(
            self._source.run(epoch, iter(planned)), planned, strict=True
        ):
            yield self.apply(pixels, epoch, positions), labels, ids

    def apply(self, images: Tensor, epoch: int, positions: Positions) -> Tensor:
        edits = plan_edits(self._settings, self._output, self._seed, epoch, positions)
        if not (self._triton and kernels.can_launch(images.device)):
            return edit_in_groups(images, edits, self._output)
        from dali_imagenet.pipelines.kernels.augment import augment_batch

        with torch.cuda.device(images.device):
            return augment_batch(images, edits, self._output)


def plan_edits(settings: Augmentation, output: Output, seed: int, epoch: int, positions: Positions) -> Edits:
    def draw(purpose: Draw, count: int) -> NDArray[np.float64]:
        return uniform(seed, epoch, purpose, positions[:, None], np.arange(count))

    shifts, rounds, fill, erased = None, [], np.zeros(3), np.zeros((len(positions), 4), np.int64)
    if padding := settings.crop_padding:
        shifts = (draw(Draw.SHIFT, 2) * (2 * padding + 1)).astype(np.int64) - padding
    if settings.auto_augment == "trivialaugment":
        rounds = [list(policies.trivial_augment(draw(Draw.OPERATION, policies.DRAWS)))]
    elif settings.auto_augment == "randaugment":
        count, fill = settings.randaugment_ops, np.rint(255 * np.broadcast_to(output.mean, 3))
        rounds = [
            list(policies.rand_augment(draws, settings.randaugment_magnitude, output.crop))
            for draws in np.split(draw(Draw.OPERATION, count * policies.DRAWS), count, axis=1)
        ]
    if settings.random_erase:
        erased = _erased_boxes(output.crop, settings.random_erase, draw(Draw.ERASE, 3 + 2 * _ERASE_ATTEMPTS))
    return Edits(shifts, rounds, fill.astype(np.float32), erased)


def edit_in_groups(images: Tensor, edits: Edits, output: Output) -> Tensor:
    """With torch's operators, once for each operation and the images that get it. It may change `images`."""
    device = images.device
    if edits.shifts is not None:
        images = _shifted(images, edits.shifts)
    operation = operations(upload(edits.fill, device)[:, None, None])
    for name, chosen, amounts in (choice for choices in edits.rounds for choice in choices):
        rows = upload(chosen, device)
        images[rows] = operation[name](
            images[rows], upload(amounts.astype(np.float32), device).view(-1, 1, 1, 1)
        )
    gain, bias = (upload(values, device)[:, None, None] for values in output.gain_and_bias())
    normalised = torch.empty_like(images, dtype=output.dtype, memory_format=torch.channels_last)
    torch.addcmul(bias, images, gain, out=normalised)
    for number in np.flatnonzero(edits.erased.any(axis=1)):
        left, top, right, bottom = edits.erased[number].tolist()
        normalised[number, :, top:bottom, left:right].zero_()
    return normalised


def _shifted(images: Tensor, shifts: NDArray[np.int64]) -> Tensor:
    """A crop of the same size from the image with a black border."""
    side, padding = images.shape[-1], int(abs(shifts).max())
    left, top = upload(shifts.T + padding, images.device)
    windows = functional.pad(images, [padding] * 4).unfold(2, side, 1).unfold(3, side, 1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]


def _erased_boxes(side: int, chance: float, draws: NDArray[np.float64]) -> NDArray[np.int64]:
    """Each image's first attempt that fits."""
    (least, most), (flattest, tallest) = _ERASED_AREA, _ERASED_ASPECT
    areas, aspects = np.split(draws[:, 3:], 2, axis=1)
    area, aspect = side**2 * (least + (most - least) * areas), flattest * (tallest / flattest) ** aspects
    attempts = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=2))).astype(np.int64)
    fits = attempts.max(axis=2) < side
    sizes = attempts[np.arange(len(draws)), fits.argmax(axis=1)]
    corners = (draws[:, [2, 1]] * (side - sizes + 1)).astype(np.int64)
    return np.hstack([corners, corners + sizes]) * ((draws[:, 0] < chance) & fits.any(axis=1))[:, None]
