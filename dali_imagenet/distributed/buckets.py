"""Bucket plans: which gradients are sent together, and when."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class BucketPlan(Protocol):
    @property
    def overlaps_backward(self) -> bool: ...

    def group(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        """Split the parameters into buckets of one dtype each, in a sending order that all ranks share."""
        ...


@dataclass(frozen=True)
class Delayed:
    """One bucket for each dtype, sent after backward."""

    overlaps_backward = False

    def group(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        return by_dtype(parameters)


@dataclass(frozen=True)
class Overlapped:
    """Last layers first. A bucket is closed at `threshold` elements, and is sent during backward."""

    threshold: int
    overlaps_backward = True

    def group(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        closed: list[list[Tensor]] = []
        filling: dict[torch.dtype, list[Tensor]] = {}
        for parameter in reversed(parameters):
            bucket = filling.setdefault(parameter.dtype, [])
            bucket.append(parameter)
            if sum(member.numel() for member in bucket) >= self.threshold:
                closed.append(filling.pop(parameter.dtype))
        return [*closed, *filling.values()]


class Triggered:
    """Last layers first. A bucket is closed by each of the `triggers`, and is sent during backward."""

    overlaps_backward = True

    def __init__(self, triggers: Iterable[Tensor]) -> None:
        self._triggers = set(triggers)

    def group(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        runs: list[list[Tensor]] = [[]]
        for parameter in reversed(parameters):
            runs[-1].append(parameter)
            if parameter in self._triggers:
                runs.append([])
        return [bucket for run in runs for bucket in by_dtype(run)]


def by_dtype(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    groups: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return list(groups.values())


class Bucket:
    """One flat buffer, of which each parameter's gradient becomes a view."""

    def __init__(self, parameters: Sequence[Tensor], density: float | None = None) -> None:
        self.parameters, self.density = list(parameters), density
        self.flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
        self.views = self.views_of(self.flat)

    def views_of(self, flat: Tensor) -> list[Tensor]:
        """A view of `flat` for each parameter, with the parameter's strides, which fused optimizers need."""
        pieces = flat.split([parameter.numel() for parameter in self.parameters])
        return [
            piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for parameter, piece in zip(self.parameters, pieces, strict=True)
        ]

    @torch.no_grad()
    def collect(self) -> None:
        """Copy the gradients into `flat`. A parameter that this rank did not use contributes zeros."""
        sources, targets = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
            elif parameter.grad is not view:
                sources.append(parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad)
                targets.append(view)
        if targets:
            torch._foreach_copy_(targets, sources)

    def assign_grads(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view
