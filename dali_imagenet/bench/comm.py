"""Each way of sending gradients, timed over the job's real link."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

import torch

from dali_imagenet.bench.baselines.loops import SGD_SETTINGS, ddp_peers
from dali_imagenet.bench.step import Workload
from dali_imagenet.bench.timer import ratios, spread
from dali_imagenet.config.flags import parse_train_flags
from dali_imagenet.config.options import Config
from dali_imagenet.distributed.adaptive import PROFILED_STEPS, WARM_UP_STEPS, AdaptiveSync, measure_method
from dali_imagenet.distributed.factory import make_reducer, make_sync
from dali_imagenet.distributed.planner import MergeProblem
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.utils.errors import UserError

BASELINE, _PROFILER = "--merge delayed", "--merge adaptive"
_PREDICTED_RANKS = (8, 64, 1024)
_TURN_SECONDS, _MOST_STEPS_IN_A_TURN = 0.5, 20
_WORTH_A_CHANGE = {"exact": 1.05, "compressed": 1.2}

Steps = Callable[[int], float]
"""Takes that many steps, and returns their seconds."""


class _Ours(Hook):
    def __init__(self, flags: str, workload: Workload) -> None:
        self.config, model, batch = (
            Config(**parse_train_flags(flags.split())),
            workload.model(),
            workload.batch(),
        )
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.SGD(model.parameters(), **SGD_SETTINGS, fused=True)
        self.sync, self._batch = make_sync(self.config), (batch.images, batch.labels)
        self._trainer = Trainer(model, optimizer, precision=workload.precision, sync=self.sync, hooks=[self])
        if isinstance(self.sync, AdaptiveSync):
            self(WARM_UP_STEPS + PROFILED_STEPS)

    def __call__(self, steps: int) -> float:
        self._trainer.train_loader = [self._batch] * steps
        started = time.perf_counter()
        self._trainer.train_epoch()
        return self._ended - started

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        if phase.batches_done == phase.batches:  # before the ranks pool their figures
            if trainer.device.type == "cuda":
                torch.cuda.synchronize()
            self._ended = time.perf_counter()


@dataclass(frozen=True)
class _Turn:
    seconds: float
    counted_bytes: float


def compare_syncs(
    workload: Workload,
    choices: Sequence[str],
    rounds: int,
    with_peers: bool,
    interface: str | None,
    world: World,
) -> dict[str, Any]:
    count_bytes = partial(_interface_bytes, interface)
    with world.share_errors():
        count_bytes()
    ours = {flags: _Ours(flags, workload) for flags in dict.fromkeys([BASELINE, _PROFILER, *choices])}
    turns = _take_turns({**ours, **(ddp_peers(workload) if with_peers else {})}, rounds, count_bytes, world)
    profiler = ours[_PROFILER].sync
    assert isinstance(profiler, AdaptiveSync)
    seconds = {name: [turn.seconds for turn in own] for name, own in turns.items()}
    results: dict[str, dict[str, Any]] = {}
    for name, own in turns.items():
        results[name] = {
            "seconds": spread(seconds[name]),
            "speed_up": ratios(seconds[BASELINE], seconds[name]),
        }
        results[name]["rounds"] = seconds[name]
        if interface:
            results[name]["interface_bytes"] = median(turn.counted_bytes for turn in own)
        if name in ours:
            results[name] |= _bytes_and_predictions(ours[name], profiler)
    link = profiler.problem.link
    return {
        **{"arch": workload.arch, "batch_size": workload.batch_size, "crop_size": workload.crop},
        **{"ranks": world.size, "device": workload.device.type, "rounds": rounds},
        "link": {"latency_s": link.reduce.fixed, "all_reduce_bits_per_s": 8 / link.reduce.slope},
        "compute_s": profiler.rest + float(profiler.problem.ready[-1]),
        "choices": results,
        "best": _best(ours, {name: median(own) for name, own in seconds.items()}),
    }


def _take_turns(
    candidates: dict[str, Steps], rounds: int, count_bytes: Callable[[], int], world: World
) -> dict[str, list[_Turn]]:
    lengths = {}
    for name, steps in candidates.items():  # this warms them up too
        lengths[name] = max(1, min(int(_TURN_SECONDS / max(world.gather(steps(1)))), _MOST_STEPS_IN_A_TURN))
    turns: dict[str, list[_Turn]] = {name: [] for name in candidates}
    for number in range(rounds):
        for name in reversed(list(candidates)) if number % 2 else candidates:
            world.barrier()
            before, seconds = count_bytes(), candidates[name](lengths[name])
            seconds = max(world.gather(seconds))
            turns[name].append(_Turn(seconds / lengths[name], (count_bytes() - before) / lengths[name]))
    return turns


def _bytes_and_predictions(choice: _Ours, profiler: AdaptiveSync) -> dict[str, Any]:
    sync = choice.sync
    if isinstance(sync, AdaptiveSync):
        problem, rest, ends = sync.problem, sync.rest, None
    else:
        method = measure_method(partial(make_reducer, choice.config), profiler.layers, None)
        problem, rest = replace(profiler.problem, methods=[method]), profiler.rest
        ends = list(accumulate(map(len, sync.plan.group(profiler.layers[::-1]))))

    def predicted(at_scale: MergeProblem) -> float:
        return rest + at_scale.predict(ends or at_scale.best_ends())[0]

    ranks, sent = problem.link.ranks, 0.0
    own_ends = ends or problem.best_ends()
    for start, end, method in zip([0, *own_ends], own_ends, problem.predict(own_ends)[1], strict=False):
        sent += method.payloads[start:end].sum() * (ranks - 1) * (1 if method.gathers else 2 / ranks)
    scaled = {
        count: predicted(replace(problem, link=problem.link.among(count))) for count in _PREDICTED_RANKS
    }
    return {
        "bytes": sent,
        "buckets": len(own_ends),
        "predicted_s": predicted(problem),
        "predicted_s_at": scaled,
    }


def _best(ours: dict[str, _Ours], seconds: dict[str, float]) -> dict[str, str]:
    """The default stands unless another is clearly faster, and compression has to gain more."""
    exact = [name for name in ours if ours[name].config.compressor_in_use == "none"]
    best, standing = {}, BASELINE
    for kind, names in (("exact", exact), ("compressed", list(ours))):
        fastest = min(names, key=seconds.__getitem__)
        standing = best[kind] = (
            fastest if seconds[fastest] * _WORTH_A_CHANGE[kind] < seconds[standing] else standing
        )
    return best


def _interface_bytes(interface: str | None) -> int:
    if interface is None:
        return 0
    counters = Path("/proc/self/net/dev")
    for line in counters.read_text().splitlines() if counters.exists() else ():
        name, _, numbers = line.partition(":")
        if name.strip() == interface:
            return int(numbers.split()[8])
    raise UserError(f"There are no counters for the network interface {interface!r}.")
