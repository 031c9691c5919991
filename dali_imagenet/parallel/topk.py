"""Top-k sparsification: each rank sends its largest values, and where they belong."""

import math

import torch
from torch import Tensor

from dali_imagenet.distributed.buckets import Bucket
from dali_imagenet.parallel.channel import Wait
from dali_imagenet.parallel.feedback import Memory, WithFeedback

_FIRST_DENSITY = 0.25  # of a warm-up, as in Lin et al. (2018)
_STRIDE = 97  # a prime, so that the sample does not keep to one channel or one corner of the kernels
_FEWEST_SAMPLED = 200
_BLOCK = 64


class TopK(WithFeedback):
    """A bucket's own density overrides `density`. With `momentum`, the optimizer must have none."""

    def __init__(self, density: float, warmup_epochs: float = 0.0, momentum: float = 0.0) -> None:
        super().__init__()
        self._density, self._warmup_epochs, self._momentum = density, warmup_epochs, momentum
        if momentum:
            self.memories["velocities"] = Memory()

    def start(self, bucket: Bucket) -> Wait:
        owed, velocity = self._draft(self.memories["residuals"].flat(bucket)), None
        if self._momentum:
            velocity = self._draft(self.memories["velocities"].flat(bucket)).mul_(self._momentum)
            owed.add_(self._add_gradients(velocity, bucket))
        else:
            self._add_gradients(owed, bucket)
        density = self._density_now(bucket.density or self._density)
        if density == 1:
            bucket.flat.copy_(self._scaled(owed))
            owed.zero_()
            return self.channel.add_up(bucket.flat)

        places = largest(owed, math.ceil(density * len(owed)))
        values = owed[places]
        values[0] += 0 * owed.sum()  # NaN if anything here is not finite, selected or not
        owed[places] = 0
        if velocity is not None:  # or stale momentum would send them the same way again
            velocity[places] = 0
        messages, wait = self.channel.gather(torch.cat([places.int(), values.view(torch.int32)]))

        def complete() -> None:
            bucket.flat.zero_()
            wait()
            for message in messages:  # one by one, so that every rank rounds alike
                places, bits = message.chunk(2)
                bucket.flat.index_add_(
                    0, places, self._scaled(bits.view(torch.float32)).to(bucket.flat.dtype)
                )

        return complete

    def traffic(self, parameter: Tensor, density: float | None) -> tuple[float, float]:
        density = density or self._density
        return (parameter.nbytes, 0) if density == 1 else (0, 8 * density * parameter.numel())

    def _density_now(self, density: float) -> float:
        if self.progress >= self._warmup_epochs or density >= _FIRST_DENSITY:
            return density
        return _FIRST_DENSITY * (density / _FIRST_DENSITY) ** (self.progress / self._warmup_epochs)


def largest(values: Tensor, count: int) -> Tensor:
    """The places of the `count` largest magnitudes. A threshold from a sample rules out nearly all others."""
    sample = values[::_STRIDE].abs()
    rank = math.ceil(1.5 * count / _STRIDE) + 4
    while len(sample) >= _FEWEST_SAMPLED and rank < len(sample) / 4:
        candidates = _above(values, sample.topk(rank, sorted=False).values.min())
        if len(candidates) >= count:
            return candidates[values[candidates].abs().topk(count, sorted=False).indices]
        rank *= 3
    return values.abs().topk(count, sorted=False).indices


def _above(values: Tensor, threshold: Tensor) -> Tensor:
    """Two reductions find the few blocks that have any: far less memory traffic than a mask of all."""
    whole = len(values) // _BLOCK * _BLOCK
    blocks = values[:whole].view(-1, _BLOCK)
    rows = (torch.maximum(blocks.amax(1), -blocks.amin(1)) > threshold).nonzero()[:, 0]
    row, column = (blocks[rows].abs() > threshold).nonzero(as_tuple=True)
    rest = (values[whole:].abs() > threshold).nonzero()[:, 0]
    return torch.cat([rows[row] * _BLOCK + column, whole + rest])
