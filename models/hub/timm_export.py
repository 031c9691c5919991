"""Writing a model as a folder that `timm.create_model("local-dir:...")` opens.

Many of torchvision's models have a twin in timm: the same layers, but some under other names. The tensors of
each size come in the same order in both, and are matched by that. The caller checks the logits.
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from dali_imagenet.checkpoint.hub import LOCAL
from dali_imagenet.checkpoint.hub_config import CONFIG, WEIGHTS
from dali_imagenet.models.architectures import Architecture, OldResNet, Timm, Torchvision
from dali_imagenet.models.keys import Weights
from dali_imagenet.utils.files import utf8_name, write_atomic
from dali_imagenet.utils.preprocessing import Preprocessing

# torchvision's name, timm's name, and what timm must be told to build torchvision's variant.
_TWINS: list[tuple[str, str, dict[str, Any]]] = [
    (
        r"(?:old_)?((?:wide_)?resnex?t\d+\w*|densenet\d+|vgg\d+\w*|convnext_\w+|efficientnet_b[0-4])",
        r"\1",
        {},
    ),
    (r"(efficientnet_b[5-7])", r"\1", {"bn_eps": 1e-3}),
    (r"efficientnet_v2_(\w)", r"efficientnetv2_\1", {"bn_eps": 1e-3}),
    ("inception_v3", "inception_v3", {}),
    ("mobilenet_v2", "mobilenetv2_100", {}),
    (r"mobilenet_v3_(\w+)", r"mobilenetv3_\1_100", {"bn_eps": 1e-3}),
    ("swin_t", "swin_tiny_patch4_window7_224", {}),
    ("swin_s", "swin_small_patch4_window7_224", {}),
    ("swin_b", "swin_base_patch4_window7_224", {}),
    (r"vit_b_(\d+)", r"vit_base_patch\1_224", {}),
    (r"vit_l_(\d+)", r"vit_large_patch\1_224", {}),
]


def timm_name(architecture: Architecture) -> tuple[str, dict[str, Any]] | None:
    """The model's name in timm, and its arguments there."""
    if isinstance(architecture, Timm):
        return architecture.name.removeprefix("timm:").partition(".")[0], dict(architecture.keywords)
    if isinstance(architecture, Torchvision | OldResNet):
        for pattern, name, arguments in _TWINS:
            if found := re.fullmatch(pattern, architecture.name):
                return found.expand(name), arguments | ({"in_chans": 1} if architecture.is_grey else {})
    return None


def write_for_timm(
    folder: Path,
    architecture: Architecture,
    weights: Weights,
    outputs: int,
    preprocessing: Preprocessing,
    labels: list[str] | None,
    extra: dict[str, Any],
) -> nn.Module:
    """Write the weights and config.json, which also gets `extra`. Return the model as timm opens it."""
    import timm

    named = timm_name(architecture)
    assert named is not None
    name, arguments = named
    crop, channels = preprocessing.crop_size, architecture.channels
    known = timm.models.get_pretrained_cfg(name)
    if known.fixed_input_size:
        arguments.setdefault("img_size", crop)
    if not isinstance(architecture, Timm):
        with torch.device("meta"):
            twin = timm.create_model(name, num_classes=outputs, **arguments)
        weights = _renamed(weights, twin.state_dict())
    config = {
        "architecture": name,
        "num_classes": outputs,
        **({"label_names": labels} if labels else {}),
        **({"model_args": arguments} if arguments else {}),
        "pretrained_cfg": {
            "input_size": [channels, crop, crop],
            "fixed_input_size": known.fixed_input_size,
            "interpolation": preprocessing.interpolation,
            "crop_pct": _crop_fraction(crop, preprocessing.val_size),
            "crop_mode": preprocessing.crop_mode
            if preprocessing.crop_mode in ("squash", "border")
            else "center",
            "mean": preprocessing.mean[:channels],
            "std": preprocessing.std[:channels],
            "num_classes": outputs,
            "first_conv": known.first_conv,
            "classifier": known.classifier,
        },
        **extra,
    }
    write_atomic(folder / CONFIG, json.dumps(config, indent=2) + "\n")
    write_atomic(folder / WEIGHTS, safetensors.torch.save(weights))
    with utf8_name(folder) as readable:
        return timm.create_model(f"{LOCAL}{readable}", pretrained=True).eval()


def _renamed(weights: Weights, wanted: Weights) -> Weights:
    if all(key in weights and weights[key].shape == value.shape for key, value in wanted.items()):
        return {key: weights[key] for key in wanted}
    by_size = defaultdict(list)
    for tensor in weights.values():
        by_size[tensor.numel()].append(tensor)
    return {key: by_size[value.numel()].pop(0).reshape(value.shape) for key, value in wanted.items()}


def _crop_fraction(crop: int, size: int) -> float:
    """The shortest number from which timm, which rounds down, gets `size` again."""
    fractions = (math.floor(crop / size * 10**digits) / 10**digits for digits in range(3, 16))
    return next(own for own in fractions if own and math.floor(crop / own) == size)
