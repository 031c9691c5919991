"""Keeping a rank on the cores next to its GPU. Memory that it touches from then on is allocated there too."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dali_imagenet.distributed.world import World

_NODES = Path("/sys/devices/system/node")


def bind_to_gpu(device: torch.device, world: World, is_wanted: bool = True) -> None:
    """For every rank."""
    near: set[int] = set()
    if is_wanted and device.type == "cuda" and hasattr(os, "sched_setaffinity"):
        gpu: Any = torch.cuda.get_device_properties(device)
        near = cores_near(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
    host = socket.gethostname()
    neighbours = [cores for other, cores in world.gather((host, near)) if other == host and cores]
    if near:
        bind_to(share_of_cores(near, neighbours))


def cores_near(pci_address: str, devices: Path = Path("/sys/bus/pci/devices")) -> set[int]:
    """None, if the system does not say."""
    return _read_cores(devices / pci_address / "local_cpulist")


def share_of_cores(near: set[int], neighbours: Sequence[set[int]], nodes: Path = _NODES) -> set[int]:
    """`near`, and NUMA nodes that are next to no rank's GPU. `neighbours` is each local rank's `near`.

    Such a node goes to the closest ranks, and among those, to the ones with the fewest cores each.
    """
    folders = sorted(nodes.glob("node[0-9]*"), key=lambda folder: int(folder.name.removeprefix("node")))
    cores = [_read_cores(folder / "cpulist") for folder in folders]
    ranks = Counter(map(frozenset, neighbours))
    shares = {group: set(group) for group in ranks}
    for folder, spare in zip(folders, cores, strict=True):
        if any(spare & group for group in ranks):
            continue
        distances = list(zip(cores, _read_distances(folder), strict=False))
        claims = [
            (min((far for other, far in distances if other & group), default=0), len(shares[group]) / count)
            for group, count in ranks.items()
        ]
        shares[list(ranks)[claims.index(min(claims))]] |= spare
    return shares[frozenset(near)]


def bind_to(cores: set[int]) -> None:
    """Only ever narrows what a scheduler or `taskset` has allowed."""
    allowed = os.sched_getaffinity(0)
    if allowed & cores and allowed - cores:
        for thread in Path("/proc/self/task").iterdir():  # affinity belongs to each thread
            with suppress(OSError):
                os.sched_setaffinity(int(thread.name), allowed & cores)


def _read_cores(path: Path) -> set[int]:
    try:
        spans = [span.split("-") for span in path.read_text().split(",")]
        return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()


def _read_distances(node: Path) -> list[int]:
    try:
        return [int(word) for word in (node / "distance").read_text().split()]
    except (OSError, ValueError):
        return []
