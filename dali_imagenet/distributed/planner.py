"""A cost model for merging layers into buckets, and the search for the fastest merge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]

_MAX_CANDIDATES = 200  # kept at each layer; there can be more only if buckets differ in density
_LOWER_DENSITY_GAIN = 0.9  # a lower density must cut a bucket's time below this fraction


class LinearCost(NamedTuple):
    """Seconds as a function of a size."""

    fixed: float = 0.0
    slope: float = 0.0

    def __call__(self, size: NDArray) -> Seconds:
        return self.fixed + self.slope * size


@dataclass(frozen=True)
class Link:
    """The time of each collective, as a function of the bytes that one rank contributes.

    The `_load` costs are the CPU time that a message takes away from backward, when training on a CPU.
    """

    ranks: int
    reduce: LinearCost
    gather: LinearCost
    reduce_load: LinearCost
    gather_load: LinearCost

    def among(self, ranks: int) -> Self:
        """Extrapolate to `ranks` ranks, assuming ring collectives whose hops are like the measured ones."""
        hops = (ranks - 1) / (self.ranks - 1)
        reduce, reduce_load = (
            LinearCost(a * hops, b * hops * self.ranks / ranks) for a, b in (self.reduce, self.reduce_load)
        )
        gather, gather_load = (LinearCost(a * hops, b * hops) for a, b in (self.gather, self.gather_load))
        return replace(
            self, ranks=ranks, reduce=reduce, gather=gather, reduce_load=reduce_load, gather_load=gather_load
        )


@dataclass(frozen=True)
class SendMethod:
    """The costs of one reducer at one density."""

    density: float | None
    work: LinearCost  # packing, selecting and unpacking, by the number of elements
    payloads: NDArray  # each layer's bytes
    gathers: bool  # uses all-gather instead of all-reduce
    rounds: int = 1


@dataclass(frozen=True)
class MergeProblem:
    """Layers are in the order in which backward finishes them. `methods` are sorted densest first."""

    ready: Seconds  # when each layer's gradient is ready, from the start of backward
    sizes: NDArray
    link: Link
    methods: Sequence[SendMethod]

    def costs(self, starts: NDArray, end: int) -> tuple[NDArray, Seconds, Seconds, Seconds]:
        """For the bucket from each of `starts` to `end`: the chosen method, work, link time and CPU load."""

        def total(values: NDArray) -> NDArray:
            return np.cumsum(values[:end][::-1])[::-1][starts]

        table, link = [], self.link
        for method in self.methods:
            send_cost = link.gather if method.gathers else link.reduce
            load_cost = link.gather_load if method.gathers else link.reduce_load
            each_round = total(method.payloads) / method.rounds
            sending = method.rounds * send_cost(each_round)
            load = method.rounds * load_cost(each_round)
            table.append([method.work(total(self.sizes)), sending, load])
        work, sending, load = np.moveaxis(np.array(table), 1, 0)
        # Sending less costs accuracy, so a bucket takes the densest method that is about as fast as any.
        alone = work + sending
        choice = np.argmax(alone * _LOWER_DENSITY_GAIN <= alone.min(axis=0), axis=0)
        columns = np.arange(len(starts))
        return choice, work[choice, columns], sending[choice, columns], load[choice, columns]

    def predict(self, ends: Sequence[int]) -> tuple[float, list[SendMethod]]:
        """Return the seconds until all buckets have arrived, and each one's method. `ends` are exclusive."""
        delay, link_free, methods = 0.0, 0.0, []
        for start, end in zip([0, *ends], ends, strict=False):
            choice, work, sending, load = (values[0] for values in self.costs(np.array([start]), end))
            link_free = max(link_free, self.ready[end - 1] + delay + work) + sending
            delay += work + load
            methods.append(self.methods[choice])
        return float(link_free), methods

    def best_ends(self) -> list[int]:
        """Return the bucket ends of the fastest merge, by dynamic programming over the layers.

        Only two things matter about the buckets so far: how long they have delayed backward, and when the
        link is free. So each layer keeps only the merges that no other merge beats in both.
        """
        start, delay, link_free = np.zeros(1, np.int64), np.zeros(1), np.zeros(1)
        parent = [-1]
        for end in range(1, len(self.ready) + 1):
            _, work, sending, load = (values[start] for values in self.costs(np.arange(end), end))
            free = np.maximum(link_free, self.ready[end - 1] + delay + work) + sending
            if end == len(self.ready):
                break
            new_delay = delay + work + load
            free = np.maximum(free, self.ready[end] + new_delay)  # a link that is free earlier gains nothing
            kept = _pareto_front(new_delay, free)
            parent += kept.tolist()
            start = np.append(start, np.full(len(kept), end))
            delay, link_free = np.append(delay, new_delay[kept]), np.append(link_free, free[kept])
        ends, state = [len(self.ready)], int(np.argmin(free))
        while state:
            ends.insert(0, int(start[state]))
            state = parent[state]
        return ends


def _pareto_front(first: Seconds, second: Seconds) -> NDArray[np.int64]:
    """The indices of the points that no other point beats in both values, thinned to `_MAX_CANDIDATES`."""
    order = np.lexsort((second, first.round(12)))
    best_before = np.minimum.accumulate(np.append(np.inf, second[order][:-1]))
    kept = order[second[order] < best_before - 1e-12]
    return kept[np.linspace(0, len(kept) - 1, min(len(kept), _MAX_CANDIDATES)).round().astype(np.int64)]
