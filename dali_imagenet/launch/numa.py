"""Keeping a rank on the cores next to its GPU. Memory that it touches from then on is allocated there too."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def bind_to_gpu(device: torch.device) -> None:
    if device.type == "cuda" and hasattr(os, "sched_setaffinity"):
        gpu: Any = torch.cuda.get_device_properties(device)
        bind_to(cores_near(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"))


def cores_near(pci_address: str, devices: Path = Path("/sys/bus/pci/devices")) -> set[int]:
    """None, if the system does not say."""
    try:
        spans = [span.split("-") for span in (devices / pci_address / "local_cpulist").read_text().split(",")]
        return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()


def bind_to(cores: set[int]) -> None:
    """Only ever narrows what a scheduler or `taskset` has allowed."""
    allowed = os.sched_getaffinity(0)
    if allowed & cores and allowed - cores:
        for thread in Path("/proc/self/task").iterdir():  # affinity belongs to each thread
            with suppress(OSError):
                os.sched_setaffinity(int(thread.name), allowed & cores)
