"""The architecture that a Config names, and whether it takes the job's image size."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import with_model_keywords
from dali_imagenet.models.architectures import Architecture
from dali_imagenet.models.registry import find_architecture
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.keywords import merged_words, read_model_keywords


def architecture_of(config: Config) -> Architecture:
    drop_path = None if config.evaluate else config.drop_path
    return find_architecture(config.arch).with_keywords(read_model_keywords(config.model_kwargs), drop_path)


def with_channels_of(config: Config, source: Checkpoint | None) -> Config:
    """Weights whose first convolution has one channel need no flag that says so."""
    if source is None or source.is_described or config.modality != "image":
        return config
    kernels = [value.shape for value in source.weights.values() if getattr(value, "ndim", 0) == 4]
    if any(shape[1] == 3 for shape in kernels) or not any(shape[1] == 1 for shape in kernels):
        return config
    architecture = architecture_of(config)
    if architecture.is_custom or not architecture.has_fewer_channels(source, config.crop_size):
        return config
    return with_model_keywords(config, merged_words(config.model_kwargs, ["in_chans=1"]))


def check_input(
    model: nn.Module, architecture: Architecture, crop: int, batch_size: int, training: bool
) -> None:
    """Try an unusual size or a batch of one on a copy of the model, to fail before any file is written."""
    if crop == architecture.default_crop_size and (batch_size > 1 or not training):
        return
    with explain_size_errors(architecture, crop), torch.no_grad(), torch.random.fork_rng(devices=[]):
        copy.deepcopy(model).train(training)(torch.zeros(min(batch_size, 2), 3, crop, crop))


@contextmanager
def explain_size_errors(architecture: Architecture, crop: int) -> Iterator[None]:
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
