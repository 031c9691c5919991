"""A trained model's logits for single image files."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dali_imagenet.assembly.data import index_options
from dali_imagenet.assembly.loaders import make_val_loader
from dali_imagenet.assembly.trained_model import TrainedModel
from dali_imagenet.config.options import FEATURE_METHODS, Config
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.tag_metrics import tag_probabilities
from dali_imagenet.engine.task import scores
from dali_imagenet.evaluation.scorer import not_finite_advice
from dali_imagenet.inference.inputs import find_images
from dali_imagenet.launch.hardware import select_device
from dali_imagenet.openset.features import Features, ScaleReader
from dali_imagenet.openset.methods import OpenSetModel
from dali_imagenet.pipelines.decode.value_range import range_flag
from dali_imagenet.pipelines.index import DatasetIndex, PixelRules
from dali_imagenet.pipelines.splits.probe import measured_range, probe_unknown, with_pixel_rules
from dali_imagenet.precision.modes import choose_precision
from dali_imagenet.utils.communicator import Communicator
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import OPEN_SET_MODEL

_MAX_BATCH_SIZE = 64


class Output(NamedTuple):
    """Of one image, as a batch of one."""

    logits: Tensor
    features: Features | None


def open_set_model(place: str, trained: TrainedModel, method: str) -> OpenSetModel:
    """`place` is the file, or the folder that `openset` wrote it to."""
    if trained.thresholds:
        raise UserError(
            f"--openset needs a model of one class for each image, and {trained.source.origin} gives tags."
        )
    path = Path(place).expanduser()
    path = path / OPEN_SET_MODEL if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"There is no {path}. `dali-imagenet openset` writes it.")
    model = OpenSetModel.load(path, trained.model)
    if method in model.unreliable:
        raise UserError(
            f"{method} is not reliable with {path}: {model.unreliable[method]}. Give --method energy."
        )
    if method in FEATURE_METHODS and model.mahalanobis is None:
        raise UserError(f"{path} was fitted without {method}. Run `dali-imagenet openset` again.")
    return model


def outputs_of_files(
    trained: TrainedModel, names: Sequence[str], with_features: bool = False
) -> Iterator[tuple[str, Output | str]]:
    """Yield each image's name with its output, or with the reason why it has none."""
    trained.head.explain_numbers()
    indexing, scorer = index_options(trained.config, World()), _Scorer(trained, with_features)
    with redirect_stdout(sys.stderr):  # standard output is for the answers
        found = find_images(names, indexing)
    all_errors = [probe_unknown(images.index, indexing.comm) for images in found]
    rules = _pixel_rules(trained.config, [images.index for images in found], indexing.comm)
    for images, errors in zip(found, all_errors, strict=True):
        readable, is_scored = np.flatnonzero(images.index.sizes[:, 0]), np.zeros(len(images.index), bool)
        index = with_pixel_rules(images.index.subset(readable), rules, indexing.comm)
        for ids, logits, features in scorer.batches(index) if len(readable) else ():
            for position, number in enumerate(readable[ids.numpy()].tolist()):
                is_scored[number], row = True, slice(position, position + 1)
                if logits[row].softmax(1).isnan().any():  # as it is for an infinite logit
                    yield images.name(number), f"its scores are NaN. {scorer.advice.removesuffix('.')}"
                else:
                    yield images.name(number), Output(logits[row], features and features.select(row))
        for number in np.flatnonzero(~is_scored).tolist():
            yield images.name(number), errors.get(number, "it cannot be decoded")
        for bad in images.index.bad_files:
            yield images.prefix + bad.path, bad.reason


def tag_answer(
    path: str,
    logits: Tensor,
    classes: Sequence[str],
    names: Sequence[str],
    thresholds: Sequence[float],
    count: int,
) -> dict[str, Any]:
    """What --json prints for a model of tags. `top` has the `count` likeliest classes, and every tag."""
    probabilities = tag_probabilities(logits.numpy())
    is_given, ranked = probabilities > thresholds, np.argsort(-probabilities, kind="stable").tolist()
    return {
        "path": path,
        "labels": list(compress(classes, is_given)),
        "probabilities": dict(zip(classes, probabilities.tolist(), strict=True)),
        "top": [
            {
                "label": label,
                "class": classes[label],
                "name": names[label],
                "probability": probabilities.item(label),
            }
            for place, label in enumerate(ranked)
            if place < count or is_given[label]
        ],
    }


def _pixel_rules(config: Config, indexes: Sequence[DatasetIndex], comm: Communicator) -> PixelRules:
    """If the weights have no range, all the images that were named share one."""
    pixel_range = config.pixel_range
    if pixel_range is None and (pixel_range := measured_range(indexes, comm)):
        note = f"The weights have no range for 16-bit and float images. These have {range_flag(pixel_range)}."
        print(note, file=sys.stderr)
    return PixelRules(config.exif_rotate is not False, pixel_range, config.transparency)


class _Scorer:
    """The model on its device, for one index after another."""

    def __init__(self, trained: TrainedModel, with_features: bool) -> None:
        config, self._trained = trained.config, trained
        device = select_device(config.device, World())
        self._precision = choose_precision(config.precision, device)
        self.advice = not_finite_advice(self._precision.name)
        self._model = trained.model.to(device)
        self._reader = ScaleReader(trained.feature_reader()) if with_features else None
        self._precision.attach(self._model, None)
        self._options = {
            "batch_size": min(config.batch_size, _MAX_BATCH_SIZE),
            "device": device,
            "backend": config.loader,
            "dtype": self._precision.input_dtype,
            "dali_cpu": True,  # too few images to gain from the GPU's decoder
            "max_bad_files": "100%",
        }

    @torch.no_grad()
    def batches(self, index: DatasetIndex) -> Iterator[tuple[Tensor, Tensor, Features | None]]:
        config, index = self._trained.config, replace(index, bad_files=())
        for images, _, ids in make_val_loader(config, index, self._trained.preprocessing, self._options):
            with self._precision.autocast():
                if self._reader:
                    logits, features = self._reader(self._model, images, config.val_flip)
                else:
                    logits, features = scores(self._model, images, config.val_flip), None
            yield ids, logits.cpu(), features and features.cpu()
