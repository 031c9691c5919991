"""Whether a run replays its step as CUDA graphs."""

import copy
import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from dali_imagenet.diagnostics.isolation import Verdict
from dali_imagenet.diagnostics.replay import check_replay
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.hooks.watchdog import Watchdog
from dali_imagenet.job.guards import guards
from dali_imagenet.job.loading import crop_sizes
from dali_imagenet.jobs.setup import Job
from dali_imagenet.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

_EAGERLY = "Training without CUDA graphs: %s."


def uses_cuda_graphs(job: Job, epoch: int, make_trial: Callable[[Job], Trainer], world: World) -> bool:
    """For every rank, and all agree. `make_trial` makes a trainer with graphs, for lists of batches."""
    asked = job.config.cuda_graph
    if asked is False or (asked is None and job.device.type != "cuda"):
        return False
    if asked is None and job.has_own_code:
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
    return next((finding for is_sound, finding in world.gather(verdict) if not is_sound), None)


def _check(trial: Trainer, job: Job, epoch: int, world: World) -> Verdict:
    assert job.loaders.train is not None and job.config.crop_size is not None
    crop, sizes = crop_sizes(job.config, job.config.crop_size), job.loaders.train.shard.step_batch_sizes()
    with guards(job, world) as hooks:  # its all-reduce can hang too
        trial.hooks = [hook for hook in hooks if isinstance(hook, Watchdog)]
        return check_replay(trial, sizes, crop(epoch) if callable(crop) else crop, job.dataset.num_classes)
