"""Fitting a run's early, smaller crop sizes and its model to each other."""

import copy
from typing import Any

import torch
from torch import nn

from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.config.options import Config
from dali_imagenet.models.resizable_vit import make_resizable, patch_size
from dali_imagenet.optim.curriculum import Curriculum
from dali_imagenet.utils.errors import UserError, first_line


def in_whole_patches(
    config: Config, model: nn.Module, crop: int, resumed: Checkpoint | None
) -> dict[str, Any]:
    """For `resolve`: the early sizes, as the nearest multiples of a transformer's patch."""
    patch = patch_size(model)

    def rounded(size: int) -> int:
        if size >= crop:  # left for `Curriculum` to accept or refuse
            return size
        return min(max(round(size / patch), 1) * patch, crop)

    sizes: dict[str, Any] = {"early_crop_sizes": tuple(map(rounded, config.early_crop_sizes))}
    earlier = resumed.settings.get("start_crop_size") if resumed else None  # a run keeps what it began with
    if config.start_crop_size and config.start_crop_size != earlier:
        sizes["start_crop_size"] = rounded(config.start_crop_size)
    return sizes


def prepare_for_early_sizes(config: Config, model: nn.Module, batch_size: int) -> None:
    """Make the model take each size of the run, or refuse now and not in the middle of the run."""
    curriculum = Curriculum.of(config)
    crop = curriculum.crop_size
    early = sorted(curriculum.sizes - {crop})
    if early:
        make_resizable(model)
    for size in early:
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                copy.deepcopy(model).train()(torch.zeros(min(batch_size, 2), 3, size, size))
        except (AssertionError, RuntimeError, ValueError) as error:
            has_option = getattr(model, "dynamic_img_size", None) is False
            other = ", or add dynamic_img_size=True to --model-kwargs" if has_option else ""
            raise UserError(
                f"{config.arch} cannot train on the {size} px images of the run's early epochs "
                f"({first_line(error)}). Give --start-crop-size {crop} to train at one "
                f"size{other}."
            ) from error
