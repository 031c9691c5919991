"""The trace of --prof."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from dali_imagenet.distributed.world import World
from dali_imagenet.utils.files import replacing

log = logging.getLogger(__name__)

# Only one profiler at a time can listen to CUDA.
_SIGNS_OF_NVIDIAS_PROFILERS = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")


@contextmanager
def traced(folder: Path, device: torch.device, world: World) -> Iterator[None]:
    """Rank 0 writes folder/trace.json."""
    if not world.is_leader or any(name in os.environ for name in _SIGNS_OF_NVIDIAS_PROFILERS):
        yield
        return
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        yield
    with replacing(folder / "trace.json") as scratch:
        profiler.export_chrome_trace(str(scratch))
    log.info("Wrote %s. Open it in Perfetto or chrome://tracing.", folder / "trace.json")
