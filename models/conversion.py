"""Converting saved weights for a model: their names, channels, and position embeddings at another size."""

import re
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torchvision.models import vision_transformer

from dali_imagenet.models.keys import Weights, match_keys
from dali_imagenet.models.tweaks import is_grey

POSITIONAL = re.compile(r"pos_?emb|rel(ative)?_pos|attention_bias|attn_mask")
"""The names of the tensors whose shape depends on the input size."""


class Converted(NamedTuple):
    weights: Weights
    unused: list[str]  # the saved keys of modules that lie beside the model
    is_resampled: bool


def convert(saved: Mapping[str, Tensor], model: nn.Module) -> Converted:
    wanted = model.state_dict()
    weights, unused = match_keys(saved, wanted)
    # Older releases of timm saved buffers that a model now computes for itself.
    computed = dict(model.named_buffers()).keys() - wanted.keys()
    weights = {key: value for key, value in weights.items() if key not in computed}
    if is_grey(model):
        weights = _for_grey(weights, wanted)
    misfits = _misfits(weights, wanted)
    resized = [key for key in misfits if key in weights]
    # timm would resample a patch embedding too, and so hide that the model is the wrong one.
    if not misfits or not all(map(POSITIONAL.search, resized)):
        return Converted(weights, unused, False)
    try:
        converted = _by_its_library(weights, model)
    except Exception:  # the converters assume the files that they were written for
        return Converted(weights, unused, False)
    if len(_misfits(converted, wanted)) >= len(misfits):
        return Converted(weights, unused, False)
    return Converted(converted, unused, bool(resized))


def _for_grey(weights: Weights, wanted: Weights) -> Weights:
    """A filter that is summed over its colours answers a grey image as it did before."""
    narrowed = dict(weights)
    for key, value in wanted.items():
        is_kernel = getattr(value, "ndim", 0) == 4 and key in weights
        if is_kernel and value.shape[1] == 1 and weights[key].shape[1:2] == (3,):
            narrowed[key] = weights[key].float().sum(1, keepdim=True)
    return narrowed


def _by_its_library(weights: Weights, model: nn.Module) -> Weights:
    if isinstance(model, vision_transformer.VisionTransformer):
        return vision_transformer.interpolate_embeddings(
            model.image_size, model.patch_size, OrderedDict(weights)
        )
    # timm applies this function to pretrained weights. It also knows the authors' names for them.
    module = type(model).__module__
    if module.startswith("timm.") and hasattr(sys.modules[module], "checkpoint_filter_fn"):
        return dict(sys.modules[module].checkpoint_filter_fn(dict(weights), model))
    return weights


def _misfits(weights: Weights, wanted: Weights) -> list[str]:
    """The model's keys that are missing or have another shape, apart from the number of classes."""

    def fits(key: str) -> bool:
        start = 0 if POSITIONAL.search(key) else 1
        return key in weights and getattr(weights[key], "shape", ())[start:] == wanted[key].shape[start:]

    return [key for key in wanted if not fits(key) and not key.endswith("num_batches_tracked")]
