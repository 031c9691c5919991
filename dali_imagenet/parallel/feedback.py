"""Error feedback: what a reducer does not send now, it keeps for later."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dali_imagenet.distributed.buckets import Bucket
from dali_imagenet.distributed.reducers import Reducer


class Memory:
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


class WithFeedback(Reducer):
    """Residuals are unscaled, and divided by the number of ranks: their sum is what the mean still lacks."""

    has_memory = True

    def __init__(self) -> None:
        super().__init__()
        self.memories = {"residuals": Memory()}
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
