"""A trained model without its dataset, and its logits for single image files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dali_imagenet.checkpoint import discovery
from dali_imagenet.config.options import Config
from dali_imagenet.config.precedence import ConfigLayers, Settings
from dali_imagenet.config.resolution import config_for_checkpoint, resolve
from dali_imagenet.diagnostics.decoders import DecodingMode, choose_working_mode
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.task import scores
from dali_imagenet.jobs.model import choose_preprocessing
from dali_imagenet.launch.hardware import select_device
from dali_imagenet.models.registry import find_architecture, imagenet_wordnet_ids
from dali_imagenet.models.tweaks import add_blurpool, has_blurpool
from dali_imagenet.models.weights import head_width, load_weights
from dali_imagenet.openset.methods import OpenSetModel
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import choose_backend, val_loader
from dali_imagenet.pipelines.sources.folders import Tree
from dali_imagenet.pipelines.sources.labels import read_class_map
from dali_imagenet.pipelines.splits.open import SingleProcess, probe_unknown
from dali_imagenet.precision.modes import choose_precision
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import OPEN_SET_MODEL

_MAX_BATCH_SIZE = 64


@dataclass(frozen=True)
class TrainedModel:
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


def load_trained(path: str, flags: Settings) -> TrainedModel:
    """`path` is a checkpoint, weights or a run's folder. `flags` override the stored settings."""
    source = discovery.named(path, Path(), World())
    if source is None:
        raise UserError(f"There is no checkpoint {path}.")
    config = config_for_checkpoint(ConfigLayers({**flags, "evaluate": True}), source)
    source = source.with_ema_weights() if config.use_ema else source
    architecture = find_architecture(config.arch)
    preprocessing = choose_preprocessing(config, architecture)
    classes = _classes(source, flags.get("class_map"))
    model = architecture.build(len(classes), preprocessing.crop_size)
    if has_blurpool(source.weights):
        add_blurpool(model)
    load_weights(model, source, config.arch, len(classes), may_replace_head=False)
    model.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return TrainedModel(model, resolve(config, preprocessing, blurpool=has_blurpool(source.weights)), classes)


def _classes(source: Checkpoint, class_map: str | None) -> list[str]:
    """A name for each row of the head."""
    width = source.content["num_classes"] if source.is_described else head_width(source.weights) or 0
    names = source.classes or (imagenet_wordnet_ids() if width == 1000 else [])
    if class_map:
        names = read_class_map(Path(class_map).expanduser(), frozenset(names))
        wanted = len(source.classes) if source.classes else width
        if len(names) != wanted:
            raise UserError(f"{class_map} names {len(names)} classes, but {source.origin} has {wanted}.")
    return [*names, *map(str, range(len(names), width))]


def image_files(names: Sequence[str]) -> list[str]:
    """The named files, with each folder replaced by the images in it, at any depth."""
    files = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir():
            found = [str(path / file) for file in Tree(path, images_only=True).files()]
        else:
            found = [str(path)]
        if not found:
            raise UserError(f"There are no images in {path}.")
        files += found
    return files


def open_set_model(place: str, trained: TrainedModel) -> OpenSetModel:
    """`place` is the file, or the folder that `openset` wrote it to."""
    path = Path(place).expanduser()
    path = path / OPEN_SET_MODEL if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"There is no {path}. `dali-imagenet openset` writes it.")
    return OpenSetModel.load(path, trained.model)


def logits_of_files(trained: TrainedModel, files: Sequence[str]) -> Iterator[tuple[str, Tensor | str]]:
    """Yield each file with its logits. Unreadable files come last, each with the reason instead."""
    root = Path(Path.cwd().anchor)
    paths = [str(Path(file).absolute().relative_to(root)) for file in files]
    index = DatasetIndex.of(root, ["any"], paths, None, [0] * len(paths))
    errors = probe_unknown(index, SingleProcess())
    readable, unscored = np.flatnonzero(index.sizes[:, 0]), set(range(len(files)))
    if len(readable):
        for ids, logits in _batches(trained, index.subset(readable)):
            for number, row in zip(readable[ids.numpy()].tolist(), logits, strict=True):
                unscored.remove(number)
                yield files[number], row
    for number in sorted(unscored):
        yield files[number], errors.get(number, "it cannot be decoded")


@torch.no_grad()
def _batches(trained: TrainedModel, index: DatasetIndex) -> Iterator[tuple[Tensor, Tensor]]:
    config = trained.config
    assert config.crop_size and config.val_size and config.interpolation and config.mean and config.std
    device = select_device(config.device, World())
    precision = choose_precision(config.precision, device)
    precision.attach(trained.model.to(device), None)
    backend = choose_backend(config.loader)
    if device.type == "cuda":
        on_cpu = DecodingMode(backend, on_gpu=False)
        backend = choose_working_mode(on_cpu, config.loader == "auto", device, World(), lambda: False).backend
    loader = val_loader(
        index,
        min(config.batch_size, _MAX_BATCH_SIZE),
        config.val_crop_size or config.crop_size,
        config.val_size,
        device=device,
        backend=backend,
        dtype=precision.input_dtype,
        interpolation=config.interpolation,
        mean=config.mean,
        std=config.std,
        dali_cpu=True,  # too few images to gain from the GPU's decoder
        max_bad_files="100%",
    )
    for images, _, ids in loader:
        with precision.autocast():
            logits = scores(trained.model, images, config.val_flip)
        yield ids, logits.cpu()
