"""Running the job: training or evaluation, on one rank or as one of many."""

import logging
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.config.precedence import ConfigLayers
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.jobs.evaluate import (
    evaluate,
)
from dali_imagenet.jobs.openset import evaluate_open_set
from dali_imagenet.jobs.profile import profile_job
from dali_imagenet.jobs.setup import set_up
from dali_imagenet.jobs.summary import describe
from dali_imagenet.jobs.train import train
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import init_distributed
from dali_imagenet.launch.signals import Stopped

log = logging.getLogger(__name__)


def run(config: Config, hooks: Sequence[Hook] = ()) -> dict[str, float]:
    """Do what `dali-imagenet train` does, and return `top1`, `top5` and `images_per_s`.

    Settings that differ from the defaults, or the recipe's, count as flags, and so override a checkpoint's.
    """
    given = _as_flags(config)
    started, placement = time.time(), read_placement(config.local_rank)
    with init_distributed(placement, config.device != "cpu", config.seconds("timeout")) as world:
        try:
            return run_job(ConfigLayers(given), world, started, hooks)
        except Stopped as stop:
            status = stop.status
    raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)


def _as_flags(config: Config) -> dict[str, Any]:
    given: dict[str, Any] = {"recipe": config.recipe} if config.recipe else {}
    while True:  # one setting can displace others of the recipe, which then differ too
        implied = Config(**given)
        more = {name: value for name in OPTIONS if (value := getattr(config, name)) != getattr(implied, name)}
        if not more:
            return given
        given |= more


def run_job(
    layers: ConfigLayers, world: World, started: float, hooks: Sequence[Hook] = ()
) -> dict[str, float]:
    with ExitStack() as cleanup:
        with world.share_errors():
            job = set_up(layers, world, cleanup, started, hooks)
        if world.is_main:
            describe(job, world)
        scoring = evaluate_open_set if job.config.openset else evaluate
        action = profile_job if job.config.prof else scoring if job.config.evaluate else train
        top1, top5, images_per_s = action(job, world)
    if world.is_main:
        print(f"##Top-1 {top1:.6f}\n##Top-5 {top5:.6f}\n##Perf {images_per_s:.2f}", flush=True)
    return {"top1": top1, "top5": top5, "images_per_s": images_per_s}
