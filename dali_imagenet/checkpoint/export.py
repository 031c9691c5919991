"""A model's files for use without this project."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dali_imagenet.models.architectures import readable_names
from dali_imagenet.models.network import BACKBONES, resnet_key
from dali_imagenet.utils.description import DESCRIPTION_KEYS, write_description
from dali_imagenet.utils.files import write_whole

_SETTINGS = ("blurpool", "crop_size", "val_crop_size", "val_size", "interpolation", "mean", "std", "val_flip")


def write_weights(
    weights: Mapping[str, Tensor], described: Mapping[str, Any], stem: Path, formats: Sequence[str]
) -> list[Path]:
    """An old_resnet's keys become those of torchvision's ResNet. The description comes last in the result."""
    is_network = described["arch"] in BACKBONES
    plain = {
        resnet_key(key) if is_network else key: tensor.detach()
        .cpu()
        .clone(memory_format=torch.contiguous_format)
        for key, tensor in weights.items()
    }
    files = [Path(f"{stem}.{ending}") for ending in formats]
    for file in files:
        write_whole(file, _pickled(plain) if file.suffix == ".pth" else safetensors.torch.save(plain))
    return [*files, write_description(Path(f"{stem}.json"), _description(described), files)]


def _pickled(weights: Mapping[str, Tensor]) -> memoryview:
    torch.save(weights, content := io.BytesIO())
    return content.getbuffer()


def _description(described: Mapping[str, Any]) -> dict[str, Any]:
    settings = described["settings"]
    return {
        **{key: described[key] for key in sorted(DESCRIPTION_KEYS)},
        "settings": {name: settings[name] for name in ("arch", *_SETTINGS)},
        "class_names": readable_names(described["classes"]),
        "preprocessing": {
            "resize_shorter_side": settings["val_size"],
            "center_crop": settings["val_crop_size"] or settings["crop_size"],
            **{name: settings[name] for name in ("interpolation", "mean", "std")},
            "flip_average": settings["val_flip"],
        },
    }
