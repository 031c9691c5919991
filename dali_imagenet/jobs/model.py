"""The run's model: its preprocessing, its first weights, and a check that it can take the batches."""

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
from dali_imagenet.models.weights import Head, OtherClassCountError, head_width, load_weights
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.preprocessing import Preprocessing

log = logging.getLogger(__name__)


def choose_preprocessing(config: Config, architecture: Architecture) -> Preprocessing:
    """The settings, else the model's own. At 224 px all models share one resize, so that results compare."""
    published = own = architecture.preprocessing(config.pretrained)
    usual = Preprocessing()
    if published.crop_size == usual.crop_size:
        own = replace(published, val_size=usual.val_size, interpolation=usual.interpolation)
    if (
        config.pretrained
        and own != published
        and not (config.crop_size or config.val_size or config.interpolation)
    ):
        log.info(
            "To match the published score of these weights, add --val-size %d --interpolation %s.",
            published.val_size,
            published.interpolation,
        )
    crop = config.val_crop_size or config.crop_size or own.crop_size
    given = {name: value for name in asdict(own) if (value := getattr(config, name)) is not None}
    chosen = replace(replace(own, val_size=round(crop * own.val_size / own.crop_size)), **given)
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
    with _blaming_the_size(architecture, crop):
        model = architecture.build(num_classes, crop)
    if config.zero_init_residual and source is None:
        zero_init_residual(model, config.arch)
    if config.linear_init_std:
        init_linear_layers(model, config.linear_init_std)
    is_blurred = source is not None and has_blurpool(source.weights)
    if is_blurred:
        add_blurpool(model)
    if source is not None:
        _load(model, config, architecture, crop, dataset, source, is_fine_tuning)
    if config.blurpool and not is_blurred:
        add_blurpool(model)
    return model


def _load(
    model: nn.Module,
    config: Config,
    architecture: Architecture,
    crop: int,
    dataset: Dataset,
    source: Checkpoint,
    is_fine_tuning: bool,
) -> None:
    num_classes = dataset.num_classes
    head, rows = None, head_rows(config, source, dataset.classes) if is_fine_tuning else None
    if rows is not None and rows != list(range(head_width(source.weights) or 0)):
        own, wider = model.state_dict(), architecture.build(num_classes + 1, crop).state_dict()
        head = Head([key for key, value in wider.items() if value.shape != own[key].shape], rows)
    try:
        load_weights(model, source, config.arch, num_classes, may_replace_head=is_fine_tuning, head=head)
    except OtherClassCountError as error:
        advice = "Name its classes with --class-map FILE, or set the head's width with --train-class-num."
        if not config.evaluate:
            advice = "To train on other classes, start from --weights instead of --resume."
        raise UserError(f"{error} {advice}") from None


def check_input(
    model: nn.Module, architecture: Architecture, crop: int, batch_size: int, training: bool
) -> None:
    """Try an unusual size or a batch of one on a copy, so that it fails before any file is touched."""
    if crop == architecture.preprocessing(pretrained=False).crop_size and (batch_size > 1 or not training):
        return
    with _blaming_the_size(architecture, crop), torch.no_grad(), torch.random.fork_rng(devices=[]):
        copy.deepcopy(model).train(training)(torch.zeros(min(batch_size, 2), 3, crop, crop))


@contextmanager
def _blaming_the_size(architecture: Architecture, crop: int) -> Iterator[None]:
    try:
        yield
    except (AssertionError, RuntimeError, ValueError) as error:
        if "more than 1 value per channel" in str(error):
            raise UserError(
                f"A rank would get a batch of one image, and the BatchNorm of {architecture.name} cannot "
                f"train on that at {crop} px. Use a larger -b or --crop-size, or fewer ranks."
            ) from error
        own = architecture.preprocessing(pretrained=False).crop_size
        if crop == own or isinstance(error, UserError):
            raise
        raise UserError(
            f"{architecture.name} cannot take {crop} px images ({first_line(error)}). Use --crop-size {own}."
        ) from error
