"""Connecting to Ray, and a group of actors that start, are called and end together."""

import logging
import os
import site
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray import cloudpickle
from ray.exceptions import ActorUnschedulableError, ObjectLostError, RayActorError, WorkerCrashedError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dali_imagenet.launch.environment import LOOPBACK, LOOPBACK_INTERFACE, is_lost_peer
from dali_imagenet.utils.errors import UserError, WorkerLostError, first_line

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5
_TOKEN = ".ray/auth_token"

_users: list[object] = []
_ours = ExitStack()
_token = bytearray()  # Ray remembers its first for the life of the process, so each later home needs that one

_LOSSES = (RayActorError, ActorUnschedulableError, ObjectLostError, WorkerCrashedError)
_PLACING_SECONDS = 10
_FIRST_PATIENCE_SECONDS, _PATIENCE_AFTER_A_LOSS_SECONDS = 30, 600
_GRACE_SECONDS = 3  # for the other workers to fail too, or to show the real cause
_PASSED_ON = ("NCCL_", "GLOO_", "TORCH_", "HF_", "IMAGENET_DIR", "XDG_CACHE_HOME")


@contextmanager
def connect_to_ray(address: str | None = None) -> Iterator[None]:
    """What this starts, the last of its users ends."""
    if not ray.is_initialized():
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        _ours.enter_context(_local_ray() if address == "local" else _cluster_at(address))
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _ours.close()


@contextmanager
def _cluster_at(address: str) -> Iterator[None]:
    try:
        place = urlsplit(address if "//" in address else f"//{address}")
        if address != "auto":  # Ray itself would try for many minutes
            if place.port is None:
                raise ValueError("an address is HOST:PORT, or auto")
            socket.create_connection((place.hostname, place.port), _PATIENCE_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot reach a Ray cluster at {address}: {first_line(error)}.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _local_ray() -> Iterator[None]:
    """Without a bootstrap file in its home, Ray asks cloud metadata addresses where it runs."""
    # Not in TMPDIR, which may be too long a path for Ray's sockets.
    place = os.environ.get("RAY_TMPDIR", "/tmp")
    with tempfile.TemporaryDirectory(prefix="ray-", dir=place, ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        token, users_token = Path(scratch, _TOKEN), Path.home() / _TOKEN
        if known := _token or (users_token.is_file() and users_token.read_bytes()):
            token.parent.mkdir(0o700)
            token.touch(0o600)
            token.write_bytes(known)
        quiet = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
        try:
            with mock.patch.dict(os.environ, quiet):
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=scratch)
            _token[:] = token.read_bytes() if token.is_file() else b""
            yield
        finally:
            ray.shutdown()


@dataclass(frozen=True)
class Failure:
    """An exception that a call raised. The worker is still there."""

    pickled: bytes | None
    text: str
    is_lost_peer: bool


class Worker:
    held: Any = None  # what the calls keep between them

    def location(self) -> tuple[str, str, list[str], int]:
        """Its node, that node's address, its GPUs and a free port."""
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        node = ray.get_runtime_context().get_node_id()
        return node, ray.util.get_node_ip_address(), list(map(str, ray.get_gpu_ids())), port

    def configure(self, environment: Mapping[str, str], home: str, folder: str, paths: Sequence[str]) -> None:
        """Take the driver's places, where this node has them."""
        os.environ.update(environment)
        if Path(home).is_dir():
            os.environ["HOME"] = home
        with suppress(OSError):
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]

    def call(self, pickled: bytes) -> Any:
        """The function is unpickled only now, when the modules that it needs can be found."""
        try:
            return cloudpickle.loads(pickled)(self)
        except Exception as error:
            return Failure(_pickled(error), "".join(traceback.format_exception(error)), is_lost_peer(error))


def _pickled(error: Exception) -> bytes | None:
    try:
        cloudpickle.loads(content := cloudpickle.dumps(error))
    except Exception:  # any type of the user's
        return None
    return content


Call = Callable[[Worker], Any]


def capacity(use_gpu: bool) -> int:
    """How many workers the living nodes could hold, were they idle."""
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return sum(int(min(node.get(name, 0) for name in _bundle(use_gpu))) for node in nodes)


def free_capacity(use_gpu: bool) -> int:
    return int(min(ray.available_resources().get(name, 0) for name in _bundle(use_gpu)))


class WorkerGroup:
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
                        ray.get(worker.location.remote(), timeout=_GRACE_SECONDS)
        self._placement = None

    def _start(self, use_gpu: bool, threads: int) -> None:
        actor = ray.remote(num_cpus=1, num_gpus=int(use_gpu), max_concurrency=threads)(Worker)
        strategies = (
            PlacementGroupSchedulingStrategy(self._placement, number) for number in range(self.size)
        )
        self._workers = [actor.options(scheduling_strategy=strategy).remote() for strategy in strategies]
        found = _get([worker.location.remote() for worker in self._workers])
        order = sorted(range(self.size), key=lambda number: found[number][0])
        self._workers, found = (
            [self._workers[number] for number in order],
            [found[number] for number in order],
        )
        places = (str(Path.home()), str(Path.cwd()), [str(Path(path).absolute()) for path in sys.path])
        _get(
            [
                worker.configure.remote(_environment(rank, found), *places)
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
    if wanted > capacity(use_gpu) and not may_shrink:
        raise UserError(
            f"{wanted} workers need {each} each, but the Ray cluster has room for {capacity(use_gpu)}. "
            "Ask for fewer, or add nodes."
        )
    deadline = time.monotonic() + (_PATIENCE_AFTER_A_LOSS_SECONDS if may_shrink else _FIRST_PATIENCE_SECONDS)
    count = max(1, min(wanted, capacity(use_gpu)))
    while time.monotonic() < deadline:
        placement = ray.util.placement_group([_bundle(use_gpu)] * count)
        if placement.wait(_PLACING_SECONDS):
            return placement, count
        ray.util.remove_placement_group(placement)
        log.warning("Waiting for the Ray cluster to have room for %d worker(s).", count)
        if may_shrink:  # a node that has just gone is still listed
            count = max(1, min(count - 1, capacity(use_gpu), free_capacity(use_gpu)))
    raise UserError(
        f"{count} worker(s) need {each} each, "
        f"but the Ray cluster has free room for {free_capacity(use_gpu)}. "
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
