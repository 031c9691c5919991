"""transformers' image models, which behave here like any other: a batch of images in, logits out.

Hooks do that, and not a wrapper, so that the tensors keep their names. A backbone gets the classifier that
transformers has for its type. If there is none, it gets a linear layer on its pooled output.
"""

import inspect
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.checkpoint.transformers_config import (
    CLASSES,
    has_classifier,
    make_config,
    own_fields,
    quiet_transformers,
)
from dali_imagenet.models.architectures import Architecture
from dali_imagenet.models.keys import Weights
from dali_imagenet.utils.errors import UserError, did_you_mean
from dali_imagenet.utils.keywords import read_model_keywords
from dali_imagenet.utils.plugins import TRANSFORMERS, require

_HEAD = re.compile(r"(\w+_)?classifier(_distill)?\.")
# Such as encoder.layer.3, or encoder.stages.2.layers.5 where the blocks are in stages.
_BLOCK = re.compile(r".*?\.\d+(\.(layers|blocks?)\.\d+)?(?=\.)")


class Transformers(Architecture):
    """A type of model, such as dinov2. Its keywords are the fields of its configuration."""

    centre_crop = "center-floor"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        require("transformers", name, "transformers")
        self._type = name.removeprefix(TRANSFORMERS)
        self._kind = type(make_config(self._type, {}, name))
        self.has_classifier = has_classifier(self._kind)
        self.logits_hook = _logits if self.has_classifier else _logits_of_backbone
        self.may_drop_paths = "drop_path_rate" in own_fields(self._kind)
        self.drop_path_keyword = "drop_path_rate" if self.may_drop_paths else None

    @property
    def channels(self) -> int:
        return self.keywords.get("in_chans", self.keywords.get("num_channels", 3))

    def config(self, num_classes: int) -> Any:
        fields, known = dict(self.keywords), [*own_fields(self._kind), CLASSES, "in_chans"]
        if unknown := next((name for name in fields if name not in known), None):
            raise UserError(f"--model-kwargs: {self.name} has no {unknown}.{did_you_mean(unknown, known)}")
        if "in_chans" in fields:
            channels = {"num_channels": fields.pop("in_chans")}
            fields |= (
                {"vision_config": fields["vision_config"] | channels}
                if "vision_config" in fields
                else channels
            )
        return make_config(self._type, {**fields, "num_labels": num_classes}, self.name)

    def _build(self, num_classes: int, image_size: int | None) -> nn.Module:
        model = self.plain_model(num_classes)
        parts = (model, model.base_model, *model.children())
        if any("interpolate_pos_encoding" in inspect.signature(part.forward).parameters for part in parts):
            model.register_forward_pre_hook(_at_any_size, with_kwargs=True)
        model.register_forward_hook(self.logits_hook)
        # These two are timm's names, which --layer-decay and --grad-checkpointing ask for.
        model.group_matcher = partial(_group_matcher, _depths(model))
        if model.supports_gradient_checkpointing:
            model.set_grad_checkpointing = partial(_set_grad_checkpointing, model)
        return model.train()

    def plain_model(self, num_classes: int) -> Any:
        """Without the hooks."""
        import transformers

        auto = transformers.AutoModelForImageClassification if self.has_classifier else transformers.AutoModel
        config = self.config(num_classes)
        if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most of each image
            config.mask_ratio = 0.0
        with quiet_transformers():
            model = auto.from_config(config, trust_remote_code=False)
        if not self.has_classifier:
            width = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
            model.classifier = nn.Linear(width, num_classes)
        return model

    def inspect(self, source: Checkpoint, image_size: int | None) -> Checkpoint:
        """The names in a saved file are not always those in memory, and only transformers knows both."""
        skeleton = self._skeleton(image_size)
        if skeleton is not None and not source.weights.keys() <= skeleton.state_dict().keys():
            is_own = source.settings.get("arch") == self.name
            saved = (
                self.with_keywords(read_model_keywords(source.settings["model_kwargs"])) if is_own else self
            )
            source = replace(source, weights=saved._renamed(source.weights, type(skeleton)))
        return super().inspect(source, image_size)

    def _renamed(self, weights: Weights, kind: Any) -> Weights:
        """Without the tensors of other tasks, such as a decoder's or a text model's."""
        head = {key: value for key, value in weights.items() if _HEAD.match(key)}
        body = {key: value for key, value in weights.items() if key not in head}
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            model, report = kind.from_pretrained(
                None,
                config=self.config(2),
                state_dict=body,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        # Some classifiers add a norm after the pooling, which their backbones do not have.
        absent -= {key for key in absent if not head and ".pooler.layernorm." in key}
        return {key: value for key, value in model.state_dict().items() if key not in absent} | head


def _at_any_size(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, {"interpolate_pos_encoding": True, **kwargs}


def _logits(model: nn.Module, args: Any, output: Any) -> Tensor:
    return output.logits


def _logits_of_backbone(model: Any, args: Any, output: Any) -> Tensor:
    pooled = getattr(output, "pooler_output", None)
    if pooled is None:
        states = output.last_hidden_state
        pooled = states.mean(1) if states.dim() == 3 else states.mean((2, 3))
    return model.classifier(pooled.flatten(1))


def _depths(model: nn.Module) -> dict[str, int]:
    """As timm numbers them: 0 for the stem, then each block, and one more for all that follows them."""
    blocks: dict[str, int] = {}
    depths = {}
    for name, _ in model.named_parameters():
        block = None if _HEAD.match(name) else _BLOCK.match(name)
        if block:
            depths[name] = blocks.setdefault(block[0], len(blocks) + 1)
        else:
            depths[name] = 2**20 if blocks and "embed" not in name else 0
    return depths


def _group_matcher(depths: dict[str, int], coarse: bool = False) -> Any:
    return depths.__getitem__


def _set_grad_checkpointing(model: Any, enable: bool = True) -> None:
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"  # its older name
    if enable:
        getattr(model, f"{kind}_checkpointing_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{kind}_checkpointing_disable")()
