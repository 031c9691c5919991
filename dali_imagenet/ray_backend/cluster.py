"""A set of workers that start, are called and end together."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import ActorUnschedulableError, ObjectLostError, RayActorError, WorkerCrashedError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dali_imagenet.cluster.worker import Call, Failure, Worker
from dali_imagenet.launch.environment import LOOPBACK, LOOPBACK_INTERFACE
from dali_imagenet.utils.errors import UserError, WorkerLostError, first_line

log = logging.getLogger(__name__)

_LOSSES = (RayActorError, ActorUnschedulableError, ObjectLostError, WorkerCrashedError)
_PLACING_SECONDS = 10
_FIRST_PATIENCE_SECONDS, _PATIENCE_AFTER_A_LOSS_SECONDS = 30, 600
_GRACE_SECONDS = 3  # for the other workers to fail too, or to show the real cause
_PASSED_ON = ("NCCL_", "GLOO_", "TORCH_", "HF_", "IMAGENET_DIR", "XDG_CACHE_HOME")


def room(use_gpu: bool) -> int:
    """How many workers the living nodes could hold, were they idle."""
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return sum(int(min(node.get(name, 0) for name in _bundle(use_gpu))) for node in nodes)


def free_room(use_gpu: bool) -> int:
    return int(min(ray.available_resources().get(name, 0) for name in _bundle(use_gpu)))


class Group:
    """With `may_shrink`, it has as many of `wanted` as fit. `threads` calls may run at once on a worker."""

    def __init__(self, wanted: int, use_gpu: bool, may_shrink: bool, threads: int = 1) -> None:
        self._workers: list[Any] = []
        self._placement, self.size = _place(wanted, use_gpu, may_shrink)
        try:
            self._start(use_gpu, threads)
        except BaseException:
            self.end()
            raise

    @property
    def is_running(self) -> bool:
        return bool(self._workers)

    def call(self, function: Call, meanwhile: Callable[[], object] | None = None) -> list[Any]:
        """On all workers. If some fail and others do not, the group ends: those may wait for ever."""
        try:
            pickled = ray.put(cloudpickle.dumps(function))
        except Exception as error:  # pickling runs the user's code
            raise UserError(f"This cannot be sent to the workers: {first_line(error)}.") from error
        try:
            results, failures = self._collect(
                [worker.call.remote(pickled) for worker in self._workers], meanwhile
            )
        except BaseException:
            self.end()
            raise
        if not failures:
            return [results[rank] for rank in range(self.size)]
        causes = {rank: failure for rank, failure in failures.items() if not failure.is_lost_peer}
        if len(causes) < self.size:
            self.end()
        if not causes:
            raise WorkerLostError("The workers have lost each other.")
        raise _raised_again(min(causes), causes[min(causes)])

    def tell(self, function: Call) -> list[Any]:
        """Beside a call that is under way, and without waiting."""
        return [worker.call.remote(cloudpickle.dumps(function)) for worker in self._workers]

    def end(self) -> None:
        workers, self._workers = self._workers, []
        if ray.is_initialized() and self._placement is not None:
            for worker in workers:
                ray.kill(worker)
            ray.util.remove_placement_group(self._placement)
            for worker in workers:  # until it is gone, and has let go of its GPU and of the run's folder
                with suppress(ray.exceptions.RayError):
                    for _ in range(100):
                        ray.get(worker.whereabouts.remote(), timeout=_GRACE_SECONDS)
        self._placement = None

    def _start(self, use_gpu: bool, threads: int) -> None:
        actor = ray.remote(num_cpus=1, num_gpus=int(use_gpu), max_concurrency=threads)(Worker)
        strategies = (
            PlacementGroupSchedulingStrategy(self._placement, number) for number in range(self.size)
        )
        self._workers = [actor.options(scheduling_strategy=strategy).remote() for strategy in strategies]
        found = _get([worker.whereabouts.remote() for worker in self._workers])
        order = sorted(range(self.size), key=lambda number: found[number][0])
        self._workers, found = (
            [self._workers[number] for number in order],
            [found[number] for number in order],
        )
        places = (str(Path.home()), str(Path.cwd()), [str(Path(path).absolute()) for path in sys.path])
        _get(
            [
                worker.settle.remote(_environment(rank, found), *places)
                for rank, worker in enumerate(self._workers)
            ]
        )

    def _collect(
        self, calls: list[Any], meanwhile: Callable[[], object] | None
    ) -> tuple[dict[int, Any], dict[int, Failure]]:
        results, failures, waiting, deadline = {}, {}, list(calls), float("inf")
        while waiting and time.monotonic() < deadline:
            done, waiting = ray.wait(waiting, timeout=0.2)
            for call, result in zip(done, _get(done), strict=True):
                results[calls.index(call)] = result
                if isinstance(result, Failure):
                    failures[calls.index(call)] = result
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if meanwhile:
                meanwhile()
        return results, failures


def _bundle(use_gpu: bool) -> dict[str, float]:
    return {"CPU": 1, "GPU": 1} if use_gpu else {"CPU": 1}


def _place(wanted: int, use_gpu: bool, may_shrink: bool) -> tuple[Any, int]:
    each = "a CPU and a GPU" if use_gpu else "a CPU"
    if wanted > room(use_gpu) and not may_shrink:
        raise UserError(
            f"{wanted} workers need {each} each, but the Ray cluster has room for {room(use_gpu)}. "
            "Ask for fewer, or add nodes."
        )
    deadline = time.monotonic() + (_PATIENCE_AFTER_A_LOSS_SECONDS if may_shrink else _FIRST_PATIENCE_SECONDS)
    count = max(1, min(wanted, room(use_gpu)))
    while time.monotonic() < deadline:
        placement = ray.util.placement_group([_bundle(use_gpu)] * count)
        if placement.wait(_PLACING_SECONDS):
            return placement, count
        ray.util.remove_placement_group(placement)
        log.warning("Waiting for the Ray cluster to have room for %d worker(s).", count)
        if may_shrink:  # a node that has just gone is still listed
            count = max(1, min(count - 1, room(use_gpu), free_room(use_gpu)))
    raise UserError(
        f"{count} worker(s) need {each} each, but the Ray cluster has free room for {free_room(use_gpu)}. "
        "Other jobs may hold the rest."
    )


def _environment(rank: int, found: list[Any]) -> dict[str, str]:
    nodes, addresses, gpus, ports = zip(*found, strict=True)
    neighbours = [other for other, node in enumerate(nodes) if node == nodes[rank]]
    is_one_machine = len(set(addresses)) == 1
    return {
        **({"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE} if is_one_machine else {}),
        **{name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)},
        "MASTER_ADDR": LOOPBACK if is_one_machine else addresses[0],
        "MASTER_PORT": str(ports[0]),
        **{"RANK": str(rank), "WORLD_SIZE": str(len(found)), "LOCAL_RANK": str(neighbours.index(rank))},
        # NCCL's fast paths between GPUs need each worker to see its neighbours' too.
        "CUDA_VISIBLE_DEVICES": ",".join(gpu for other in neighbours for gpu in gpus[other]),
    }


def _get(calls: list[Any]) -> list[Any]:
    try:
        return ray.get(calls)
    except _LOSSES as error:
        raise WorkerLostError(f"A worker was lost: {first_line(error)}") from error


def _raised_again(rank: int, failure: Failure) -> Exception:
    """Of its own type, where that can travel."""
    error = cloudpickle.loads(failure.pickled) if failure.pickled else RuntimeError(f"Worker {rank} failed.")
    error.add_note(f"\nOn worker {rank}:\n{failure.text.rstrip()}")
    return error
