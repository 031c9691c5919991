"""Writing a transformers model in its own format, with an image processor that does what validation did."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from dali_imagenet.checkpoint.hub_config import PROCESSOR, WEIGHTS
from dali_imagenet.checkpoint.transformers_config import quiet_transformers
from dali_imagenet.models.hub.transformers_model import Transformers
from dali_imagenet.models.keys import Weights
from dali_imagenet.utils.files import utf8_name, write_atomic
from dali_imagenet.utils.preprocessing import Preprocessing


def write_for_transformers(
    folder: Path,
    architecture: Transformers,
    weights: Weights,
    outputs: int,
    preprocessing: Preprocessing,
    labels: list[str] | None,
    extra: dict[str, Any],
) -> nn.Module:
    """Write the weights and both configurations. Return the model as transformers opens it, giving logits."""
    model = architecture.plain_model(outputs).eval()
    model.load_state_dict(weights)
    _fix_input_size(model, architecture.channels, preprocessing.crop_size)
    if labels:
        model.config.id2label = dict(enumerate(labels))
        model.config.label2id = {name: number for number, name in enumerate(labels)}
    model.config.update(extra)
    write_atomic(
        folder / PROCESSOR, json.dumps(_processor(preprocessing, architecture.channels), indent=2) + "\n"
    )
    with quiet_transformers(), utf8_name(folder) as readable:
        model.save_pretrained(readable)
        opened = type(model).from_pretrained(readable)
    shutil.copymode(folder / PROCESSOR, folder / WEIGHTS)  # safetensors makes it private
    if not architecture.has_classifier:  # transformers opens the backbone, and leaves our layer out
        opened.classifier = model.classifier
    opened.register_forward_hook(architecture.logits_hook)
    return opened.eval()


def _processor(preprocessing: Preprocessing, channels: int) -> dict[str, Any]:
    """BiT's has no rules of its own, so it serves any model."""
    size, crop = preprocessing.val_size, preprocessing.crop_size
    is_squashed = preprocessing.crop_mode == "squash"
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "size": {"height": size, "width": size} if is_squashed else {"shortest_edge": size},
        "resample": int(Image.Resampling[preprocessing.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": {"height": crop, "width": crop},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean[:channels],
        "image_std": preprocessing.std[:channels],
    }


@torch.no_grad()
def _fix_input_size(model: Any, channels: int, crop: int) -> None:
    """ViT and its kind take another size only when asked to. So their positions are resampled once, here."""
    config = getattr(model.config, "vision_config", model.config)
    owner = next((own for own in model.modules() if hasattr(own, "interpolate_pos_encoding")), None)
    if owner is None or getattr(config, "image_size", crop) == crop or _takes(model, channels, crop):
        return
    holder, name = (
        (owner.position_embedding, "weight")
        if hasattr(owner, "position_embedding")
        else (owner, "position_embeddings")
    )
    table: Tensor = getattr(holder, name)
    more_patches = (crop // config.patch_size) ** 2 - (config.image_size // config.patch_size) ** 2
    tokens = torch.zeros(1, table.shape[-2] + more_patches, table.shape[-1])
    resampled = owner.interpolate_pos_encoding(tokens, crop, crop)
    setattr(
        holder, name, nn.Parameter(resampled.reshape(*table.shape[:-2], -1, table.shape[-1]).contiguous())
    )
    config.image_size = crop


def _takes(model: nn.Module, channels: int, crop: int) -> bool:
    try:
        model(torch.zeros(1, channels, crop, crop))
    except (ValueError, RuntimeError):
        return False
    return True
