"""A class for each family of architectures: torchvision, timm, legacy and custom."""

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
import torchvision
from torch import nn

from dali_imagenet.checkpoint.hub import explain_hub_errors
from dali_imagenet.checkpoint.hub_config import WEIGHTS
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.models.conversion import convert
from dali_imagenet.models.keys import Weights
from dali_imagenet.models.network import BACKBONES, Network
from dali_imagenet.models.tweaks import (
    accept_colour,
    add_blurpool,
    first_convolution,
    has_blurpool,
    take_grey,
)
from dali_imagenet.models.weights import AUXILIARY_HEAD, HEAD_MODULE, guess_head_width
from dali_imagenet.utils.errors import UserError, did_you_mean, first_line
from dali_imagenet.utils.plugins import call_checked
from dali_imagenet.utils.preprocessing import Preprocessing

_INCEPTION_STATISTICS = (0.5,) * 3  # these replace torchvision's transform_input, which no file stores
_ODD_CLASS_COUNT = 1013  # no hidden layer is this wide, so only a head's tensors are


class Architecture:
    """A named model: how to build it, its pretrained weights and its preprocessing."""

    is_custom = False  # from register_model or an import path
    drop_path_keyword: str | None = "drop_path_rate"
    may_drop_paths = False  # without being asked to
    centre_crop = "center"  # the crop mode that its library's centre crop is

    def __init__(self, name: str) -> None:
        self.name = name
        self.keywords: dict[str, Any] = {}  # for the model's constructor
        self.recorded: dict[str, Any] = {}  # those of its config.json, which `with_keywords` adds to
        self.recorded_crop_size: int | None = None

    def with_keywords(self, keywords: Mapping[str, Any], drop_path: float | None = None) -> Self:
        """The same model with more arguments. A `drop_path` of 0 is given only to a model that has one."""
        changed = copy.copy(self)
        changed.keywords = {**self.recorded, **keywords}
        if drop_path and not self.drop_path_keyword:
            raise UserError(f"{self.name} has no stochastic depth. Give --drop-path 0, or use a timm: model.")
        if self.drop_path_keyword and (drop_path or (drop_path == 0 and self.may_drop_paths)):
            changed.keywords[self.drop_path_keyword] = drop_path
            if not drop_path and changed._skeleton(None) is None:
                return self.with_keywords(keywords)
        return changed

    @property
    def channels(self) -> int:
        return self.keywords.get("in_chans", 3)

    @property
    def is_grey(self) -> bool:
        """Loaders give three channels in any case. A model that takes one turns them to grey itself."""
        return self.channels == 1

    def has_fewer_channels(self, source: Checkpoint, image_size: int | None) -> bool:
        """Whether this model takes colour, and `source` grey."""
        skeleton = self._skeleton(image_size)
        stem = None if skeleton is None else first_convolution(skeleton)
        if skeleton is None or stem is None or self.is_grey:
            return False
        saved = convert(source.weights, skeleton).weights.get(f"{stem[0]}.weight")
        return saved is not None and saved.shape[1] * 3 == stem[1].in_channels

    def build(self, num_classes: int, image_size: int | None) -> nn.Module:
        if self.channels not in (1, 3) and not self.is_custom:
            raise UserError(f"{self.name} is set to {self.channels} input channels. Images have 1 or 3 here.")
        try:
            model = self._build(num_classes, image_size)
            if self.is_grey:
                take_grey(model)
            elif self.is_custom:
                accept_colour(model)
            return _without_last_sigmoid(model) if num_classes == 1 else model
        except (TypeError, KeyError, AssertionError, ValueError) as error:
            if not self.keywords:
                raise
            shown = " ".join(f"{name}={value}" for name, value in self.keywords.items())
            raise UserError(
                f"{self.name} cannot be built with {shown} ({first_line(error)}). Check --model-kwargs "
                "and --drop-path."
            ) from None

    def _build(self, num_classes: int, image_size: int | None) -> nn.Module:
        raise NotImplementedError

    @property
    def _keywords_but_channels(self) -> dict[str, Any]:
        """For a constructor that has no `in_chans`. `take_grey` then narrows its first convolution."""
        return {name: value for name, value in self.keywords.items() if name != "in_chans"}

    def pretrained_weights(self, image_size: int | None) -> Weights:
        raise UserError(
            f"{self.name} has no pretrained weights. Name a file instead (in `train`, with --weights)."
        )

    def preprocessing(self, pretrained: bool) -> Preprocessing:
        """What `train` starts from: the sizes and statistics that the model's authors use."""
        return Preprocessing()

    def published(self, pretrained: bool) -> Preprocessing:
        """Exactly how the model's authors validate at its training size."""
        return self.preprocessing(pretrained)

    def published_for_file(self, name: str) -> Preprocessing:
        """The same for a file that records nothing, and whose name may be that of a download."""
        return self.published(pretrained=False)

    def leaves_statistics_open(self, name: str) -> bool:
        """Whether such a file may need either of two means and deviations."""
        return False

    def published_for_testing(self) -> Preprocessing | None:
        """How they get a better score, usually at a larger size. None if they publish no other way."""
        return None

    def inspect(self, source: Checkpoint, image_size: int | None) -> Checkpoint:
        """`source` with its `head_width`, which is read from the tensors of this model's own classifier."""
        if source.is_described:
            return replace(source, head_width=source.content["num_classes"])
        width = guess_head_width(source.weights)
        skeleton = self._skeleton(image_size)
        if skeleton is not None and (keys := _head_keys(skeleton)):
            if has_blurpool(source.weights):
                add_blurpool(skeleton)
            weights = convert(source.weights, skeleton).weights
            absent = [name for name, _ in skeleton.named_parameters() if name not in weights]
            if isinstance(weights.get(keys[-1]), torch.Tensor):
                width = len(weights[keys[-1]])
            elif all(
                name in keys or HEAD_MODULE.match(name) or AUXILIARY_HEAD.match(name) for name in absent
            ):
                width = 0
        return replace(source, head_width=width)

    def head_keys(self, image_size: int | None) -> list[str]:
        """The tensors that have a row for each class. Empty if the model ignores `num_classes`."""
        skeleton = self._skeleton(image_size)
        return [] if skeleton is None else _head_keys(skeleton)

    def _skeleton(self, image_size: int | None) -> nn.Module | None:
        """The model for its names and shapes alone. None if it refuses the size or the number of classes."""
        # Some models compute their widths with tensors, which the meta device cannot.
        for device in ["cpu"] if self.is_custom else ["meta", "cpu"]:
            with suppress(Exception), torch.device(device), torch.random.fork_rng(devices=[]):
                return self.build(_ODD_CLASS_COUNT, image_size)
        return None

    @property
    def default_crop_size(self) -> int:
        return self.recorded_crop_size or self.preprocessing(pretrained=False).crop_size


def _without_last_sigmoid(model: nn.Module) -> nn.Module:
    """A binary classifier may end in its probability, and the losses and scores need its logit."""
    name, last = list(model.named_modules())[-1]
    if name and isinstance(last, nn.Sigmoid):
        model.set_submodule(name, nn.Identity())
    return model


def _head_keys(skeleton: nn.Module) -> list[str]:
    tensors = skeleton.state_dict().items()
    return [key for key, value in tensors if getattr(value, "shape", ())[:1] == (_ODD_CLASS_COUNT,)]


class Registered(Architecture):
    """A model that a factory function builds."""

    def __init__(
        self,
        name: str,
        factory: Callable[..., nn.Module],
        preprocessing: Preprocessing,
        is_custom: bool = True,
    ) -> None:
        super().__init__(name)
        self.is_custom = is_custom
        self._factory = factory
        self._preprocessing = preprocessing

    def _build(self, num_classes: int, image_size: int | None) -> nn.Module:
        keywords = self.keywords if self.is_custom else self._keywords_but_channels
        model = call_checked(self._factory, f"The model {self.name}", num_classes=num_classes, **keywords)
        if not isinstance(model, nn.Module):
            raise UserError(f"The model {self.name} returns a {type(model).__name__}, not a torch.nn.Module.")
        return model

    def preprocessing(self, pretrained: bool) -> Preprocessing:
        return self._with_timms_statistics if self.is_custom else self._preprocessing

    @cached_property
    def _with_timms_statistics(self) -> Preprocessing:
        """A factory may return one of timm's models, or wrap one."""
        skeleton = self._skeleton(None)
        described = (
            getattr(layer, "pretrained_cfg", None)
            for layer in (() if skeleton is None else skeleton.modules())
        )
        cfg = next(
            (cfg for cfg in described if isinstance(cfg, dict) and len(cfg.get("mean", ())) == 3), None
        )
        return (
            self._preprocessing
            if cfg is None
            else replace(self._preprocessing, mean=tuple(cfg["mean"]), std=tuple(cfg["std"]))
        )


class OldResNet(Architecture):
    drop_path_keyword = None

    def _build(self, num_classes: int, image_size: int | None) -> nn.Module:
        return Network(self.name, num_classes, **self._keywords_but_channels)

    def pretrained_weights(self, image_size: int | None) -> Weights:
        """The keys are torchvision's. `load_weights` renames them."""
        return Torchvision(BACKBONES[self.name]).pretrained_weights(image_size)


class Torchvision(Architecture):
    may_drop_paths = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.drop_path_keyword = (
            "stochastic_depth_prob" if name.startswith(("convnext", "efficientnet")) else None
        )

    @property
    def _is_inception(self) -> bool:
        return self.name in ("inception_v3", "googlenet")

    @property
    def _weights_enum(self) -> Any:
        # --pretrained means V1, because torchvision's DEFAULT changes between releases.
        choices = torchvision.models.get_model_weights(self.name)
        return choices.__members__.get("IMAGENET1K_V1", choices.DEFAULT)

    def _build(self, num_classes: int, image_size: int | None) -> nn.Module:
        options: dict[str, Any] = {"init_weights": True} if self._is_inception else {}
        if image_size and self.name.startswith("vit_"):
            options["image_size"] = image_size
        if image_size and self.name.startswith("maxvit"):
            options["input_size"] = (image_size, image_size)
        options |= self._keywords_but_channels
        return torchvision.models.get_model(self.name, num_classes=num_classes, **options)

    def pretrained_weights(self, image_size: int | None) -> Weights:
        options = {"aux_logits": True} if self._is_inception else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "auxiliary heads")
            return torchvision.models.get_model(self.name, weights=self._weights_enum, **options).state_dict()

    def preprocessing(self, pretrained: bool) -> Preprocessing:
        default = Preprocessing(299, 320) if self.name == "inception_v3" else Preprocessing()
        if not pretrained:
            return default
        if self._is_inception:
            return replace(default, mean=_INCEPTION_STATISTICS, std=_INCEPTION_STATISTICS)
        return self._preset(self._weights_enum)

    def published(self, pretrained: bool) -> Preprocessing:
        return self._preset(self._weights_enum) if pretrained else self.preprocessing(pretrained)

    def published_for_file(self, name: str) -> Preprocessing:
        for weights in torchvision.models.get_model_weights(self.name):
            if weights.url.endswith(f"/{name}"):
                return self._preset(weights)
        return self.published(pretrained=False)

    def leaves_statistics_open(self, name: str) -> bool:
        published = torchvision.models.get_model_weights(self.name)
        return self._is_inception and not any(weights.url.endswith(f"/{name}") for weights in published)

    def _preset(self, weights: Any) -> Preprocessing:
        preset = weights.transforms()
        return Preprocessing(
            crop_size=preset.crop_size[0],
            val_size=preset.resize_size[0],
            interpolation=preset.interpolation.value,
            mean=_INCEPTION_STATISTICS if self._is_inception else tuple(preset.mean),
            std=_INCEPTION_STATISTICS if self._is_inception else tuple(preset.std),
        )


class Timm(Architecture):
    may_drop_paths = True

    def __init__(self, name: str) -> None:
        import timm

        super().__init__(name)
        self._timm_name = name.removeprefix("timm:")
        try:
            self._pretrained_cfg = timm.models.get_pretrained_cfg(self._timm_name)
        except RuntimeError:  # a known model with an unknown tag
            base_name = self._timm_name.partition(".")[0]
            tagged = [f"timm:{model}" for model in timm.list_pretrained(f"{base_name}.*")]
            raise UserError(f"Unknown architecture {name!r}.{did_you_mean(name, tagged)}") from None
        if self._pretrained_cfg is None:
            known = [f"timm:{model}" for model in {*timm.list_models(), *timm.list_pretrained()}]
            raise UserError(f"Unknown architecture {name!r}.{did_you_mean(name, known)}")
        self.hub_id: str | None = self._pretrained_cfg.hf_hub_id  # of its pretrained weights

    def _build(self, num_classes: int, image_size: int | None) -> nn.Module:
        return self._create(image_size, num_classes=num_classes)

    def pretrained_weights(self, image_size: int | None) -> Weights:
        if not self._pretrained_cfg.has_weights:
            return super().pretrained_weights(image_size)
        with explain_hub_errors(self.hub_id, WEIGHTS) if self.hub_id else nullcontext():
            return self._create(image_size, pretrained=True).state_dict()

    def preprocessing(self, pretrained: bool) -> Preprocessing:
        cfg = self._pretrained_cfg
        crop = cfg.input_size[-1]
        size = max(crop, int(crop / cfg.crop_pct))
        return Preprocessing(crop, size, cfg.interpolation, tuple(cfg.mean), tuple(cfg.std))

    def published(self, pretrained: bool) -> Preprocessing:
        cfg = self._pretrained_cfg
        return replace(self.preprocessing(pretrained), crop_mode=cfg.crop_mode, crop_fraction=cfg.crop_pct)

    def published_for_testing(self) -> Preprocessing | None:
        cfg, trained = self._pretrained_cfg, self.published(pretrained=True)
        crop = (cfg.test_input_size or cfg.input_size)[-1]
        tested = replace(trained, crop_size=crop, crop_fraction=cfg.test_crop_pct or cfg.crop_pct)
        tested = replace(tested, val_size=tested.val_size_for(crop))
        return None if tested == trained else tested

    def _create(self, image_size: int | None, **options: Any) -> nn.Module:
        import timm

        if image_size and self._pretrained_cfg.fixed_input_size:
            options["img_size"] = image_size
        return timm.create_model(self._timm_name, **options | self.keywords)
