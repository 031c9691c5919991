"""The run's model: its preprocessing, its initial weights, and a check that it accepts the input size."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

import torch
from torch import nn

from dali_imagenet.config.options import Config
from dali_imagenet.jobs.classes import head_rows
from dali_imagenet.jobs.data import Dataset
from dali_imagenet.models.registry import Architecture
from dali_imagenet.models.tweaks import add_blurpool, has_blurpool, init_linear_layers, zero_init_residual
from dali_imagenet.models.weights import ClassCountMismatchError, Head, head_width, load_weights
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.preprocessing import Preprocessing

log = logging.getLogger(__name__)


def choose_preprocessing(config: Config, architecture: Architecture) -> Preprocessing:
    """The config's settings, else the model's. All 224 px models share one resize, for comparable results."""
    published = default = architecture.preprocessing(config.pretrained)
    standard = Preprocessing()
    if published.crop_size == standard.crop_size:
        default = replace(published, val_size=standard.val_size, interpolation=standard.interpolation)
    is_resize_given = config.crop_size or config.val_size or config.interpolation
    if config.pretrained and default != published and not is_resize_given:
        log.info(
            "To match the published score of these weights, add --val-size %d --interpolation %s.",
            published.val_size,
            published.interpolation,
        )
    crop = config.val_crop_size or config.crop_size or default.crop_size
    scaled = replace(default, val_size=round(crop * default.val_size / default.crop_size))
    given = {name: getattr(config, name) for name in asdict(default) if getattr(config, name) is not None}
    chosen = replace(scaled, **given)
    if chosen.val_size < crop:
        flag = "--val-crop-size" if config.val_crop_size else "--crop-size"
        raise UserError(f"--val-size ({chosen.val_size}) must be at least {flag} ({crop}).")
    return chosen


def build_model(
    config: Config,
    architecture: Architecture,
    crop: int,
    dataset: Dataset,
    source: Checkpoint | None,
    resumes: bool,
) -> nn.Module:
    num_classes, is_fine_tuning = dataset.num_classes, not (resumes or config.evaluate)
    torch.manual_seed(config.seed)
    with _explain_size_errors(architecture, crop):
        model = architecture.build(num_classes, crop)
    if config.zero_init_residual and source is None:
        zero_init_residual(model, config.arch)
    if config.linear_init_std:
        init_linear_layers(model, config.linear_init_std)
    source_has_blurpool = source is not None and has_blurpool(source.weights)
    if source_has_blurpool:
        add_blurpool(model)
    if source is not None:
        _load_source(model, config, architecture, crop, dataset, source, is_fine_tuning)
    if config.blurpool and not source_has_blurpool:
        add_blurpool(model)
    return model


def _load_source(
    model: nn.Module,
    config: Config,
    architecture: Architecture,
    crop: int,
    dataset: Dataset,
    source: Checkpoint,
    is_fine_tuning: bool,
) -> None:
    num_classes = dataset.num_classes
    head = None
    rows = head_rows(config, source, dataset.classes) if is_fine_tuning else None
    if rows is not None and rows != list(range(head_width(source.weights) or 0)):
        # The head's tensors are those whose shape changes with the number of classes.
        own, wider = model.state_dict(), architecture.build(num_classes + 1, crop).state_dict()
        head = Head([key for key, value in wider.items() if value.shape != own[key].shape], rows)
    try:
        load_weights(model, source, config.arch, num_classes, may_replace_head=is_fine_tuning, head=head)
    except ClassCountMismatchError as error:
        advice = "Name its classes with --class-map FILE, or set the head's width with --train-class-num."
        if not config.evaluate:
            advice = "To train on other classes, start from --weights instead of --resume."
        raise UserError(f"{error} {advice}") from None


def check_input(
    model: nn.Module, architecture: Architecture, crop: int, batch_size: int, training: bool
) -> None:
    """Try an unusual size or a batch of one on a copy of the model, to fail before any file is written."""
    if crop == architecture.default_crop_size and (batch_size > 1 or not training):
        return
    with _explain_size_errors(architecture, crop), torch.no_grad(), torch.random.fork_rng(devices=[]):
        copy.deepcopy(model).train(training)(torch.zeros(min(batch_size, 2), 3, crop, crop))


@contextmanager
def _explain_size_errors(architecture: Architecture, crop: int) -> Iterator[None]:
    try:
        yield
    except (AssertionError, RuntimeError, ValueError) as error:
        if "more than 1 value per channel" in str(error):
            raise UserError(
                f"A rank would get a batch of one image, and the BatchNorm of {architecture.name} cannot "
                f"train on that at {crop} px. Use a larger -b or --crop-size, or fewer ranks."
            ) from error
        native = architecture.default_crop_size
        if crop == native or isinstance(error, UserError):
            raise
        raise UserError(
            f"{architecture.name} cannot take {crop} px images ({first_line(error)}). "
            f"Use --crop-size {native}."
        ) from error
