"""A gradient sync that times its first steps and the link, as in MG-WFBP and OMGS-SGD (Shi et al.)."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from dali_imagenet.distributed.buckets import Bucket, BucketPlan, Delayed, by_dtype
from dali_imagenet.distributed.planner import LinearCost, Link, MergeProblem, SendMethod
from dali_imagenet.distributed.reducers import Channel, Reducer, Wait
from dali_imagenet.distributed.sync import GradientSync

log = logging.getLogger(__name__)

WARM_UP_STEPS, PROFILED_STEPS = 3, 12
_TYPICAL = 0.3  # a quantile below the median, since other work on a machine only ever adds time

_SMALL_MESSAGES = 24
_FIRST_BYTES, _MOST_BYTES = 2**18, 2**26
_LONG_ENOUGH_SECONDS = 0.25  # also to use up the burst that a shaped link allows
_REPEATS = 3


class BackwardProfile:
    """On a GPU the marks are events in its stream, since the host runs ahead."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: list[dict[Tensor | str, Any]] = []

    @property
    def is_complete(self) -> bool:
        return len(self._steps) >= WARM_UP_STEPS + PROFILED_STEPS

    def begin_backward(self) -> None:
        self._steps.append({})
        self.mark("begin")

    def mark(self, what: Tensor | str) -> None:
        """A parameter; the "end" of backward; or the moment when all has been "sent"."""
        if self._device.type == "cuda":
            self._steps[-1][what] = torch.cuda.Event(enable_timing=True)
            self._steps[-1][what].record(torch.cuda.current_stream(self._device))
        else:
            self._steps[-1][what] = time.perf_counter()

    def ready(self, parameters: Sequence[Tensor]) -> NDArray[np.float64]:
        """Seconds into backward. One that got no gradient is known to be complete only at the end."""
        steps = self._steps[WARM_UP_STEPS:]
        seconds = [
            [self._between(step["begin"], step.get(p, step["end"])) for p in parameters] for step in steps
        ]
        return np.quantile(seconds, _TYPICAL, axis=0)

    def rest(self) -> float:
        """From one step's last message to the next one's backward: update, data, forward and accumulation."""
        pairs = zip(self._steps[WARM_UP_STEPS - 1 :], self._steps[WARM_UP_STEPS:], strict=False)
        seconds = [self._between(last["sent"], step["begin"]) for last, step in pairs if "sent" in last]
        return float(np.quantile(seconds, _TYPICAL))

    def _between(self, start: Any, end: Any) -> float:
        if self._device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


class FixedBuckets:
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
        self._profile: BackwardProfile | None = None
        self._is_communicating = False  # and not only accumulating
        self._density_of: dict[Tensor, float | None] = {}
        self.decision: dict[str, Any] | None = None  # rank 0's, in plain values

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        self._profile = BackwardProfile(self._parameters[0].device) if self._has_peers else None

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

    def _decide(self, profile: BackwardProfile) -> None:
        """Of several dtypes, the largest is planned. The others, such as BatchNorm's fp32, go last."""
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        layers = max(by_dtype(trainable), key=lambda group: sum(map(Tensor.numel, group)))[::-1]
        ready = profile.ready(layers)
        if self._merge is None:
            order = np.argsort(ready, kind="stable")
            layers, ready = [layers[number] for number in order], ready[order]
        link = measure_link(layers[0].device)
        methods = [measure_method(self._make_reducer, layers, density) for density in self._densities]
        problem = MergeProblem(
            np.maximum.accumulate(ready), np.array([layer.numel() for layer in layers]), link, methods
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
            "densities": [method.density for method in chosen],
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
        self.plan, self.decision, self._profile, self._layout = FixedBuckets(groups), decision, None, []

    def _watches(self) -> bool:
        return True

    def _make_buckets(self, trainable: Sequence[Tensor]) -> list[Bucket]:
        return [Bucket(group, self._density_of.get(group[0])) for group in self.plan.group(trainable)]


def _in_words(decision: Mapping[str, Any], problem: MergeProblem) -> str:
    buckets, seconds = decision["buckets"], decision["seconds"]
    densities = [density for density in decision["densities"] if density]
    counts = [f"{densities.count(d)} {'dense' if d == 1 else f'at {d:g}'}" for d in sorted(set(densities))]
    latency, per_byte = problem.link.reduce
    return (
        f"Gradients travel in {', '.join([f'{len(buckets)} bucket(s)', *counts])}. An all-reduce takes "
        f"{latency * 1e3:.2g} ms, at {8e-9 / per_byte:.3g} Gbit/s. A step should take {seconds:.3g} s."
    )


def measure_link(device: torch.device) -> Link:
    channel = Channel()
    reduce, reduce_load = _fit(channel.all_reduce, device, _MOST_BYTES)
    gather, gather_load = _fit(
        lambda tensor: channel.all_gather(tensor)[1], device, _MOST_BYTES // channel.size
    )
    return Link(channel.size, reduce, gather, reduce_load, gather_load)


def measure_method(
    make: Callable[[], Reducer], layers: Sequence[Tensor], density: float | None
) -> SendMethod:
    """On stand-ins for the layers, with a reducer of its own, so that no residual is touched."""
    smallest, elements = min(layers, key=Tensor.numel), sum(map(Tensor.numel, layers))
    fixed, whole = (_work(make(), some, density) for some in ([smallest], layers))
    reducer = make()
    reduced, gathered = np.array([reducer.traffic(layer, density) for layer in layers], np.float64).T
    work = LinearCost(fixed, max(whole - fixed, 0) / elements)
    return SendMethod(density, work, reduced + gathered, bool(gathered.any()), reducer.rounds)


def _fit(
    send: Callable[[Tensor], Wait], device: torch.device, most_bytes: int
) -> tuple[LinearCost, LinearCost]:
    """A queued message's time, and its processor time, from a tiny size and a large one."""

    def timed(size: int, count: int) -> np.ndarray:
        messages = [torch.zeros(size // 4, device=device) for _ in range(count)]
        _largest_of_all(0, device)  # to start together
        started = _clocks(device)
        for wait in list(map(send, messages)):
            wait()
        return (_clocks(device) - started) / count

    fixed = np.median([timed(64, _SMALL_MESSAGES) for _ in range(1 + _REPEATS)][1:], axis=0)
    size = _FIRST_BYTES
    while size < most_bytes and _largest_of_all(timed(size, 1)[0], device) < _LONG_ENOUGH_SECONDS:
        size *= 2
    slope = np.maximum(np.median([timed(size, 1) for _ in range(_REPEATS)], axis=0) - fixed, 1e-6) / size
    wall, processor = LinearCost(fixed[0], slope[0]), LinearCost(min(fixed), min(slope))
    return wall, processor if device.type == "cpu" else LinearCost()


@torch.no_grad()
def _work(reducer: Reducer, layers: Sequence[Tensor], density: float | None) -> float:
    reducer.channel, reducer.progress, device = Channel(is_silent=True), float("inf"), layers[0].device
    random, seconds = torch.Generator(device).manual_seed(0), []
    bucket = Bucket([layer.detach() for layer in layers], density)
    for stand_in in bucket.parameters:
        stand_in.grad = torch.empty_like(stand_in).normal_(generator=random)
    for _ in range(1 + _REPEATS):
        started = _clocks(device)[0]
        bucket.collect()
        reducer.start(bucket)()
        seconds.append(_clocks(device)[0] - started)
    return median(seconds[1:])


def _largest_of_all(value: float, device: torch.device) -> float:
    dist.all_reduce(tensor := torch.tensor([value], dtype=torch.float32, device=device), dist.ReduceOp.MAX)
    return tensor.item()


def _clocks(device: torch.device) -> np.ndarray:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return np.array([time.perf_counter(), time.process_time()])
