"""The time that a merge of layers takes, and the merge that takes the least."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]

_MOST_RIVALS = 200  # only densities that differ between buckets can make more
_WORTH_A_LOWER_DENSITY = 0.9


class LinearCost(NamedTuple):
    """Seconds as a function of a size."""

    fixed: float = 0.0
    slope: float = 0.0

    def __call__(self, size: NDArray) -> Seconds:
        return self.fixed + self.slope * size


@dataclass(frozen=True)
class Link:
    """Of the bytes that one rank puts in. On a CPU, a message also takes time from backward."""

    ranks: int
    reduce: LinearCost
    gather: LinearCost
    reduce_load: LinearCost
    gather_load: LinearCost

    def among(self, ranks: int) -> Self:
        """If the collectives are rings, and each new hop is like the measured ones."""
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
    """To send layers: a reducer at one density."""

    density: float | None
    work: LinearCost  # of a bucket's elements: packing, selecting and unpacking
    payloads: NDArray  # each layer's bytes
    gathers: bool
    rounds: int = 1


@dataclass(frozen=True)
class MergeProblem:
    """Layers are in the order in which backward finishes them. `methods` go from the densest down."""

    ready: Seconds  # from the start of backward
    sizes: NDArray
    link: Link
    methods: Sequence[SendMethod]

    def costs(self, starts: NDArray, end: int) -> tuple[NDArray, Seconds, Seconds, Seconds]:
        """For the buckets from each of `starts` to `end`: their way, work, time on the link and load."""

        def total(values: NDArray) -> NDArray:
            return np.cumsum(values[:end][::-1])[::-1][starts]

        table, link = [], self.link
        for method in self.methods:
            lines = (link.gather, link.gather_load) if method.gathers else (link.reduce, link.reduce_load)
            each_round = total(method.payloads) / method.rounds
            table.append(
                [method.work(total(self.sizes)), *(method.rounds * line(each_round) for line in lines)]
            )
        work, sending, load = np.moveaxis(np.array(table), 1, 0)
        # Sending less costs accuracy, so a bucket takes the densest way that is about as fast as any.
        alone = work + sending
        choice = np.argmax(alone * _WORTH_A_LOWER_DENSITY <= alone.min(axis=0), axis=0)
        columns = np.arange(len(starts))
        return choice, work[choice, columns], sending[choice, columns], load[choice, columns]

    def predict(self, ends: Sequence[int]) -> tuple[float, list[SendMethod]]:
        """Seconds until all has arrived, and each bucket's way. A bucket stops before its entry of `ends`."""
        delay, link_free, methods = 0.0, 0.0, []
        for start, end in zip([0, *ends], ends, strict=False):
            choice, work, sending, load = (values[0] for values in self.costs(np.array([start]), end))
            link_free = max(link_free, self.ready[end - 1] + delay + work) + sending
            delay += work + load
            methods.append(self.methods[choice])
        return float(link_free), methods

    def best_ends(self) -> list[int]:
        """Dynamic programming over the layers.

        All that matters of the buckets so far is how long they have held backward up, and when the link is
        free. So at each layer, only the merges that no other beats in both are kept.
        """
        start, delay, link_free = np.zeros(1, np.int64), np.zeros(1), np.zeros(1)
        parent = [-1]
        for end in range(1, len(self.ready) + 1):
            _, work, sending, load = (values[start] for values in self.costs(np.arange(end), end))
            free = np.maximum(link_free, self.ready[end - 1] + delay + work) + sending
            if end == len(self.ready):
                break
            later = delay + work + load
            free = np.maximum(free, self.ready[end] + later)  # to be free sooner would gain nothing
            kept = _unbeaten(later, free)
            parent += kept.tolist()
            start = np.append(start, np.full(len(kept), end))
            delay, link_free = np.append(delay, later[kept]), np.append(link_free, free[kept])
        ends, state = [len(self.ready)], int(np.argmin(free))
        while state:
            ends.insert(0, int(start[state]))
            state = parent[state]
        return ends


def _unbeaten(first: Seconds, second: Seconds) -> NDArray[np.int64]:
    order = np.lexsort((second, first.round(12)))
    best_before = np.minimum.accumulate(np.append(np.inf, second[order][:-1]))
    kept = order[second[order] < best_before - 1e-12]
    return kept[np.linspace(0, len(kept) - 1, min(len(kept), _MOST_RIVALS)).round().astype(np.int64)]
