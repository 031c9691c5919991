"""Running the job: training or evaluation, on one rank or as one of many."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import harmonic_mean

import torch

from dali_imagenet.config.layers import Layers
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.config.yaml_file import write_config
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.base import Hook
from dali_imagenet.hooks.checkpoints import Checkpoints
from dali_imagenet.hooks.logs import EpochLogs, json_line
from dali_imagenet.hooks.predictions import Predictions
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.job.advice import Advice
from dali_imagenet.job.folder import EVALUATION, SETTINGS, prepare_folder
from dali_imagenet.job.setup import Job, set_up
from dali_imagenet.job.tracing import traced
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import joined
from dali_imagenet.parallel.buckets import Delayed, Overlapped
from dali_imagenet.parallel.sync import GradientSync
from dali_imagenet.parallel.world import World
from dali_imagenet.trainer import Trainer
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import write_whole
from dali_imagenet.utils.schedules import step_schedule

log = logging.getLogger(__name__)

_PROFILED_STEPS = 10
_STEPS_TO_COMPILE = 3  # CUDA graphs are warmed up, then recorded, then replayed


def run(config: Config) -> dict[str, float]:
    """Do what `dali-imagenet train` does, and return `top1`, `top5` and `images_per_s`.

    Settings that differ from their defaults count as flags, and so override those of a resumed checkpoint.
    """
    given = {name: value for name in OPTIONS if (value := getattr(config, name)) != OPTIONS[name].default}
    with joined(read_placement(config.local_rank), may_use_gpu=config.device != "cpu") as world:
        return run_as_rank(Layers(given), world)


def run_as_rank(layers: Layers, world: World) -> dict[str, float]:
    with ExitStack() as lasting:
        with world.sharing_errors():
            job = set_up(layers, world, lasting)
        if world.is_leader:
            _describe(job, world)
        action = _profile if job.config.prof else _evaluate if job.config.evaluate else _train
        top1, top5, images_per_s = action(job, world)
    if world.is_leader:
        print(f"##Top-1 {top1:.6f}\n##Top-5 {top5:.6f}\n##Perf {images_per_s:.2f}", flush=True)
    return {"top1": top1, "top5": top5, "images_per_s": images_per_s}


def _train(job: Job, world: World) -> tuple[float, float, float]:
    config, dataset = job.config, job.dataset
    trainer = _trainer(job)
    first = trainer.epoch
    last = min(config.epochs, first + 1) if config.test else config.epochs
    description = {
        "arch": config.arch,
        "classes": dataset.classes,
        "left_out_classes": dataset.left_out_classes,
        "num_classes": dataset.num_classes,
        "settings": config.saved_settings(),
    }
    # The checkpoint comes first: logs can be written again from it, but not the other way round.
    trainer.hooks = [Checkpoints(job.folder, description)]
    with world.sharing_errors():
        if first >= last and (config.start_epoch is not None or not trainer.history):
            raise UserError(
                f"--start-epoch {first} leaves nothing to train. Raise --epochs, which is {last}."
            )
        if world.is_leader:
            prepare_folder(job.folder, job.resumed, trainer.history)
            if first < last or not (job.folder / SETTINGS).exists():
                write_config(job.folder / SETTINGS, config)
            trainer.hooks += [EpochLogs(job.folder), Progress(last, config.print_freq), Advice(job)]
            if first >= last:
                log.info("The run has finished %d epochs already. To go on, give a larger --epochs.", first)
    trainer.hooks.append(BadFiles(job.folder, config.max_bad_files))
    history = trainer.fit(last)
    timed = [record for record in history if record["epoch"] > first] or history
    return history[-1]["val_top1"], history[-1]["val_top5"], harmonic_mean(r["images_per_s"] for r in timed)


def _profile(job: Job, world: World) -> tuple[float, float, float]:
    trainer = _scorer(job) if job.config.evaluate else _trainer(job)
    if job.loaders.train and job.config.compile != "off":  # compiling would swamp the trace
        trainer.train_epoch(_STEPS_TO_COMPILE)
    trainer.hooks = [Progress(None, job.config.print_freq)] if world.is_leader else []
    with traced(job.folder, job.device, world):
        train = trainer.train_epoch(_PROFILED_STEPS) if job.loaders.train else None
        val = trainer.validate(_PROFILED_STEPS)
    return val["top1"], val["top5"], (train or val)["images_per_s"]


def _evaluate(job: Job, world: World) -> tuple[float, float, float]:
    config = job.config
    hooks: list[Hook] = [Progress(None, config.print_freq)] if world.is_leader else []
    if config.predictions:
        hooks.append(Predictions(Path(config.predictions).expanduser()))
    bad_files = BadFiles(job.folder, config.max_bad_files)
    trainer = _scorer(job, [*hooks, bad_files])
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


def _trainer(job: Job) -> Trainer:
    config = job.config
    trainer = Trainer(
        job.model,
        torch.optim.SGD(
            job.model.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay, fused=True
        ),
        job.loaders.train,
        job.loaders.val,
        precision=job.precision,
        sync=GradientSync(Delayed() if config.threshold is None else Overlapped(config.threshold)),
        schedule=step_schedule(config.lr, config.lr_step_size, config.lr_gamma),
        seed=config.seed,
        compile=config.compile,
    )
    if job.resumed:
        trainer.load_state_dict(job.resumed.content)
    if config.start_epoch is not None:
        trainer.epoch = config.start_epoch
        trainer.history = [record for record in trainer.history if record["epoch"] <= trainer.epoch]
    return trainer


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
        log.info(
            "Global batch: %d, at an initial rate of %g.", job.loaders.train.shard.global_batch, config.lr
        )
    if job.resumed:
        log.info(
            "Loaded %s, saved after epoch %s.", job.resumed.origin, job.resumed.content.get("epoch", "?")
        )
    if not config.prof:
        log.info("Results: %s", job.folder)
