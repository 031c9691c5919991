"""A trained model, opened without a dataset."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dali_imagenet.checkpoint import discovery as finding
from dali_imagenet.config.options import Config
from dali_imagenet.config.precedence import Layers, Settings
from dali_imagenet.distributed.world import World
from dali_imagenet.job.own_code import without_unasked_code
from dali_imagenet.jobs.model import choose_preprocessing
from dali_imagenet.models.architectures import imagenet_wordnet_ids
from dali_imagenet.models.registry import find_architecture
from dali_imagenet.models.tweaks import add_blurpool, has_blurpool
from dali_imagenet.models.weights import head_width, load_weights
from dali_imagenet.pipelines.class_map import read_class_map
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # in fp32, on the host
    config: Config  # with its preprocessing resolved
    classes: list[str]

    def description(self) -> dict[str, Any]:
        width = len(self.classes)
        settings = self.config.saved_settings()
        return {
            "arch": self.config.arch,
            "settings": settings,
            "classes": self.classes,
            "left_out_classes": [],
            "num_classes": width,
        }


def open_trained(path: str, flags: Settings) -> Trained:
    """`path` is a checkpoint, weights or a run's folder. `flags` override what it says of itself."""
    source = finding.named(path, Path(), World())
    if source is None:
        raise UserError(f"There is no checkpoint {path}.")
    layers = Layers({**flags, "evaluate": True})
    config = without_unasked_code(layers.merge(source.settings), layers.merge(), source.origin)
    source = source.averaged() if config.use_ema else source
    architecture = find_architecture(config.arch)
    images, classes = choose_preprocessing(config, architecture), _classes(source, flags.get("class_map"))
    model = architecture.build(len(classes), images.crop_size)
    if has_blurpool(source.weights):
        add_blurpool(model)
    load_weights(model, source, config.arch, len(classes), may_replace_head=False)
    model.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Trained(model, replace(config, **asdict(images), blurpool=has_blurpool(source.weights)), classes)


def _classes(source: Checkpoint, class_map: str | None) -> list[str]:
    """A name for each row of the head."""
    width = source.content["num_classes"] if source.is_described else head_width(source.weights) or 0
    names = source.classes or (imagenet_wordnet_ids() if width == 1000 else [])
    if class_map:
        names = read_class_map(Path(class_map).expanduser(), frozenset(names))
        if len(names) != (wanted := len(source.classes or ()) or width):
            raise UserError(f"{class_map} names {len(names)} classes, but {source.origin} has {wanted}.")
    return [*names, *map(str, range(len(names), width))]
