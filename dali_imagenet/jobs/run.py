"""Running the job: training or evaluation, on one rank or as one of many."""

import logging
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.config.precedence import Layers
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.predictions import Predictions
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.job.guards import guards
from dali_imagenet.jobs.evaluate import write_class_reports, write_predictions
from dali_imagenet.jobs.openset import evaluate_open_set
from dali_imagenet.jobs.profile import traced
from dali_imagenet.jobs.setup import Job, set_up
from dali_imagenet.jobs.summary import describe
from dali_imagenet.jobs.train import make_trainer, starting_state, take_up, train
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import joined
from dali_imagenet.launch.signals import Stopped
from dali_imagenet.run_dir.logs import json_line
from dali_imagenet.run_dir.paths import EVALUATION
from dali_imagenet.utils.files import write_whole

log = logging.getLogger(__name__)

_PROFILED_STEPS = 10
_STEPS_TO_COMPILE = 4  # CUDA graphs are warmed up, then recorded, then replayed


def run(config: Config, hooks: Sequence[Hook] = ()) -> dict[str, float]:
    """Do what `dali-imagenet train` does, and return `top1`, `top5` and `images_per_s`.

    Settings that differ from the defaults, or the recipe's, count as flags, and so override a checkpoint's.
    """
    given = _as_flags(config)
    started, placement = time.time(), read_placement(config.local_rank)
    with joined(placement, config.device != "cpu", config.seconds("timeout")) as world:
        try:
            return run_as_rank(Layers(given), world, started, hooks)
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


def run_as_rank(layers: Layers, world: World, started: float, hooks: Sequence[Hook] = ()) -> dict[str, float]:
    with ExitStack() as lasting:
        with world.sharing_errors():
            job = set_up(layers, world, lasting, started, hooks)
        if world.is_leader:
            describe(job, world)
        scoring = evaluate_open_set if job.config.openset else _evaluate
        action = _profile if job.config.prof else scoring if job.config.evaluate else train
        top1, top5, images_per_s = action(job, world)
    if world.is_leader:
        print(f"##Top-1 {top1:.6f}\n##Top-5 {top5:.6f}\n##Perf {images_per_s:.2f}", flush=True)
    return {"top1": top1, "top5": top5, "images_per_s": images_per_s}


def _profile(job: Job, world: World) -> tuple[float, float, float]:
    if job.config.evaluate:
        trainer = _scorer(job)
    else:
        start = {**starting_state(job), "progress": None}
        take_up(trainer := make_trainer(job, bool(job.config.cuda_graph)), job, start)
    with trainer.keeping_graphs():
        if job.loaders.train and (job.config.compile != "off" or job.config.cuda_graph):
            trainer.train_epoch(_STEPS_TO_COMPILE)  # or that would swamp the trace
        trainer.hooks = [Progress(None, job.config.print_freq)] if world.is_leader else []
        with traced(job.folder, job.device, world):
            trained = trainer.train_epoch(_PROFILED_STEPS) if job.loaders.train else None
            val = trainer.validate(_PROFILED_STEPS)
    return val["top1"], val["top5"], (trained or val)["images_per_s"]


def _evaluate(job: Job, world: World) -> tuple[float, float, float]:
    config = job.config
    hooks: list[Hook] = [Progress(None, config.print_freq)] if world.is_leader else []
    predictions = Predictions()
    bad_files = BadFiles(job.folder, config.max_bad_files, job.is_writer)
    with guards(job, world) as guarding:
        trainer = _scorer(job, [*guarding, *hooks, *job.hooks, predictions, bad_files])
        figures = trainer.validate()
    bad_files.check(trainer)
    with world.sharing_errors():
        if world.is_leader:
            results = {name: figures[name] for name in ("top1", "top5", "loss", "samples")}
            write_whole(job.folder / EVALUATION, json_line(results))
            write_class_reports(job.folder, predictions.rows, job.dataset.classes)
            if config.predictions:
                write_predictions(
                    Path(config.predictions).expanduser(), predictions.rows, job.loaders.val.path
                )
            log.info("Scored %d images, with a loss of %.4f.", figures["samples"], figures["loss"])
    return figures["top1"], figures["top5"], figures["images_per_s"]


def _scorer(job: Job, hooks: Sequence[Hook] = ()) -> Trainer:
    return Trainer(job.model, val_loader=job.loaders.val, task=job.task, precision=job.precision, hooks=hooks)
