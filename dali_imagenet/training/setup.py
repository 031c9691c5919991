"""From settings to a job that is ready to run. The checks happen here, before any file is touched."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dali_imagenet.assembly.architecture import architecture_of, check_input
from dali_imagenet.assembly.data import find_data
from dali_imagenet.assembly.device import job_precision, prepare_device
from dali_imagenet.assembly.preprocessing import preprocessing_for_training
from dali_imagenet.assembly.start import Start
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import rescaled_ema, resolve
from dali_imagenet.distributed.sync_bn import with_sync_batch_norm
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.task import Task
from dali_imagenet.engine.user_objects import task_parameters
from dali_imagenet.foreign.resume import check_learning_rate
from dali_imagenet.losses import is_custom_loss
from dali_imagenet.models.fused.model import fuse_model
from dali_imagenet.models.registry import fetch_pretrained
from dali_imagenet.models.size import model_size
from dali_imagenet.optim.registry import make_schedule
from dali_imagenet.precision.modes import Precision
from dali_imagenet.run_dir.folder import RunFolder
from dali_imagenet.run_dir.restart import JobIdentity
from dali_imagenet.training.curriculum import in_whole_patches, prepare_for_early_sizes
from dali_imagenet.training.dataset import Dataset, open_dataset, synthetic_dataset
from dali_imagenet.training.finetuning import FineTuning, for_random_weights
from dali_imagenet.training.loaders import Loaders, make_loaders
from dali_imagenet.training.model import build_model, find_head
from dali_imagenet.training.objective import custom_task, job_task
from dali_imagenet.training.speedups import job_speedups, wanted_speedups
from dali_imagenet.training.tags import settings_for_tags
from dali_imagenet.training.teacher import load_teacher
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import LATEST

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseJob:
    """What a job has, whatever its data."""

    config: Config  # with every default resolved
    folder: Path
    is_writer: bool  # whether this rank writes in the folder; each copy of the folder has one writer
    held: RunFolder | None  # on the writers of a training run
    identity: JobIdentity
    resumed: Checkpoint | None
    device: torch.device
    precision: Precision
    model: nn.Module
    task: Task
    hooks: Sequence[Hook]  # the custom hooks


@dataclass(frozen=True)
class Job(BaseJob):
    """A job on images."""

    dataset: Dataset
    loaders: Loaders
    head: Sequence[str]  # the names of the head's parameters, if a setting needs them
    size: dict[str, Any]  # the model's parameters and MACs
    has_custom_code: bool  # whether the model, the loss, the task or a hook is custom


def set_up(
    start: Start,
    layers: ConfigLayers,
    world: World,
    cleanup: ExitStack,
    hooks: Sequence[Hook],
    task: Task | None,
) -> Job:
    """Build the job on every rank. Whatever must be undone when the job ends is added to `cleanup`."""
    config, folder, resumed, source = start.config, start.folder, start.resumed, start.source
    architecture = architecture_of(config)
    task = custom_task(config, task)
    if isinstance(task, Hook) and task not in hooks:
        hooks = [*hooks, task]
    data = None if config.synthetic else find_data(config, folder, world)
    device = prepare_device(config, world, cleanup)
    preprocessing = preprocessing_for_training(config, architecture, source, resumed is not None)
    if source is None and config.pretrained:
        source = world.from_main(lambda: fetch_pretrained(architecture, preprocessing.crop_size))
    source = source and architecture.inspect(source, preprocessing.crop_size)

    if data is None:
        dataset = synthetic_dataset(config, world, device.type == "cuda")
    else:
        # A checkpoint holds its run's classes, so the class map is read only if it is given again.
        dataset = open_dataset(data, resumed, source, layers.given.class_map, world)
    config = resolve(config, None, **settings_for_tags(config, layers, dataset, resumed))
    model = build_model(config, architecture, preprocessing.crop_size, dataset, source, resumed is not None)
    has_custom_code = bool(hooks) or task is not None or architecture.is_custom or is_custom_loss(config.loss)
    head = find_head(config, architecture, model, preprocessing.crop_size, source is not None)
    precision = job_precision(config, device, model, resumed)
    config = resolve(
        config,
        preprocessing,
        checkpoint=folder,
        precision=precision.name,
        pixel_range=config.pixel_range or dataset.train.pixel_rules.pixel_range,
        **rescaled_ema(config, world.size),
        **for_random_weights(start, layers, architecture),
        **in_whole_patches(config, model, preprocessing.crop_size, resumed),
    )

    if not has_custom_code:
        precision.use_low_precision_inputs(device)
    loaders = make_loaders(config, dataset, preprocessing, world, device, precision.input_dtype)
    if resumed and not resumed.is_resumable:
        schedule = make_schedule(config, loaders.train.global_batch, loaders.train.steps_left(0))
        check_learning_rate(resumed, config, layers, schedule)
    smallest_batch = min(loaders.train.shard.step_batch_sizes())
    check_input(model, architecture, preprocessing.crop_size, smallest_batch, training=True)
    if config.val_crop_size:
        check_input(model, architecture, config.val_crop_size, 1, training=False)
    size = world.from_main(lambda: model_size(model, config.val_crop_size or preprocessing.crop_size))
    prepare_for_early_sizes(config, model, smallest_batch)
    if config.sync_bn and world.size > 1:
        model = _with_sync_batch_norm(model, len(loaders.train.loss_weights), world)

    wanted = wanted_speedups(config, resumed, architecture, hooks, task)
    has_graphs = not has_custom_code if config.cuda_graph is None else config.cuda_graph
    chosen = job_speedups(
        wanted, config, model, dataset.num_classes, loaders.train, has_graphs, device, world
    )
    config = resolve(config, None, **chosen._asdict())
    if chosen.fuse == "on":
        fuse_model(model, chosen.gram_stages)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    config = _with_earlier_teacher(config, resumed)
    had_teacher = bool(resumed and resumed.is_resumable and resumed.settings.get("teacher"))
    teacher = load_teacher(config, dataset, preprocessing, world, resumes=had_teacher)
    task = job_task(config, dataset, device, task, teacher, bool(hooks))
    fine_tuning = FineTuning(config, model, architecture, preprocessing, dataset, device, world)
    config = fine_tuning.begin(source, resumed, head)
    if resumed and resumed.is_resumable and "objective" not in resumed.content:
        # The run's optimizer has no place for them.
        for parameter in set(task_parameters(task)) - set(model.parameters()):
            parameter.requires_grad_(False)

    return Job(
        config=config,
        folder=folder,
        is_writer=world.is_main if config.prof else start.held is not None,
        held=start.held,
        identity=start.identity,
        resumed=resumed,
        dataset=dataset,
        device=device,
        precision=precision,
        model=model,
        loaders=loaders,
        task=task,
        head=head,
        hooks=hooks,
        size=size,
        has_custom_code=has_custom_code,
    )


def _with_earlier_teacher(config: Config, resumed: Checkpoint | None) -> Config:
    """For a run with no digest of its teacher, a run's folder stood for its last weights. It keeps those."""
    if not (config.teacher and resumed and resumed.is_resumable and resumed.settings.get("teacher")):
        return config
    last = Path(config.teacher, LATEST)
    is_earlier = "teacher" not in resumed.content or resumed.settings["teacher"] == str(last)
    return resolve(config, None, teacher=last) if is_earlier and last.exists() else config


def _with_sync_batch_norm(model: nn.Module, batches_per_step: int, world: World) -> nn.Module:
    if len(set(world.gather(batches_per_step))) > 1:
        raise UserError("--sync-bn needs as many batches in a step on every rank. Use a larger -b.")
    return with_sync_batch_norm(model)
