"""PowerSGD (Vogels et al., 2019): a weight's gradient travels as two thin factors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.distributed.buckets import Bucket
from dali_imagenet.parallel.channel import Wait
from dali_imagenet.parallel.feedback import WithFeedback


class PowerSGD(WithFeedback):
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
        firsts, wait = self._add_up(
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
        totals, wait = self._add_up(own)
        for (matrix, _, _), left, share in zip(factored, lefts, own, strict=True):
            matrix.addmm_(left, share.T, alpha=-1)
        wait()
        for (_, right, result), left, total in zip(factored, lefts, totals, strict=True):
            right.copy_(total)
            result.copy_(left @ self._scaled(total).T)

    def _add_up(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Wait]:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        pieces = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        return [piece.view(tensor.shape) for piece, tensor in pieces], self.channel.add_up(flat)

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
