"""How many cores a rank really has, and the thread counts that follow."""

import math
import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from dali_imagenet.distributed.world import World

_MOST_THREADS_FOR_GPU_DECODING = 8  # each one holds decoder buffers on the GPU


def claim_cores(world: World) -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    neighbours = [cores for other, cores in world.gather((host, allowed)) if other == host]
    return fair_share(allowed, neighbours, cpu_quota())


def own_cores() -> int:
    """For a process that has no other ranks."""
    return claim_cores(World())


def fair_share(allowed: set[int], neighbours: Sequence[set[int]], quota: float) -> int:
    """Each core is divided among the ranks that may run on it; `neighbours` includes this rank."""
    users = Counter(core for cores in neighbours for core in cores)
    share = min(sum(1 / users[core] for core in allowed), quota / len(neighbours))
    return max(1, int(share + 1e-6))


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that a container allows. Threads beyond it only get throttled."""
    groups = [root]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                groups += [root / group for group in (own, *own.parents)]
    limits = [[group / "cpu.max"] for group in groups]
    limits.append([root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"])  # cgroup v1
    return min(map(_quota_in, limits))


def set_threads(cores: int, workers: int | None, decodes_on_gpu: bool) -> int:
    """Size torch's thread pool, and return the loader's thread count."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    is_launchers_default = chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    if not chosen or is_launchers_default:
        torch.set_num_threads(cores)
    return workers or loader_threads(cores, decodes_on_gpu)


def loader_threads(cores: int, decodes_on_gpu: bool) -> int:
    return min(cores, _MOST_THREADS_FOR_GPU_DECODING) if decodes_on_gpu else cores


def _quota_in(files: list[Path]) -> float:
    try:
        quota, period = (int(word) for file in files for word in file.read_text().split())
    except (OSError, ValueError):  # no such group, or "max"
        return math.inf
    return quota / period if quota > 0 else math.inf
