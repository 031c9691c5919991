"""A trained model without its dataset: from a run, any trainer's file, or a pretrained model's name."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dali_imagenet.assembly.architecture import (
    architecture_of,
    check_input,
    explain_size_errors,
    with_channels_of,
)
from dali_imagenet.assembly.data import index_options
from dali_imagenet.assembly.labels import HeadClasses, recorded_class_map
from dali_imagenet.assembly.preprocessing import preprocessing_of_weights
from dali_imagenet.assembly.repository import for_trained
from dali_imagenet.checkpoint.hub import is_file_name
from dali_imagenet.checkpoint.hub_config import pretrained_classes
from dali_imagenet.checkpoint.layouts import DEIT, TIMM
from dali_imagenet.checkpoint.schema import (
    ASSUMED_CLASSES,
    DEFAULT_THRESHOLD,
    FIRST_NUMBER,
    THRESHOLDS,
    Checkpoint,
)
from dali_imagenet.config.layers import ConfigLayers, Settings
from dali_imagenet.config.options import Config
from dali_imagenet.config.resolution import config_for_any_data, resolve
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.task import class_count
from dali_imagenet.models.architectures import Architecture
from dali_imagenet.models.features import FeatureReader
from dali_imagenet.models.imagenet import imagenet_wordnet_ids, is_torchvision_download
from dali_imagenet.models.registry import fetch_pretrained, find_pretrained
from dali_imagenet.models.size import model_size
from dali_imagenet.models.tweaks import add_blurpool, has_blurpool
from dali_imagenet.models.weights import load_weights, no_head
from dali_imagenet.pipelines.sources.class_map import read_class_map
from dali_imagenet.pipelines.splits.open import training_labels
from dali_imagenet.run_dir import discovery
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import Preprocessing

log = logging.getLogger(__name__)

_STAND_IN_OUTPUTS = 2  # of the random head that a backbone gets


@dataclass(frozen=True)
class TrainedModel:
    model: nn.Module  # in fp32, on the host
    architecture: Architecture
    config: Config  # with its preprocessing resolved
    preprocessing: Preprocessing
    head: HeadClasses
    source: Checkpoint
    is_pretrained: bool
    provenance: str  # sentences that say which weights were taken
    head_keys: list[str]  # of a backbone, the layer that stands in for its missing head

    def feature_reader(self) -> FeatureReader:
        """Call it while the model is in fp32."""
        keys = self.head_keys or self.architecture.head_keys(self.preprocessing.crop_size)
        return FeatureReader(self.model, keys, self.input_size)

    @property
    def classes(self) -> list[str]:
        """A name for each output. One that has none is called by its number."""
        names = self.head.names or []
        return [*names, *map(str, range(len(names), self.head.width))]

    @property
    def thresholds(self) -> list[float] | None:
        """For a model of tags, the probability above which each is given. None for any other model."""
        if not (self.source.is_multi_label and self.head.width):
            return None
        return self.source.thresholds or [DEFAULT_THRESHOLD] * self.head.width

    @property
    def input_size(self) -> int:
        """The side of the images that it is given in validation and in use."""
        return self.config.val_crop_size or self.preprocessing.crop_size

    def description(self) -> dict[str, Any]:
        first_number = self.source.content.get(FIRST_NUMBER)
        return {
            **({} if first_number is None else {FIRST_NUMBER: first_number}),
            **({THRESHOLDS: self.thresholds} if self.thresholds else {}),
            "arch": self.config.saved_settings()["arch"],
            "settings": self.config.saved_settings(),
            "classes": self.classes,
            ASSUMED_CLASSES: self.head.names is None,
            "left_out_classes": [],
            "num_classes": self.source.head_width,
            "size": model_size(self.model, self.input_size),
        }


def load_trained(
    name: str, flags: Settings, world: World | None = None, test_size: bool = False, needs_head: bool = True
) -> TrainedModel:
    """`name` is a run's folder, a file, a repository or a pretrained model. Call it on every rank.

    Without `needs_head` it may be a backbone. Then `head.width` is 0, and only its features mean anything.
    """
    world = world or World()
    layers = ConfigLayers({**flags, "evaluate": True})
    found = None if _is_timms_own(name) else discovery.delivered(name, Path(), world, layers.given.use_ema)
    if found:
        config = config_for_any_data(for_trained(layers, found, world), found)
    else:
        config = _config_for_name(name, layers)
    return build_trained(config, found, layers.given.class_map, world, test_size, needs_head)


def _is_timms_own(name: str) -> bool:
    """timm knows each model that it publishes, so only the weights need be in the cache."""
    if not name.startswith("timm/") or Path(name).exists():
        return False
    import timm

    return "@" not in name and timm.is_model(name.removeprefix("timm/"))


def build_trained(
    config: Config,
    found: Checkpoint | None,
    class_map: str | None,
    world: World,
    test_size: bool = False,
    needs_head: bool = True,
) -> TrainedModel:
    """Without `found`, it has the pretrained weights. `class_map` is the user's, and not a stored one."""
    config = with_channels_of(config, found)
    architecture = architecture_of(config)
    preprocessing = preprocessing_of_weights(config, architecture, found, test_size)
    size = preprocessing.crop_size

    source = found or world.from_main(lambda: fetch_pretrained(architecture, size))
    source = architecture.inspect(source.with_ema_weights() if config.use_ema else source, size)
    if source.head_width == 0 and needs_head:
        raise no_head(source)
    if source.is_multi_label:
        _check_thresholds(source)
    if config.train_class_num not in (None, source.head_width):
        raise UserError(
            f"The head of {source.origin} has {source.head_width} classes, which does not fit "
            f"--train-class-num {config.train_class_num}."
        )
    head = world.from_main(lambda: _head_classes(source, config, class_map, found is None))
    outputs = source.head_width or _STAND_IN_OUTPUTS
    with explain_size_errors(architecture, size):
        model = architecture.build(outputs, size)
    if has_blurpool(source.weights):
        add_blurpool(model)
    is_backbone = source.head_width == 0
    new_keys = load_weights(model, source, config.arch, outputs, may_replace_head=is_backbone, is_quiet=True)
    # A head may have hidden layers too. The features are what enters the first one that has no weights.
    new_layers = [key for key in new_keys if model.state_dict()[key].dim() > 1]
    check_input(model, architecture, config.val_crop_size or size, 1, training=False)
    model.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    config = resolve(config, preprocessing, blurpool=has_blurpool(source.weights))
    provenance = _provenance(source)
    if head.origin != source.origin:
        provenance += f" Its classes are those of {head.origin}."
    return TrainedModel(
        model, architecture, config, preprocessing, head, source, found is None, provenance, new_layers[:1]
    )


def _check_thresholds(source: Checkpoint) -> None:
    """They are in a JSON file, which a user may edit."""
    thresholds = source.thresholds
    if thresholds is None:
        return
    has_one_each = isinstance(thresholds, list) and len(thresholds) == source.head_width
    if not (has_one_each and all(isinstance(value, int | float) and 0 <= value <= 1 for value in thresholds)):
        raise UserError(
            f"The thresholds of {source.origin} must be a list of {source.head_width} numbers from 0 to 1, "
            "one for each class. Correct them in its JSON file."
        )


def _config_for_name(name: str, layers: ConfigLayers) -> Config:
    if Path(name).expanduser().is_dir():
        raise UserError(f"There is no checkpoint in {name}. Name the file of the weights.")
    if is_file_name(name) or re.search(r"[/\\]", name.removeprefix("timm/")):
        is_like_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_file_name(name)
        advice = f" For a model on the Hub, give hf-hub:{name}." if is_like_hub_name else ""
        raise UserError(f"There is no checkpoint {name}.{advice}")
    arch = find_pretrained(name)
    if layers.flags.get("arch", arch) not in (arch, name):
        raise UserError(f"There is no checkpoint {name}. As a pretrained model's name, it needs no -a.")
    return ConfigLayers({**layers.flags, "arch": arch, "pretrained": True}).given


def _head_classes(
    source: Checkpoint, config: Config, class_map: str | None, is_pretrained: bool
) -> HeadClasses:
    width, writer = class_count(source.head_width or 0), source.layout.writer
    trainer = replace(source.layout, weights={}, ema_weights=None)  # small enough to send to every rank
    is_download = width == 1000 and is_torchvision_download(config.arch, Path(source.origin).name)
    names = pretrained_classes(width) if is_pretrained or is_download else source.classes
    if width == 0:
        return HeadClasses(source.origin, 0)
    if source.layout.config_file and names and len(names) > width and not class_map:
        raise UserError(
            f"{source.layout.config_file} names {len(names)} classes, but {source.origin} has {width}. If it "
            "is another model's file, move the weights to a folder of their own."
        )
    if source.layout.config_file and names and len(names) == 1 == source.head_width:
        names = [f"not {names[0]}", names[0]]  # the one output of a binary classifier
    class_map = class_map or recorded_class_map(source)
    if not class_map:
        left_out = source.content["left_out_classes"] if source.is_described else ()
        is_mapped = bool(source.settings.get("class_map"))
        head = HeadClasses(
            source.origin, width, names, left_out, is_mapped, trainer, source.content.get(FIRST_NUMBER)
        )
        return head if names else _named_by_its_dataset(head, config)
    known = names or (imagenet_wordnet_ids() if width == 1000 else [])
    mapped, first_number = read_class_map(
        Path(class_map).expanduser(), frozenset(known), config.text_encoding
    )
    if config.train_class_num or (config.openset and len(mapped) > width):
        return HeadClasses(class_map, width, mapped[:width], mapped[width:], True, trainer, first_number)
    wanted = len(names) if names else width
    if len(mapped) != wanted:
        problem = f"{class_map} names {len(mapped)} classes, but {source.origin} has {wanted}."
        # These trainers make 1,000 outputs unless they are told how many classes there are.
        if len(mapped) > wanted or writer not in (TIMM, DEIT):
            raise UserError(problem)
        log.warning("%s They are taken as its first outputs.", problem)
    return HeadClasses(class_map, width, mapped, is_mapped=True, trainer=trainer, first_number=first_number)


def _named_by_its_dataset(head: HeadClasses, config: Config) -> HeadClasses:
    """timm and DeiT record no class names, but where their data was. It may still be there."""
    folder = Path(head.trainer.dataset)
    train = training_labels(folder, index_options(config, World())) if head.trainer.dataset else None
    if train is None or train.is_numbered or len(train.classes) > head.width:
        return head
    return head.with_first_classes(train)


def _provenance(source: Checkpoint) -> str:
    what = f"the EMA weights of {source.origin}" if source.is_ema else source.origin
    by = f", which {source.layout.writer} wrote" if source.layout.writer else ""
    when = "" if source.finished_epochs is None else f", saved after epoch {source.finished_epochs}"
    if source.content.get("progress") and source.is_resumable:
        when = f", saved in epoch {source.content['epoch'] + 1} after step {source.content['step']}"
    text = f"Loaded {what}{by}{when}."
    if source.best and source.best.is_ema == source.is_ema:
        text += f" That is the run's best, by {source.best.metric}."
    if source.layout.ema_weights and not source.is_ema:
        text += " It also has EMA weights, which --use-ema takes."
    return text
