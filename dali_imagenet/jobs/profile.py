"""--prof: a few steps under torch's profiler."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from dali_imagenet.distributed.world import World
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.jobs.evaluate import (
    make_evaluator,
)
from dali_imagenet.jobs.setup import Job
from dali_imagenet.jobs.train import make_trainer, resume, starting_state
from dali_imagenet.utils.files import atomic_write
from dali_imagenet.utils.run_files import TRACE

log = logging.getLogger(__name__)

_PROFILED_STEPS = 10
_STEPS_TO_COMPILE = 4  # CUDA graphs are warmed up, then recorded, then replayed

# Only one profiler at a time can listen to CUDA.
_SIGNS_OF_NVIDIAS_PROFILERS = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")


def profile_job(job: Job, world: World) -> tuple[float, float, float]:
    if job.config.evaluate:
        trainer = make_evaluator(job)
    else:
        start = {**starting_state(job), "progress": None}
        resume(trainer := make_trainer(job, bool(job.config.cuda_graph)), job, start)
    with trainer.keep_graphs():
        if job.loaders.train and (job.config.compile != "off" or job.config.cuda_graph):
            trainer.train_epoch(_STEPS_TO_COMPILE)  # or that would swamp the trace
        trainer.hooks = [Progress(None, job.config.print_freq)] if world.is_main else []
        with traced(job.folder, job.device, world):
            trained = trainer.train_epoch(_PROFILED_STEPS) if job.loaders.train else None
            val = trainer.validate(_PROFILED_STEPS)
    return val["top1"], val["top5"], (trained or val)["images_per_s"]


@contextmanager
def traced(folder: Path, device: torch.device, world: World) -> Iterator[None]:
    """Rank 0 writes folder/trace.json."""
    if not world.is_main or any(name in os.environ for name in _SIGNS_OF_NVIDIAS_PROFILERS):
        yield
        return
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        yield
    with atomic_write(folder / TRACE) as scratch:
        profiler.export_chrome_trace(str(scratch))
    log.info("Wrote %s. Open it in Perfetto or chrome://tracing.", folder / TRACE)
