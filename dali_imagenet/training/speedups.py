"""From a job's --fuse and --compile to what it does. `tuning/` decides what is still "auto" here."""

import logging
from collections.abc import Sequence

import torch
from torch import nn
from xxhash import xxh3_64_hexdigest

from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.options import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.task import Task
from dali_imagenet.models.architectures import Architecture
from dali_imagenet.models.registry import find_architecture
from dali_imagenet.models.tweaks import has_blurpool
from dali_imagenet.pipelines.loaders import StepLoader
from dali_imagenet.training.loaders import crop_sizes
from dali_imagenet.tuning.choice import RunLength, Speedups, choose_speedups
from dali_imagenet.tuning.step import StepSpec

log = logging.getLogger(__name__)


def wanted_speedups(
    config: Config,
    resumed: Checkpoint | None,
    architecture: Architecture,
    hooks: Sequence[Hook],
    task: Task | None,
) -> Speedups:
    """The settings, with each "auto" replaced whose answer needs no timing."""
    fuse, gram_stages, compile = config.fuse, config.gram_stages, config.compile
    # A trial times ordinary classification with every layer learning. A task may need second derivatives.
    is_beyond_trials = config.deterministic or config.freeze or task is not None
    # Hooks may change the model in ways that compiled code would not notice.
    is_beyond_compiler = is_beyond_trials or architecture.is_custom or bool(hooks) or config.sync_bn
    if fuse == "auto" and (is_beyond_trials or config.freeze_bn):
        fuse = "off"
    if compile == "auto" and is_beyond_compiler:
        compile = "off"
    if resumed and resumed.is_resumable:  # a new verdict would change the rounding in mid-run
        fuse = resumed.settings.get("fuse", "off") if fuse == "auto" else fuse
        compile = resumed.settings.get("compile", "off") if compile == "auto" else compile
    if fuse == "on" and (config.freeze or config.freeze_bn):
        flag = "--freeze" if config.freeze else "--freeze-bn"
        log.warning("Training without fused blocks: %s freezes their BatchNorm.", flag)
        fuse = "off"
    return Speedups(fuse, gram_stages, compile)


def job_speedups(
    wanted: Speedups,
    config: Config,
    model: nn.Module,
    classes: int,
    loader: StepLoader,
    has_graphs: bool,
    device: torch.device,
    world: World,
) -> Speedups:
    """Call it on every rank. `config` has its precision and its crop size resolved."""
    assert config.crop_size is not None
    batch_sizes = world.gather(loader.shard.step_batch_sizes())
    spec = StepSpec(
        arch=config.arch,
        classes=classes,
        precision=config.precision,
        batch_size=max(map(max, batch_sizes)),
        crop=config.crop_size,
        cuda_graph=has_graphs,
        model_kwargs=config.model_kwargs,
        drop_path=config.drop_path,
        blurpool=has_blurpool(model.state_dict()),
        grad_checkpointing=config.grad_checkpointing,
        half_batchnorm=config.half_batchnorm,
        layers_digest=_layers_digest(model) if find_architecture(config.arch).is_custom else "",
    )
    return choose_speedups(wanted, model, spec, _run_length(config, config.crop_size, loader), device, world)


def _layers_digest(model: nn.Module) -> str:
    kinds = [type(layer).__name__ for layer in model.modules()]
    shapes = [weight.shape for weight in model.parameters()]
    return xxh3_64_hexdigest(ascii((kinds, shapes)).encode())


def _run_length(config: Config, last_crop: int, loader: StepLoader) -> RunLength:
    first = config.start_epoch or 0
    epochs = range(first, first + 1 if config.test or config.prof else config.epochs)
    crop = crop_sizes(config, last_crop)
    shapes = len(set(loader.shard.step_batch_sizes()))
    if not callable(crop):
        return RunLength(len(loader) * len(epochs), shapes)
    crops = list(map(crop, epochs))
    return RunLength(len(loader) * sum((side / last_crop) ** 2 for side in crops), shapes * len(set(crops)))
