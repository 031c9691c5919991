"""A gradient sync that times its first steps and the link, and then settles on a plan."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from dali_imagenet.distributed.buckets import Bucket, BucketPlan, Delayed, by_dtype
from dali_imagenet.distributed.planner import Problem
from dali_imagenet.distributed.reducers import Reducer
from dali_imagenet.distributed.sync import GradientSync
from dali_imagenet.parallel.adaptive.measuring import measure_link, measure_way
from dali_imagenet.parallel.adaptive.profile import Profile

log = logging.getLogger(__name__)


class Listed:
    """A plan of given buckets. Parameters that they lack go last."""

    overlaps_backward = True

    def __init__(self, groups: Sequence[Sequence[Tensor]]) -> None:
        self._groups = groups

    def group(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        trainable, listed = set(parameters), {parameter for group in self._groups for parameter in group}
        groups = [*self._groups, [parameter for parameter in parameters if parameter not in listed]]
        return [alike for group in groups for alike in by_dtype([p for p in group if p in trainable])]


class AdaptiveSync(GradientSync):
    """It chooses among `densities` for each bucket, and without a `merge`, the buckets too.

    A saved plan is kept if it was made for the same `purpose`.
    """

    def __init__(
        self,
        make_reducer: Callable[[], Reducer],
        merge: BucketPlan | None,
        densities: Sequence[float | None],
        purpose: str,
    ) -> None:
        super().__init__(Delayed(), make_reducer())
        self._make_reducer, self._merge, self._densities, self._purpose = (
            make_reducer,
            merge,
            densities,
            purpose,
        )
        self._profile: Profile | None = None
        self._is_communicating = False  # and not only accumulating
        self._density_of: dict[Tensor, float | None] = {}
        self.decision: dict[str, Any] | None = None  # rank 0's, in plain values

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        self._profile = Profile(self._parameters[0].device) if self._has_peers else None

    def why_not_capturable(self) -> str | None:
        timed = "adaptive merging times the layers from the host" if self._has_peers else None
        return super().why_not_capturable() or timed

    def begin(self) -> None:
        super().begin()
        self._is_communicating = True
        if self._profile:
            self._profile.begin_backward()

    def note_gradient(self, parameter: Tensor) -> None:
        if self._profile and self._is_communicating:
            self._profile.mark(parameter)
        super().note_gradient(parameter)

    def finish(self) -> None:
        self._is_communicating = False
        if self._profile:
            self._profile.mark("end")
        super().finish()
        if self._profile:
            self._profile.mark("sent")
            if self._profile.is_complete:
                self._decide(self._profile)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "plan": self.decision}

    def load_states(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        super().load_states(states)
        decision = states[min(states)].get("plan") if states else None
        if decision and decision["purpose"] == self._purpose:
            self._adopt(decision)

    def _decide(self, profile: Profile) -> None:
        """Of several dtypes, the largest is planned. The others, such as BatchNorm's fp32, go last."""
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        layers = max(by_dtype(trainable), key=lambda group: sum(map(Tensor.numel, group)))[::-1]
        ready = profile.ready(layers)
        if self._merge is None:
            order = np.argsort(ready, kind="stable")
            layers, ready = [layers[number] for number in order], ready[order]
        link = measure_link(layers[0].device)
        ways = [measure_way(self._make_reducer, layers, density) for density in self._densities]
        problem = Problem(
            np.maximum.accumulate(ready), np.array([layer.numel() for layer in layers]), link, ways
        )
        ends = (
            list(accumulate(map(len, self._merge.group(layers[::-1]))))
            if self._merge
            else problem.best_ends()
        )
        seconds, chosen = problem.predict(ends)
        self.problem, self.layers, self.rest = problem, layers, profile.rest()
        names = [self._names[layer] for layer in layers]
        decision = {
            "purpose": self._purpose,
            "buckets": [names[start:end] for start, end in zip([0, *ends], ends, strict=False)],
            "densities": [way.density for way in chosen],
            "seconds": self.rest + seconds,
        }
        dist.broadcast_object_list(shared := [decision], src=0)
        self._adopt(shared[0])
        log.info("%s", _in_words(shared[0], problem))

    def _adopt(self, decision: dict[str, Any]) -> None:
        named = {name: parameter for parameter, name in self._names.items()}
        groups = [[named[name] for name in names] for names in decision["buckets"]]
        self._density_of = {
            group[0]: density for group, density in zip(groups, decision["densities"], strict=True)
        }
        self.plan, self.decision, self._profile, self._layout = Listed(groups), decision, None, []

    def _watches(self) -> bool:
        return True

    def _make_buckets(self, trainable: Sequence[Tensor]) -> list[Bucket]:
        return [Bucket(group, self._density_of.get(group[0])) for group in self.plan.group(trainable)]


def _in_words(decision: Mapping[str, Any], problem: Problem) -> str:
    buckets, seconds = decision["buckets"], decision["seconds"]
    densities = [density for density in decision["densities"] if density]
    counts = [f"{densities.count(d)} {'dense' if d == 1 else f'at {d:g}'}" for d in sorted(set(densities))]
    latency, per_byte = problem.link.reduce
    return (
        f"Gradients travel in {', '.join([f'{len(buckets)} bucket(s)', *counts])}. An all-reduce takes "
        f"{latency * 1e3:.2g} ms, at {8e-9 / per_byte:.3g} Gbit/s. A step should take {seconds:.3g} s."
    )
