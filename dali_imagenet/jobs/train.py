"""A training job: its trainer, the state that it takes up, and the hooks that keep it safe."""

import copy
import gc
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import harmonic_mean
from typing import Any

import torch

from dali_imagenet.checkpoint.export import write_weights
from dali_imagenet.checkpoint.legacy import as_trainer_state, warn_if_lr_differs
from dali_imagenet.checkpoint.rollback import prepare_folder
from dali_imagenet.checkpoint.saver import Saver
from dali_imagenet.config.yaml_file import write_config
from dali_imagenet.diagnostics.isolation import CheckResult
from dali_imagenet.diagnostics.replay import check_replay
from dali_imagenet.distributed.factory import make_sync
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.checkpoints import CheckpointPolicy, Checkpoints
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.hooks.trackers import Curves, TensorBoard
from dali_imagenet.hooks.watchdog import Divergence, Watchdog
from dali_imagenet.jobs.data import crop_sizes
from dali_imagenet.jobs.setup import Job, monitor_hooks
from dali_imagenet.jobs.summary import Advice
from dali_imagenet.launch.signals import OUT_OF_TIME, StopRequests
from dali_imagenet.optim.registry import make_optimizer, make_schedule
from dali_imagenet.pipelines.splits.checks import how_changed, identify
from dali_imagenet.run_dir.logs import append_logs
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.run_files import CONFIG, FINAL, FINAL_EMA, TENSORBOARD

log = logging.getLogger(__name__)

_NEW_RUN: dict[str, Any] = {"epoch": 0, "step": 0, "history": [], "progress": None, "earlier": None}

_EAGERLY = "Training without CUDA graphs: %s."


def train(job: Job, world: World) -> tuple[float, float, float]:
    config, start = job.config, starting_state(job)
    first = start["epoch"]
    last = min(config.epochs, first + 1) if config.test else config.epochs
    with world.share_errors():
        if first >= last and (config.start_epoch is not None or not start["history"]):
            finished = f"--start-epoch {first}" if config.start_epoch is not None else f"Epoch {first}"
            raise UserError(f"{finished} leaves nothing to train. Raise --epochs, which is {last}.")
        description = _description(job, start, last, world)
        prepare_folder(
            job.folder, job.resumed, {**start, **description}, config.keep_checkpoints, world, job.is_writer
        )
        if job.is_writer and (first < last or not (job.folder / CONFIG).exists()):
            write_config(job.folder / CONFIG, config)
    if first >= last:
        log.info("The run has finished %d epochs already. To go on, give a larger --epochs.", first)

    make_trial = partial(make_trainer, cuda_graph=True, is_trial=True)
    trainer = make_trainer(job, first < last and uses_cuda_graphs(job, first, make_trial, world))
    with ExitStack() as running:
        trainer.hooks += running.enter_context(monitor_hooks(job, world))
        if world.is_main:
            trainer.hooks += [running.enter_context(Progress(last, config.print_freq)), Advice(job)]
        if world.is_main and config.tensorboard:
            events = TensorBoard(job.folder / TENSORBOARD, config.print_freq, start["step"])
            trainer.hooks.append(running.enter_context(events))
        trainer.hooks += [
            Divergence(job.folder, config.print_freq),
            *job.hooks,
            *([running.enter_context(Curves(job.folder))] if job.is_writer else []),
            _checkpoints(job, description, last, world, running),
            BadFiles(job.folder, config.max_bad_files, job.is_writer),
        ]
        resume(trainer, job, start)
        history = trainer.fit(last)
    with world.share_errors():
        if job.is_writer and trainer.epoch >= config.epochs:
            _leave_final_weights(job, trainer, description)
    timed = [record for record in history if record["epoch"] > first] or history
    return history[-1]["val_top1"], history[-1]["val_top5"], harmonic_mean(r["images_per_s"] for r in timed)


def make_trainer(job: Job, cuda_graph: bool = False, is_trial: bool = False) -> Trainer:
    """A trial has no loader. It takes lists of as many batches as the job's step has."""
    config, loader = job.config, job.loaders.train
    assert loader is not None
    return Trainer(
        job.model,
        make_optimizer(config, job.model),
        None if is_trial else loader,
        job.loaders.val,
        task=job.task,
        precision=job.precision,
        sync=make_sync(config),
        schedule=make_schedule(config, loader.global_batch, loader.steps_left(0)),
        seed=config.seed,
        compile=config.compile,
        cuda_graph=cuda_graph,
        accumulate=len(loader.loss_weights) if is_trial else 1,
        clip_grad=config.clip_grad,
        ema=ModelEma(config.ema_decay, config.ema_every, config.warmup_epochs) if config.ema_decay else None,
    )


def starting_state(job: Job) -> dict[str, Any]:
    """Call this before `make_trainer`, which may halve the model."""
    assert job.loaders.train is not None
    if job.resumed is None or job.resumed.is_ours:
        state = job.resumed.content if job.resumed else _NEW_RUN
    else:
        state = as_trainer_state(job.resumed, job.model, job.config, job.loaders.train.steps_left(0))
    if job.config.start_epoch in (None, state["epoch"]):
        return state
    history = [record for record in state["history"] if record["epoch"] <= job.config.start_epoch]
    return {**state, "epoch": job.config.start_epoch, "history": history, "progress": None}


def resume(trainer: Trainer, job: Job, start: dict[str, Any]) -> None:
    trainer.epoch = start["epoch"]
    if job.resumed:
        trainer.load_state_dict(start)
        if not job.resumed.is_ours and trainer.schedule:
            warn_if_lr_differs(job.resumed, trainer.schedule, trainer.epoch)


def _leave_final_weights(job: Job, trainer: Trainer, description: dict[str, Any]) -> None:
    write_weights(trainer.precision.weights(), description, job.folder / FINAL, ["pth"])
    if trainer.ema:
        write_weights(trainer.ema.weights, description, job.folder / FINAL_EMA, ["pth"])


def _description(job: Job, start: dict[str, Any], last_epoch: int, world: World) -> dict[str, Any]:
    """What every checkpoint of this job says besides the trainer's state."""
    config, dataset = job.config, job.dataset
    assert job.loaders.train is not None and dataset.train is not None
    splits = {} if config.synthetic else {"training": dataset.train, "validation": dataset.val}
    description = {
        "arch": config.arch,
        "classes": dataset.classes,
        "left_out_classes": dataset.left_out_classes,
        "num_classes": dataset.num_classes,
        "settings": config.saved_settings(),
        "global_batch": job.loaders.train.global_batch,
        "data": world.from_main(lambda: {name: identify(index) for name, index in splits.items()}),
        "run": start.get("run") or world.from_main(lambda: uuid.uuid4().hex),
        "job": {**job.identity.record(), "last_epoch": last_epoch, "world_size": world.size},
        "saved_at": start.get("saved_at", 0.0),
        "earlier": start["earlier"],
    }
    _warn_of_changes(start, description, job)
    return description


def _warn_of_changes(saved: dict[str, Any], now: dict[str, Any], job: Job) -> None:
    effects = {
        "training": "The epoch under way may repeat or miss images." if saved["progress"] else "",
        "validation": "Its accuracy no longer compares with that of earlier epochs.",
    }
    for name, earlier in saved.get("data", {}).items():
        if name in now["data"] and (change := how_changed(earlier, now["data"][name])):
            log.warning(
                "%s", f"The {name} data has changed since the checkpoint: {change}. {effects[name]}".strip()
            )
    if saved.get("global_batch") not in (None, now["global_batch"]) and not job.config.global_batch_size:
        log.warning(
            "The global batch changes from %d to %d. --global-batch-size %d would hold it.",
            *(saved["global_batch"], now["global_batch"], saved["global_batch"]),
        )


def _checkpoints(
    job: Job, description: dict[str, Any], last_epoch: int, world: World, running: ExitStack
) -> Checkpoints:
    config, requests, saver = job.config, StopRequests(), None
    running.enter_context(requests.listening())
    if job.is_writer:
        parameters = dict(job.model.named_parameters()).keys()
        saver = Saver(job.folder, config.keep_checkpoints, parameters, partial(append_logs, job.folder))
        running.callback(saver.close)  # whatever ends the run, a save that has begun is finished
    deadline = job.identity.started + (config.seconds("time_limit") or float("inf"))

    def stop_status() -> int:
        return requests.status() or (OUT_OF_TIME if time.time() > deadline else 0)

    at_once = bool(job.hooks) and job.resumed is None  # or a restart would call their on_start again
    policy = CheckpointPolicy(
        config.checkpoint_every, config.seconds("checkpoint_interval"), at_once, last_epoch, stop_status
    )
    return Checkpoints(saver, description, policy, world)


def uses_cuda_graphs(job: Job, epoch: int, make_trial: Callable[[Job], Trainer], world: World) -> bool:
    """For every rank, and all agree. `make_trial` makes a trainer with graphs, for lists of batches."""
    asked = job.config.cuda_graph
    if asked is False or (asked is None and job.device.type != "cuda"):
        return False
    if asked is None and job.has_custom_code:
        log.info(_EAGERLY, "they are off for your own model, loss or hooks, unless you add --cuda-graph")
        return False
    reason = (
        _why_not(job, epoch, make_trial, world) if job.device.type == "cuda" else "the run is not on a GPU"
    )
    gc.collect()
    torch.cuda.empty_cache()
    job.model.to(job.device)
    if reason:
        log.warning(_EAGERLY, reason)
    else:
        log.info("The step runs as CUDA graphs, which have passed their self-check.")
    return not reason


def _why_not(job: Job, epoch: int, make_trial: Callable[[Job], Trainer], world: World) -> str | None:
    """The check trains a copy of the model, so it leaves no trace in the run."""
    reason = None
    try:
        model, task = copy.deepcopy((job.model, job.task))
    except Exception as error:  # a user's model may hold anything
        reason = f"their self-check cannot copy the model ({first_line(error)})"
    if reason := next(filter(None, world.gather(reason)), None):
        return reason
    job.model.cpu()  # so that the check needs no more of the GPU's memory than the run
    try:
        trial = replace(job, model=model, task=task, precision=copy.copy(job.precision))
        verdict = _check(make_trial(trial), job, epoch, world)
    except Exception as error:
        if isinstance(error, UserError) or world.size > 1:  # the other ranks would wait in the all-reduce
            error.add_note("This was in the self-check of CUDA graphs, which --no-cuda-graph leaves out.")
            raise
        return f"their self-check failed ({first_line(error)})"
    return next((detail for passed, detail in world.gather(verdict) if not passed), None)


def _check(trial: Trainer, job: Job, epoch: int, world: World) -> CheckResult:
    assert job.loaders.train is not None and job.config.crop_size is not None
    crop, sizes = crop_sizes(job.config, job.config.crop_size), job.loaders.train.shard.step_batch_sizes()
    with monitor_hooks(job, world) as hooks:  # its all-reduce can hang too
        trial.hooks = [hook for hook in hooks if isinstance(hook, Watchdog)]
        return check_replay(trial, sizes, crop(epoch) if callable(crop) else crop, job.dataset.num_classes)
