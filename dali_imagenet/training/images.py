"""Training an image classifier: its trainer and hooks, and the self-check of CUDA graphs."""

import copy
import gc
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from dali_imagenet.assembly.held_out import stored_split
from dali_imagenet.assembly.monitors import monitor_hooks
from dali_imagenet.assembly.val_split import write_split
from dali_imagenet.checkpoint.ranking import Ranking
from dali_imagenet.checkpoint.schema import DEFAULT_THRESHOLD, FIRST_NUMBER, FROM_VALIDATION, THRESHOLDS
from dali_imagenet.diagnostics.trials import CheckResult
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.graph_check import check_replay
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.task import ImageClassification, is_built_in
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.foreign.resume import as_trainer_state
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.finetuning import BalancedAccuracy, Freezing, FrozenStatistics
from dali_imagenet.hooks.tags import TagScores
from dali_imagenet.hooks.watchdog import Watchdog
from dali_imagenet.pipelines.splits.identity import Change, find_change, identify
from dali_imagenet.training.changes import accept_changes, describe_teacher
from dali_imagenet.training.fit import Training, configured_trainer
from dali_imagenet.training.loaders import crop_sizes
from dali_imagenet.training.setup import Job
from dali_imagenet.training.summary import Advice
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.meters import is_imbalanced
from dali_imagenet.utils.run_files import SPLIT

log = logging.getLogger(__name__)

_NO_GRAPHS_MESSAGE = "Training without CUDA graphs: %s."


def train(job: Job, world: World) -> dict[str, float]:
    """Train to the last epoch. Return the main scores that `fit` gives, and the mean throughput."""
    training = ImageTraining(job, world)
    return training.results(*training.fit())


class ImageTraining(Training):
    job: Job

    def __init__(self, job: Job, world: World) -> None:
        super().__init__(job, job.loaders.train, world)

    def make_trainer(self, will_train: bool, first_epoch: int) -> Trainer:
        job = self.job
        trainer = make_trainer(job, will_train and _should_use_cuda_graphs(job, first_epoch, self.world))
        if not job.dataset.train.is_multi_label and (
            "balanced_top1" in Ranking.of(vars(job.config)).metrics
            or job.config.class_balance != "none"
            or is_imbalanced(job.dataset.val.labels)
        ):
            trainer.hooks.append(BalancedAccuracy(job.dataset.num_classes))
        return trainer

    def measures(self, description: dict[str, Any]) -> list[Hook]:
        val, cache = self.job.dataset.val, cache_folder(self.job.config.index_cache)
        if not val.is_multi_label:
            return []
        images = self.world.from_main(lambda: stored_split(val, np.ones(len(val), bool), cache))
        return [TagScores(description, images)]

    def results(self, figures: Mapping[str, float], throughput: float) -> dict[str, float]:
        """What the job returns, from a validation's `figures`."""
        names = ("map", "micro_f1", "macro_f1") if self.job.dataset.val.is_multi_label else ("top1", "top5")
        return {**{name: figures.get(name, math.nan) for name in names}, "images_per_s": throughput}

    def describe_data(self, start: Mapping[str, Any]) -> dict[str, Any]:
        config, dataset, task = self.job.config, self.job.dataset, self.job.task
        splits = {} if config.synthetic else {"training": dataset.train, "validation": dataset.val}
        description: dict[str, Any] = {
            "classes": dataset.classes,
            "left_out_classes": dataset.left_out_classes,
            "num_classes": dataset.outputs,
            "size": self.job.size,
            "data": self.world.from_main(lambda: {name: identify(index) for name, index in splits.items()}),
        }
        if dataset.split is not None:
            description["split"] = dataset.split
        if dataset.first_class_number is not None:
            description[FIRST_NUMBER] = dataset.first_class_number
        if dataset.train.is_multi_label:
            description[THRESHOLDS] = [DEFAULT_THRESHOLD] * dataset.outputs
            description |= {key: start[key] for key in FROM_VALIDATION if key in start}
        if not is_built_in(task):
            description["task"] = type(task).__name__
        elif "task" in start:
            raise UserError(
                f"This run was trained with the task {start['task']}. Give it to --task or to `run`."
            )
        if isinstance(task, ImageClassification) and isinstance(task.teacher, nn.Module):
            description |= describe_teacher(task.teacher, start, config)

        def find_changes() -> dict[str, Change]:
            earlier, now = start.get("data", {}), description["data"]
            found = {
                name: find_change(earlier[name], now[name], splits[name])
                for name in splits
                if name in earlier
            }
            return {name: change for name, change in found.items() if change}

        return description | accept_changes(self.world.from_main(find_changes), start, config)

    def write_data_files(self) -> None:
        job = self.job
        if job.config.val_split:
            write_split(job.folder / SPLIT, job.dataset.train, job.dataset.val)

    def reports(self) -> dict[str, Callable[[], Hook]]:
        return {"The advice on speed": partial(Advice, self.job)}

    def last_hooks(self) -> list[Hook]:
        job = self.job
        return [BadFiles(job.held or job.folder, job.config.max_bad_files, job.is_writer)]

    def saved_state(self) -> dict[str, Any]:
        job = self.job
        if job.resumed is None or job.resumed.is_resumable:
            return super().saved_state()
        return as_trainer_state(job.resumed, job.model, job.config, self.loader.steps_left(0))


def make_trainer(job: Job, cuda_graph: bool = False, is_trial: bool = False) -> Trainer:
    """With `is_trial`, for the self-check of CUDA graphs, it has no loader and is given lists of batches."""
    config, loader = job.config, job.loaders.train
    frozen_epochs = math.inf if config.freeze else config.freeze_epochs
    hooks: list[Hook] = [Freezing(job.head, frozen_epochs)] if frozen_epochs else []
    if config.freeze_bn:
        hooks.append(FrozenStatistics())
    return configured_trainer(
        job,
        loader,
        job.loaders.val,
        job.head,
        train_loader=None if is_trial else loader,
        hooks=hooks,
        compile=config.compile,
        cuda_graph=cuda_graph,
        accumulate=len(loader.loss_weights) if is_trial else 1,
    )


def _should_use_cuda_graphs(job: Job, epoch: int, world: World) -> bool:
    """Call it on every rank. All ranks get the same answer."""
    asked = job.config.cuda_graph
    if asked is False or (asked is None and job.device.type != "cuda"):
        return False
    if asked is None and job.has_custom_code:
        log.info(
            _NO_GRAPHS_MESSAGE, "they are off for your own model, loss or hooks, unless you add --cuda-graph"
        )
        return False
    reason = _why_graphs_fail(job, epoch, world) if job.device.type == "cuda" else "the run is not on a GPU"
    gc.collect()
    torch.cuda.empty_cache()
    job.model.to(job.device)
    if reason:
        log.warning(_NO_GRAPHS_MESSAGE, reason)
    else:
        log.info("The step runs as CUDA graphs, which have passed their self-check.")
    return not reason


def _why_graphs_fail(job: Job, epoch: int, world: World) -> str | None:
    """Run the self-check on a copy of the model, so that the run is unaffected. None if it passes."""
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
        result = _run_self_check(make_trainer(trial, cuda_graph=True, is_trial=True), job, epoch, world)
    except Exception as error:
        if isinstance(error, UserError) or world.size > 1:  # the other ranks would wait in the all-reduce
            error.add_note("This was in the self-check of CUDA graphs, which --no-cuda-graph skips.")
            raise
        return f"their self-check failed ({first_line(error)})"
    return next((detail for passed, detail in world.gather(result) if not passed), None)


def _run_self_check(trial: Trainer, job: Job, epoch: int, world: World) -> CheckResult:
    assert job.config.crop_size is not None
    crop = crop_sizes(job.config, job.config.crop_size)
    sizes = job.loaders.train.shard.step_batch_sizes()
    with monitor_hooks(job.config, world) as hooks:  # the check's all-reduce can hang too
        trial.hooks += [hook for hook in hooks if isinstance(hook, Watchdog)]
        trial.epoch = epoch
        side, dataset = crop(epoch) if callable(crop) else crop, job.dataset
        return check_replay(trial, sizes, side, dataset.num_classes, dataset.train.is_multi_label)
