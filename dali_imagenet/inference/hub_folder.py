"""A trained model as a folder in the Hugging Face Hub's format: weights, config.json and a model card.

The folder is written for transformers or timm if one of them has the model. That library then opens it, and
its logits must be ours. Any other model gets a config.json that only this project reads.
"""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from dali_imagenet.assembly.trained_model import TrainedModel
from dali_imagenet.checkpoint.hub_config import CONFIG, MULTI_LABEL, OWN_SETTINGS, PROCESSOR, WEIGHTS
from dali_imagenet.engine.task import logits_of
from dali_imagenet.inference.model_card import model_card, what_differs
from dali_imagenet.models.architectures import Architecture
from dali_imagenet.models.hub.timm_export import timm_name, write_for_timm
from dali_imagenet.models.hub.transformers_export import write_for_transformers
from dali_imagenet.models.hub.transformers_model import Transformers
from dali_imagenet.models.imagenet import imagenet_wordnet_ids, imagenet_words
from dali_imagenet.models.keys import Weights
from dali_imagenet.run_dir.export import plain_weights
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.files import write_atomic

log = logging.getLogger(__name__)

CARD = "README.md"
HUB_FILES = (CONFIG, PROCESSOR, CARD)  # beside the weights
_TOLERANCE = 1e-3  # relative to the largest logit


def write_hub_folder(trained: TrainedModel, description: dict[str, Any], folder: Path) -> bool:
    """Return whether its weights are the plain ones. `folder` is a scratch folder."""
    weights = plain_weights(trained.model.state_dict(), trained.config.arch)
    library = _library(trained)
    if library and (problem := _write_for(library, trained, weights, folder)):
        log.warning("%s cannot open this model (%s). The folder is for load_model alone.", library, problem)
        (folder / PROCESSOR).unlink(missing_ok=True)
        library = None
    elif library:
        log.info("%s opens the folder, and gives the same logits.", library)
        for difference in what_differs(trained, library):
            log.info("In %s: %s", library, difference)
    else:
        variant = " with BlurPool" if trained.config.blurpool else ""
        log.info("timm has no %s%s, so the folder is for load_model alone.", trained.config.arch, variant)
    if library is None:
        _write_for_this_project(trained, weights, folder)
    write_atomic(folder / CARD, model_card(trained, description, library))
    return library != "transformers" and _has_same_tensors(folder / WEIGHTS, weights)


def _library(trained: TrainedModel) -> str | None:
    if trained.config.blurpool:
        return None
    if isinstance(trained.architecture, Transformers):
        return "transformers"
    return "timm" if timm_name(trained.architecture) else None


def _write_for(library: str, trained: TrainedModel, weights: Weights, folder: Path) -> str | None:
    """Return what went wrong, if anything did."""
    architecture, outputs = trained.architecture, trained.source.head_width or 0
    preprocessing = replace(trained.preprocessing, crop_size=trained.input_size)
    extra = {**_problem_type(trained), OWN_SETTINGS: _own_settings(trained)}
    labels = trained.classes[-outputs:] if trained.head.names else None  # one output is the second class's
    try:
        if isinstance(architecture, Transformers):
            labels = imagenet_words() if labels == imagenet_wordnet_ids() else labels
            opened = write_for_transformers(
                folder, architecture, weights, outputs, preprocessing, labels, extra
            )
        else:
            opened = write_for_timm(folder, architecture, weights, outputs, preprocessing, labels, extra)
        return _difference(opened, trained.model, architecture, trained.input_size)
    except (OSError, UserError):
        raise
    except Exception as error:  # each model refuses other arguments or sizes in its own way
        return first_line(error)


@torch.no_grad()
def _difference(opened: nn.Module, model: nn.Module, architecture: Architecture, crop: int) -> str | None:
    images = torch.randn(2, architecture.channels, crop, crop, generator=torch.Generator().manual_seed(0))
    expected = logits_of(model(images))
    error = (logits_of(opened(images)) - expected).abs().max()
    return None if error <= _TOLERANCE * expected.abs().max() else f"its logits differ by {error:.3g}"


def _own_settings(trained: TrainedModel) -> dict[str, Any]:
    """What the libraries have no place for."""
    config = trained.config
    settings: dict[str, Any] = {
        "val_flip": config.val_flip,
        "pixel_range": config.pixel_range,
        "transparency": config.transparency,
        "crop_mode": config.crop_mode,
    }
    if trained.head.names and trained.source.head_width == 1:
        settings["classes"] = trained.classes
    if trained.thresholds:
        settings["thresholds"] = trained.thresholds
    return settings


def _problem_type(trained: TrainedModel) -> dict[str, str]:
    """With it, the pipeline of transformers takes a sigmoid and no softmax, also for a model of timm's."""
    return {"problem_type": MULTI_LABEL} if trained.thresholds else {}


def _write_for_this_project(trained: TrainedModel, weights: Weights, folder: Path) -> None:
    saved = trained.config.saved_settings()
    names = ("arch", "model_kwargs", "crop_size", "val_crop_size", "val_size", "interpolation", "mean", "std")
    config = {
        "num_classes": trained.source.head_width,
        **({"label_names": trained.classes} if trained.head.names else {}),
        **_problem_type(trained),
        OWN_SETTINGS: {name: saved[name] for name in names} | _own_settings(trained),
    }
    write_atomic(folder / CONFIG, json.dumps(config, indent=2) + "\n")
    write_atomic(folder / WEIGHTS, safetensors.torch.save(weights))


def _has_same_tensors(file: Path, weights: Weights) -> bool:
    written = safetensors.torch.load(file.read_bytes())
    return {key: value.shape for key, value in written.items()} == {
        key: value.shape for key, value in weights.items()
    }
