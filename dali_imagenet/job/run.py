"""Running the job: training or evaluation, on one rank or as one of many."""

import logging
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dali_imagenet.config.layers import Layers
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.base import Hook
from dali_imagenet.hooks.logs import json_line
from dali_imagenet.hooks.predictions import Predictions
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.job.folder import EVALUATION
from dali_imagenet.job.guards import guards
from dali_imagenet.job.setup import Job, set_up
from dali_imagenet.job.tracing import traced
from dali_imagenet.job.training import make_trainer, starting_state, take_up, train
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import joined
from dali_imagenet.launch.signals import Stopped
from dali_imagenet.parallel.world import World
from dali_imagenet.pipelines.sharding import TrainShard
from dali_imagenet.trainer import Trainer
from dali_imagenet.utils.files import write_whole

log = logging.getLogger(__name__)

_PROFILED_STEPS = 10
_STEPS_TO_COMPILE = 3  # CUDA graphs are warmed up, then recorded, then replayed


def run(config: Config) -> dict[str, float]:
    """Do what `dali-imagenet train` does, and return `top1`, `top5` and `images_per_s`.

    Settings that differ from their defaults count as flags, and so override those of a resumed checkpoint.
    """
    given = {name: value for name in OPTIONS if (value := getattr(config, name)) != OPTIONS[name].default}
    started, placement = time.time(), read_placement(config.local_rank)
    with joined(placement, config.device != "cpu", config.seconds("timeout")) as world:
        try:
            return run_as_rank(Layers(given), world, started)
        except Stopped as stop:
            status = stop.status
    raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)


def run_as_rank(layers: Layers, world: World, started: float) -> dict[str, float]:
    with ExitStack() as lasting:
        with world.sharing_errors():
            job = set_up(layers, world, lasting, started)
        if world.is_leader:
            _describe(job, world)
        action = _profile if job.config.prof else _evaluate if job.config.evaluate else train
        top1, top5, images_per_s = action(job, world)
    if world.is_leader:
        print(f"##Top-1 {top1:.6f}\n##Top-5 {top5:.6f}\n##Perf {images_per_s:.2f}", flush=True)
    return {"top1": top1, "top5": top5, "images_per_s": images_per_s}


def _profile(job: Job, world: World) -> tuple[float, float, float]:
    if job.config.evaluate:
        trainer = _scorer(job)
    else:
        start = {**starting_state(job), "progress": None}
        take_up(trainer := make_trainer(job), job, start)
    if job.loaders.train and job.config.compile != "off":  # compiling would swamp the trace
        trainer.train_epoch(_STEPS_TO_COMPILE)
    trainer.hooks = [Progress(None, job.config.print_freq)] if world.is_leader else []
    with traced(job.folder, job.device, world):
        trained = trainer.train_epoch(_PROFILED_STEPS) if job.loaders.train else None
        val = trainer.validate(_PROFILED_STEPS)
    return val["top1"], val["top5"], (trained or val)["images_per_s"]


def _evaluate(job: Job, world: World) -> tuple[float, float, float]:
    config = job.config
    hooks: list[Hook] = [Progress(None, config.print_freq)] if world.is_leader else []
    if config.predictions:
        hooks.append(Predictions(Path(config.predictions).expanduser()))
    bad_files = BadFiles(job.folder, config.max_bad_files, job.is_writer)
    with guards(job, world) as guarding:
        trainer = _scorer(job, [*guarding, *hooks, bad_files])
        figures = trainer.validate()
    bad_files.check(trainer)
    with world.sharing_errors():
        if world.is_leader:
            results = {name: figures[name] for name in ("top1", "top5", "loss", "samples")}
            write_whole(job.folder / EVALUATION, json_line(results))
            log.info("Scored %d images, with a loss of %.4f.", figures["samples"], figures["loss"])
    return figures["top1"], figures["top5"], figures["images_per_s"]


def _scorer(job: Job, hooks: Sequence[Hook] = ()) -> Trainer:
    return Trainer(job.model, val_loader=job.loaders.val, precision=job.precision, hooks=hooks)


def _describe(job: Job, world: World) -> None:
    config, dataset = job.config, job.dataset
    training = f"{len(dataset.train)} training and " if dataset.train else ""
    log.info(
        "Data: %s, %s%d validation images, %d classes.",
        "synthetic" if config.synthetic else config.data,
        training,
        len(dataset.val),
        len(dataset.classes),
    )
    log.info("Model: %s in %s, at %d px.", config.arch, config.precision, config.crop_size)
    if config.compile != "off" and job.loaders.train:
        log.info("The first step compiles the model, which can take minutes.")
    threads = f"{job.loaders.threads} {'DALI' if job.loaders.backend == 'dali' else 'torch loader'} thread(s)"
    log.info(
        "Ranks: %d on %s, each with %s.",
        world.size,
        job.device.type,
        "one fixed batch" if config.synthetic else threads,
    )
    if job.loaders.train:
        _describe_batch(config, job.loaders.train.shard)
    if job.resumed:
        saved = job.resumed.content
        if job.resumed.is_ours and saved["progress"]:
            log.info(
                "Loaded %s, saved in epoch %d after step %d.",
                job.resumed.origin,
                saved["epoch"] + 1,
                saved["step"],
            )
        else:
            log.info("Loaded %s, saved after epoch %s.", job.resumed.origin, saved.get("epoch", "?"))
    if not config.prof:
        log.info("Results: %s", job.folder)


def _describe_batch(config: Config, shard: TrainShard) -> None:
    wanted, parts = config.global_batch_size, len(shard.step_batch_sizes())
    least, most = shard.global_batch // shard.world_size, -(-shard.global_batch // shard.world_size)
    share = f"{least}" if least == most else f"{least} or {most}"
    split = f" ({share} on each rank, in {parts} batch{'es' * (parts > 1)})" if wanted else ""
    log.info("Global batch: %d%s, at an initial rate of %g.", shard.global_batch, split, config.lr)
    if wanted and wanted < shard.world_size:
        log.warning(
            "A global batch of %d cannot be held on %d ranks, since each needs an image. The nearest is %d.",
            *(wanted, shard.world_size, shard.global_batch),
        )
