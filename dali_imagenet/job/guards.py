"""What watches over a rank, in training and in evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager

from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.hooks.progress import RankProgress
from dali_imagenet.hooks.watchdog import Watchdog
from dali_imagenet.jobs.setup import Job
from dali_imagenet.launch.process_group import COMPILING_TIME, USUAL_TIMEOUT

_STARTING_SECONDS = 30  # for the loader, cuDNN's autotuning and NCCL to get going


@contextmanager
def guards(job: Job, world: World) -> Iterator[list[Hook]]:
    config = job.config
    hooks: list[Hook] = [RankProgress(config.print_freq)] if config.rank_logs else []
    timeout = config.seconds("timeout") or (USUAL_TIMEOUT if world.size > 1 else None)
    if timeout is None:
        yield hooks
        return
    allowance = _STARTING_SECONDS if config.compile == "off" else COMPILING_TIME.total_seconds()
    watchdog = Watchdog(timeout, allowance, world)
    with watchdog.watching():
        yield [*hooks, watchdog]
