"""Top-k and PowerSGD gradients, with error feedback: what is not sent now is kept for later."""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dali_imagenet.distributed.buckets import Bucket
from dali_imagenet.distributed.reducers import Reducer, Wait

_FIRST_DENSITY = 0.25  # of a warm-up, as in Lin et al. (2018)
_STRIDE = 97  # a prime, so that the sample does not keep to one channel or one corner of the kernels
_FEWEST_SAMPLED = 200
_BLOCK = 64


class FeedbackBuffer:
    """An fp32 value for each parameter. It moves with the parameter when the buckets change."""

    def __init__(self) -> None:
        self.of: dict[Tensor, Tensor] = {}
        self._flats: WeakKeyDictionary[Bucket, Tensor] = WeakKeyDictionary()

    def flat(self, bucket: Bucket) -> Tensor:
        if bucket not in self._flats:
            flat = self._flats[bucket] = torch.zeros_like(bucket.flat, dtype=torch.float32)
            for parameter, view in zip(bucket.parameters, bucket.views_of(flat), strict=True):
                self.of[parameter] = view.copy_(self.of[parameter]) if parameter in self.of else view
        return self._flats[bucket]

    def load_sum(self, parameters: Mapping[str, Tensor], saved: Sequence[Mapping[str, Tensor]]) -> None:
        self.of.clear()
        self._flats.clear()
        for name, parameter in parameters.items():
            if parts := [values[name] for values in saved if name in values]:
                self.of[parameter] = torch.stack(parts).sum(0).to(parameter.device)


class ErrorFeedback(Reducer):
    """Residuals are unscaled, and divided by the number of ranks: their sum is what the mean still lacks."""

    has_memory = True

    def __init__(self) -> None:
        super().__init__()
        self.memories = {"residuals": FeedbackBuffer()}
        self._drafts: list[tuple[Tensor, Tensor]] = []

    def end_step(self, buckets: Sequence[Bucket]) -> None:
        """An overflow in any bucket skips the whole step, so then no bucket's memory may change."""
        if self._drafts:
            is_finite = torch.stack([bucket.flat.isfinite().all() for bucket in buckets]).all()
            for kept, draft in self._drafts:
                torch.where(is_finite, draft, kept, out=kept)
        self._drafts = []

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        return {
            kind: {names[p]: value for p, value in memory.of.items()}
            for kind, memory in self.memories.items()
        }

    def load(
        self, parameters: Mapping[str, Tensor], states: Sequence[Mapping[str, Any]], first: Mapping[str, Any]
    ) -> None:
        for kind, memory in self.memories.items():
            memory.load_sum(parameters, [state.get(kind, {}) for state in states])

    def _draft(self, kept: Tensor) -> Tensor:
        """To change in its place. Under a loss scale, the changes count only if the step does."""
        if self.loss_scale is None:
            return kept
        self._drafts.append((kept, kept.clone()))
        return self._drafts[-1][1]

    def _add_gradients(self, target: Tensor, bucket: Bucket) -> Tensor:
        if self.loss_scale is None:
            return target.add_(bucket.flat, alpha=1 / self.channel.size)
        return target.addcdiv_(bucket.flat, self.loss_scale, value=1 / self.channel.size)

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.loss_scale is None else values * self.loss_scale


class TopK(ErrorFeedback):
    """A bucket's own density overrides `density`. With `momentum`, the optimizer must have none."""

    def __init__(self, density: float, warmup_epochs: float = 0.0, momentum: float = 0.0) -> None:
        super().__init__()
        self._density, self._warmup_epochs, self._momentum = density, warmup_epochs, momentum
        if momentum:
            self.memories["velocities"] = FeedbackBuffer()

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
            return self.channel.all_reduce(bucket.flat)

        places = largest(owed, math.ceil(density * len(owed)))
        values = owed[places]
        values[0] += 0 * owed.sum()  # NaN if anything here is not finite, selected or not
        owed[places] = 0
        if velocity is not None:  # or stale momentum would send them the same way again
            velocity[places] = 0
        messages, wait = self.channel.all_gather(torch.cat([places.int(), values.view(torch.int32)]))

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


class PowerSGD(ErrorFeedback):
    """The second round starts only as a bucket is completed, so that all ranks keep one order of messages."""

    rounds = 2

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._right_factors: dict[Tensor, Tensor] = {}  # the last step's, from which the next one starts

    def start(self, bucket: Bucket) -> Wait:
        owed = self._add_gradients(self._draft(self.memories["residuals"].flat(bucket)), bucket)
        sizes = [parameter.numel() for parameter in bucket.parameters]
        factored, whole = [], []
        for parameter, piece, result in zip(
            bucket.parameters, owed.split(sizes), bucket.flat.split(sizes), strict=True
        ):
            if self._pays(parameter):
                matrix = piece.view(len(parameter), -1)
                factored.append((matrix, self._draft(self._right_factor(parameter)), result.view_as(matrix)))
            else:
                whole.append((piece, result))
        firsts, wait = self._all_reduce(
            [*(matrix @ right for matrix, right, _ in factored), *(p for p, _ in whole)]
        )

        def complete() -> None:
            wait()
            for (piece, result), total in zip(whole, firsts[len(factored) :], strict=True):
                result.copy_(self._scaled(total))
                piece.zero_()
            if factored:
                self._second_round(factored, [torch.linalg.qr(left).Q for left in firsts[: len(factored)]])

        return complete

    def traffic(self, parameter: Tensor, density: float | None) -> tuple[float, float]:
        return 4 * (self._factor_size(parameter) if self._pays(parameter) else parameter.numel()), 0

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        return {**super().state_dict(names), "factors": {names[p]: q for p, q in self._right_factors.items()}}

    def load(
        self, parameters: Mapping[str, Tensor], states: Sequence[Mapping[str, Any]], first: Mapping[str, Any]
    ) -> None:
        super().load(parameters, states, first)
        self._right_factors = {
            parameters[name]: factor.to(parameters[name].device, copy=True)
            for name, factor in first.get("factors", {}).items()
            if factor.shape[1] == self._rank
        }

    def _second_round(
        self, factored: Sequence[tuple[Tensor, Tensor, Tensor]], lefts: Sequence[Tensor]
    ) -> None:
        own = [matrix.T @ left for (matrix, _, _), left in zip(factored, lefts, strict=True)]
        totals, wait = self._all_reduce(own)
        for (matrix, _, _), left, share in zip(factored, lefts, own, strict=True):
            matrix.addmm_(left, share.T, alpha=-1)
        wait()
        for (_, right, result), left, total in zip(factored, lefts, totals, strict=True):
            right.copy_(total)
            result.copy_(left @ self._scaled(total).T)

    def _all_reduce(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Wait]:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        pieces = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        return [piece.view(tensor.shape) for piece, tensor in pieces], self.channel.all_reduce(flat)

    def _right_factor(self, parameter: Tensor) -> Tensor:
        if parameter not in self._right_factors:
            alike_on_all_ranks = torch.Generator().manual_seed(0)
            factor = torch.randn(parameter[0].numel(), self._rank, generator=alike_on_all_ranks)
            self._right_factors[parameter] = factor.to(parameter.device)
        return self._right_factors[parameter]

    def _factor_size(self, parameter: Tensor) -> int:
        return self._rank * (len(parameter) + parameter.numel() // len(parameter))

    def _pays(self, parameter: Tensor) -> bool:
        return parameter.dim() > 1 and 2 * self._factor_size(parameter) < parameter.numel()
