"""Top-k and PowerSGD gradients, with error feedback: what is not sent now is kept for later."""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dali_imagenet.distributed.buckets import Bucket
from dali_imagenet.distributed.reducers import Reducer, Wait

_WARMUP_START_DENSITY = 0.25  # as in Lin et al. (2018)
_SAMPLE_STRIDE = 97  # a prime, so that the sample covers all channels and kernel positions
_MIN_SAMPLE_SIZE = 200
_BLOCK_SIZE = 64


class _FeedbackBuffer:
    """An fp32 tensor for each parameter, which keeps its values when the buckets are rebuilt."""

    def __init__(self) -> None:
        self.by_parameter: dict[Tensor, Tensor] = {}
        self._flats: WeakKeyDictionary[Bucket, Tensor] = WeakKeyDictionary()

    def flat(self, bucket: Bucket) -> Tensor:
        if bucket not in self._flats:
            flat = self._flats[bucket] = torch.zeros_like(bucket.flat, dtype=torch.float32)
            for parameter, view in zip(bucket.parameters, bucket.views_of(flat), strict=True):
                if parameter in self.by_parameter:
                    view.copy_(self.by_parameter[parameter])
                self.by_parameter[parameter] = view
        return self._flats[bucket]

    def load_sum(self, parameters: Mapping[str, Tensor], saved: Sequence[Mapping[str, Tensor]]) -> None:
        self.by_parameter.clear()
        self._flats.clear()
        for name, parameter in parameters.items():
            if parts := [values[name] for values in saved if name in values]:
                self.by_parameter[parameter] = torch.stack(parts).sum(0).to(parameter.device)


class _ErrorFeedback(Reducer):
    """A reducer that keeps what it has not sent yet as residuals.

    Residuals carry no loss scale, and are divided by the number of ranks. So their sum over the ranks is
    the part of the mean gradient that has not been applied.
    """

    has_memory = True

    def __init__(self) -> None:
        super().__init__()
        self.buffers = {"residuals": _FeedbackBuffer()}
        self._pending: list[tuple[Tensor, Tensor]] = []

    def end_step(self, buckets: Sequence[Bucket]) -> None:
        """Store the working copies, unless a bucket overflowed: then the whole step is skipped."""
        if self._pending:
            is_finite = torch.stack([bucket.flat.isfinite().all() for bucket in buckets]).all()
            for stored, updated in self._pending:
                torch.where(is_finite, updated, stored, out=stored)
        self._pending = []

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        return {
            kind: {names[p]: value for p, value in buffer.by_parameter.items()}
            for kind, buffer in self.buffers.items()
        }

    def load(
        self,
        parameters: Mapping[str, Tensor],
        states: Sequence[Mapping[str, Any]],
        rank0_state: Mapping[str, Any],
    ) -> None:
        for kind, buffer in self.buffers.items():
            buffer.load_sum(parameters, [state.get(kind, {}) for state in states])

    def _working_copy(self, stored: Tensor) -> Tensor:
        """The tensor to update. With a loss scale it is a copy, which `end_step` stores or drops."""
        if self.loss_scale is None:
            return stored
        self._pending.append((stored, stored.clone()))
        return self._pending[-1][1]

    def _add_gradients(self, target: Tensor, bucket: Bucket) -> Tensor:
        if self.loss_scale is None:
            return target.add_(bucket.flat, alpha=1 / self.channel.size)
        return target.addcdiv_(bucket.flat, self.loss_scale, value=1 / self.channel.size)

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.loss_scale is None else values * self.loss_scale


class TopK(_ErrorFeedback):
    """Sends each bucket's largest values. A bucket's own density overrides `density`.

    `momentum` turns on momentum correction, and the optimizer must then have no momentum.
    """

    def __init__(self, density: float, warmup_epochs: float = 0.0, momentum: float = 0.0) -> None:
        super().__init__()
        self._density, self._warmup_epochs, self._momentum = density, warmup_epochs, momentum
        if momentum:
            self.buffers["velocities"] = _FeedbackBuffer()

    def start(self, bucket: Bucket) -> Wait:
        residual = self._working_copy(self.buffers["residuals"].flat(bucket))
        velocity = None
        if self._momentum:
            velocity = self._working_copy(self.buffers["velocities"].flat(bucket)).mul_(self._momentum)
            residual.add_(self._add_gradients(velocity, bucket))
        else:
            self._add_gradients(residual, bucket)
        density = self._density_now(bucket.density or self._density)
        if density == 1:
            bucket.flat.copy_(self._scaled(residual))
            residual.zero_()
            return self.channel.all_reduce(bucket.flat)

        indices = largest(residual, math.ceil(density * len(residual)))
        values = residual[indices]
        values[0] += 0 * residual.sum()  # sends a NaN if any value, selected or not, is not finite
        residual[indices] = 0
        if velocity is not None:  # otherwise stale momentum would push these elements again
            velocity[indices] = 0
        messages, wait = self.channel.all_gather(torch.cat([indices.int(), values.view(torch.int32)]))

        def complete() -> None:
            bucket.flat.zero_()
            wait()
            for message in messages:  # one by one, so that every rank rounds in the same way
                indices, bits = message.chunk(2)
                received = self._scaled(bits.view(torch.float32)).to(bucket.flat.dtype)
                bucket.flat.index_add_(0, indices, received)

        return complete

    def traffic(self, parameter: Tensor, density: float | None) -> tuple[float, float]:
        density = density or self._density
        return (parameter.nbytes, 0) if density == 1 else (0, 8 * density * parameter.numel())

    def _density_now(self, density: float) -> float:
        if self.progress >= self._warmup_epochs or density >= _WARMUP_START_DENSITY:
            return density
        fraction = self.progress / self._warmup_epochs
        return _WARMUP_START_DENSITY * (density / _WARMUP_START_DENSITY) ** fraction


class PowerSGD(_ErrorFeedback):
    """Sends each weight matrix as two low-rank factors, in two rounds of all-reduce.

    The second round starts only when a bucket is completed, so that all ranks send in the same order.
    """

    rounds = 2

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._right_factors: dict[Tensor, Tensor] = {}  # from the last step, as a warm start

    def start(self, bucket: Bucket) -> Wait:
        residual = self._add_gradients(self._working_copy(self.buffers["residuals"].flat(bucket)), bucket)
        sizes = [parameter.numel() for parameter in bucket.parameters]
        factored, whole = [], []
        for parameter, piece, result in zip(
            bucket.parameters, residual.split(sizes), bucket.flat.split(sizes), strict=True
        ):
            if self._is_worth_factoring(parameter):
                matrix = piece.view(len(parameter), -1)
                factored.append(
                    (matrix, self._working_copy(self._right_factor(parameter)), result.view_as(matrix))
                )
            else:
                whole.append((piece, result))
        lefts = [matrix @ right for matrix, right, _ in factored]
        totals, wait = self._all_reduce(lefts + [piece for piece, _ in whole])

        def complete() -> None:
            wait()
            for (piece, result), total in zip(whole, totals[len(factored) :], strict=True):
                result.copy_(self._scaled(total))
                piece.zero_()
            if factored:
                self._second_round(factored, [torch.linalg.qr(left).Q for left in totals[: len(factored)]])

        return complete

    def traffic(self, parameter: Tensor, density: float | None) -> tuple[float, float]:
        elements = self._factor_size(parameter) if self._is_worth_factoring(parameter) else parameter.numel()
        return 4 * elements, 0

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        return {**super().state_dict(names), "factors": {names[p]: q for p, q in self._right_factors.items()}}

    def load(
        self,
        parameters: Mapping[str, Tensor],
        states: Sequence[Mapping[str, Any]],
        rank0_state: Mapping[str, Any],
    ) -> None:
        super().load(parameters, states, rank0_state)
        self._right_factors = {
            parameters[name]: factor.to(parameters[name].device, copy=True)
            for name, factor in rank0_state.get("factors", {}).items()
            if factor.shape[1] == self._rank
        }

    def _second_round(
        self, factored: Sequence[tuple[Tensor, Tensor, Tensor]], lefts: Sequence[Tensor]
    ) -> None:
        local_rights = [matrix.T @ left for (matrix, _, _), left in zip(factored, lefts, strict=True)]
        totals, wait = self._all_reduce(local_rights)
        for (matrix, _, _), left, local_right in zip(factored, lefts, local_rights, strict=True):
            matrix.addmm_(left, local_right.T, alpha=-1)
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
            generator = torch.Generator().manual_seed(0)  # the same on all ranks
            factor = torch.randn(parameter[0].numel(), self._rank, generator=generator)
            self._right_factors[parameter] = factor.to(parameter.device)
        return self._right_factors[parameter]

    def _factor_size(self, parameter: Tensor) -> int:
        return self._rank * (len(parameter) + parameter.numel() // len(parameter))

    def _is_worth_factoring(self, parameter: Tensor) -> bool:
        return parameter.dim() > 1 and 2 * self._factor_size(parameter) < parameter.numel()


def largest(values: Tensor, count: int) -> Tensor:
    """The indices of the `count` largest magnitudes. A threshold from a sample first excludes most values."""
    sample = values[::_SAMPLE_STRIDE].abs()
    rank = math.ceil(1.5 * count / _SAMPLE_STRIDE) + 4
    while len(sample) >= _MIN_SAMPLE_SIZE and rank < len(sample) / 4:
        candidates = _indices_above(values, sample.topk(rank, sorted=False).values.min())
        if len(candidates) >= count:
            return candidates[values[candidates].abs().topk(count, sorted=False).indices]
        rank *= 3
    return values.abs().topk(count, sorted=False).indices


def _indices_above(values: Tensor, threshold: Tensor) -> Tensor:
    """Indices of magnitudes above `threshold`. Searching by block reads far less memory than a full mask."""
    whole = len(values) // _BLOCK_SIZE * _BLOCK_SIZE
    blocks = values[:whole].view(-1, _BLOCK_SIZE)
    rows = (torch.maximum(blocks.amax(1), -blocks.amin(1)) > threshold).nonzero()[:, 0]
    row, column = (blocks[rows].abs() > threshold).nonzero(as_tuple=True)
    rest = (values[whole:].abs() > threshold).nonzero()[:, 0]
    return torch.cat([rows[row] * _BLOCK_SIZE + column, whole + rest])
