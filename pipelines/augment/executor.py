"""Applies a batch's planned augmentation to the uint8 pixels of another executor, on any device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2 import functional as vision

from dali_imagenet.pipelines import kernels
from dali_imagenet.pipelines.augment.matrices import MATRICES, Matrix
from dali_imagenet.pipelines.augment.policies import (
    BLUR_REACH,
    NOISE_LENGTH,
    AugmentPlan,
    blur_weights,
    erasing_noise,
    plan_augmentation,
)
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.executor import Batch, Executor, OutputSpec, normalized
from dali_imagenet.pipelines.sampler import Positions
from dali_imagenet.utils.device import upload

Operation = Callable[[Tensor, Tensor], Tensor]
"""Takes the images, and their amounts as N x 1 x 1 x 1."""


class AugmentExecutor:
    """Augments another executor's batches. Choices are made on the host, so it never waits for a GPU."""

    def __init__(
        self,
        make: Callable[[OutputSpec], Executor],
        output: OutputSpec,
        settings: Augmentation,
        seed: int,
        triton: bool = True,
        magnitude: Callable[[int], float] | None = None,
    ) -> None:
        """`magnitude` gives RandAugment's for an epoch, in the place of the one in `settings`."""
        self._source, self._magnitude = make(output.as_pixels()), magnitude
        self._output, self._settings, self._seed, self._triton = output, settings, seed, triton

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        planned = list(batches)
        source_batches = self._source.run(epoch, iter(planned))
        for (pixels, labels, ids), positions in zip(source_batches, planned, strict=True):
            yield self.apply(pixels, epoch, positions), labels, ids

    def apply(self, images: Tensor, epoch: int, positions: Positions) -> Tensor:
        settings = self._settings
        if self._magnitude:
            settings = replace(settings, randaugment_magnitude=self._magnitude(epoch))
        edits = plan_augmentation(settings, self._output, self._seed, epoch, positions)
        if not (self._triton and kernels.can_launch(images.device)):
            return augment_with_torch(images, edits, self._output)
        from dali_imagenet.pipelines.augment.kernels import augment_batch

        with torch.cuda.device(images.device):
            return augment_batch(images, edits, self._output)


def augment_with_torch(images: Tensor, edits: AugmentPlan, output: OutputSpec) -> Tensor:
    """Run each operation once, on all the images that get it. This may modify `images` in place."""
    device = images.device
    if edits.shifts is not None:
        images = _shifted(images, edits.shifts)
    operation = operations(upload(edits.fill, device)[:, None, None])
    for choices in edits.rounds:
        for name, chosen, amounts in choices:
            rows = upload(chosen, device)
            device_amounts = upload(amounts.astype(np.float32), device).view(-1, 1, 1, 1)
            images[rows] = operation[name](images[rows], device_amounts)
    images = normalized(images, output)
    for number in np.flatnonzero(edits.erased.any(axis=1)):
        for left, top, right, bottom in edits.erased[number].reshape(-1, 4).tolist():
            box = images[number, :, top:bottom, left:right]
            if edits.noise_starts is None:
                box.zero_()
            else:
                places = np.arange(top, bottom)[:, None] * images.shape[-1] + np.arange(left, right)
                places = (
                    edits.noise_starts[number] + 3 * places + np.arange(3)[:, None, None]
                ) % NOISE_LENGTH
                box.copy_(erasing_noise(device)[upload(places, device)])
    return images


def operations(fill: Tensor) -> dict[str, Operation]:
    """The operations by name. `fill` (RGB x 1 x 1) colors the pixels that an affine one leaves empty."""

    def affine_operation(matrix: Matrix) -> Operation:
        return lambda images, amounts: _affine(images, matrix(amounts[:, 0], images.shape[-1]), fill)

    return {
        **{name: affine_operation(matrix) for name, matrix in MATRICES.items()},
        "brightness": lambda images, amount: _enhance(0, images, amount),
        "color": lambda images, amount: _enhance(_grayscale(images), images, amount),
        "contrast": lambda images, amount: _enhance(
            _grayscale(images).mean((2, 3), True).round(), images, amount
        ),
        "sharpness": lambda images, amount: _enhance(_smooth(images), images, amount),
        "posterize": lambda images, bits: images & (256 - 2 ** (8 - bits)).round().to(torch.uint8),
        "solarize": lambda images, threshold: torch.where(images >= threshold, ~images, images),
        "solarize_add": lambda images, amount: torch.where(
            images < 128, images + amount.to(torch.uint8), images
        ),
        "autocontrast": lambda images, _: vision.autocontrast(images),
        "equalize": lambda images, _: vision.equalize(images),
        "blur_x": _blurred,
        "blur_y": lambda images, sigmas: _blurred(images.mT, sigmas).mT,
        "invert": lambda images, _: ~images,
    }


def _shifted(images: Tensor, shifts: NDArray[np.int64]) -> Tensor:
    """Pad each image with black, and take a shifted crop of the original size."""
    side = images.shape[-1]
    shifts = shifts.clip(-side, side)  # a longer shift is just as black, and its padding would fill memory
    padding = int(abs(shifts).max())
    left, top = upload(shifts.T + padding, images.device)
    windows = functional.pad(images, [padding] * 4).unfold(2, side, 1).unfold(3, side, 1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]


def _affine(images: Tensor, matrix: Sequence[Tensor | float], fill: Tensor) -> Tensor:
    """The pixel at (x, y) of a square image comes from (ax + by + c, dx + ey + f)."""
    a, b, c, d, e, f = matrix
    side = images.shape[-1]
    x = torch.arange(0.5, side, device=images.device)
    sources = torch.stack(torch.broadcast_tensors(a * x + b * x[:, None] + c, d * x + e * x[:, None] + f), -1)
    moved = functional.grid_sample(images.float(), sources * (2 / side) - 1, "bilinear", "border", False)
    is_inside = ((sources >= 0) & (sources < side)).all(-1)[:, None]
    return torch.where(is_inside, moved.round_(), fill).to(torch.uint8)


def _enhance(degenerate: Tensor | float, images: Tensor, amount: Tensor) -> Tensor:
    """Pillow's ImageEnhance with the factor 1 + `amount`: move the pixels away from `degenerate`."""
    values = images.float()
    return values.addcmul(values - degenerate, amount).clamp_(0, 255).to(torch.uint8)


def _blurred(images: Tensor, sigmas: Tensor) -> Tensor:
    """Along the rows, with the edges repeated."""
    padded = functional.pad(images.float(), (BLUR_REACH, BLUR_REACH, 0, 0), "replicate").flatten(0, 1)
    taps = blur_weights(sigmas).repeat_interleave(3, dim=0)[:, None, None]
    return functional.conv2d(padded, taps, groups=len(taps)).view(images.shape).round_().to(torch.uint8)


def _grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.float().split(1, dim=1)
    return (0.299 * red + 0.587 * green + 0.114 * blue).round_()


def _smooth(images: Tensor) -> Tensor:
    """A 3 x 3 mean in which the center counts five times. The border is unchanged."""
    values = images.float()
    if min(values.shape[2:]) >= 3:
        inner = values[..., 1:-1, 1:-1]
        inner.copy_(((functional.avg_pool2d(values, 3, 1, divisor_override=1) + 4 * inner) / 13).round_())
    return values
