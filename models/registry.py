"""The model registry, and a class for each family of architectures: torchvision, timm, legacy, custom."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, overload

import torchvision
from torch import nn

from dali_imagenet.models.cifar_resnet import DEPTHS, SmallResNet
from dali_imagenet.models.network import BACKBONES, Network
from dali_imagenet.models.tweaks import add_blurpool, has_blurpool
from dali_imagenet.models.weights import Weights, load_weights
from dali_imagenet.utils.checkpoint import Checkpoint, read_checkpoint
from dali_imagenet.utils.errors import UserError, did_you_mean, first_line
from dali_imagenet.utils.files import PathLike
from dali_imagenet.utils.plugins import call_checked, import_callable, is_import_path
from dali_imagenet.utils.preprocessing import Preprocessing

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])


def create_model(
    name: str,
    num_classes: int = 1000,
    *,
    pretrained: bool = False,
    weights: PathLike | None = None,
    image_size: int | None = None,
) -> nn.Module:
    """Build a model by name, and optionally load weights into it.

    Weights made for another number of classes are loaded without their head.

    Args:
        name: A torchvision classifier such as "resnet50", a CIFAR ResNet such as "resnet20", a legacy
            name such as "old_resnet18", "timm:NAME", a name from `register_model`, or a factory's
            import path.
        num_classes: The number of logits.
        pretrained: Download and load the published weights. It cannot be combined with `weights`.
        weights: A checkpoint, state dict or safetensors file to load.
        image_size: The input's side in pixels, for models with a fixed input size, such as a ViT.

    Returns:
        The model.

    Raises:
        UserError: The name is unknown, or the weights cannot be read or do not fit the model.
    """
    if pretrained and weights is not None:
        raise UserError("Give either pretrained=True or weights, not both.")
    architecture = find_architecture(name)
    model = architecture.build(num_classes, image_size)
    if weights is not None:
        source = read_checkpoint(Path(weights))
    elif pretrained:
        source = fetch_pretrained(architecture, image_size)
    else:
        return model
    if has_blurpool(source.weights):
        add_blurpool(model)
    load_weights(model, source, name, num_classes, may_replace_head=True)
    return model


@overload
def register_model(factory: Factory, /) -> Factory: ...
@overload
def register_model(name: str, /) -> Callable[[Factory], Factory]: ...
def register_model(factory_or_name: Factory | str, /) -> Factory | Callable[[Factory], Factory]:
    """Register a model under a name, for `create_model` and `Config(arch=...)`.

    Use it as `@register_model` or `@register_model("name")`. The factory is called as
    `factory(num_classes=N)` and must return a `torch.nn.Module`. It replaces any model of the same name.

    Args:
        factory_or_name: The factory, which is registered under its `__name__`; or the name to use.

    Returns:
        The factory, unchanged; or a decorator, if a name was given.
    """
    name = factory_or_name if isinstance(factory_or_name, str) else factory_or_name.__name__

    def register(factory: Factory) -> Factory:
        _ARCHITECTURES[name] = Registered(name, factory, Preprocessing())
        return factory

    return register if isinstance(factory_or_name, str) else register(factory_or_name)


class Architecture:
    """A named model: how to build it, its pretrained weights and its preprocessing."""

    is_custom = False  # from register_model or an import path

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, num_classes: int, image_size: int | None) -> nn.Module:
        raise NotImplementedError

    def pretrained_weights(self, image_size: int | None) -> Weights:
        raise UserError(f"{self.name} has no pretrained weights. Load a file with --weights instead.")

    def preprocessing(self, pretrained: bool) -> Preprocessing:
        """The preprocessing that the model's authors use."""
        return Preprocessing()

    @property
    def default_crop_size(self) -> int:
        return self.preprocessing(pretrained=False).crop_size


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

    def build(self, num_classes: int, image_size: int | None) -> nn.Module:
        model = call_checked(self._factory, f"The model {self.name}", num_classes=num_classes)
        if not isinstance(model, nn.Module):
            raise UserError(f"The model {self.name} returns a {type(model).__name__}, not a torch.nn.Module.")
        return model

    def preprocessing(self, pretrained: bool) -> Preprocessing:
        return self._preprocessing


class OldResNet(Architecture):
    def build(self, num_classes: int, image_size: int | None) -> nn.Module:
        return Network(self.name, num_classes)

    def pretrained_weights(self, image_size: int | None) -> Weights:
        """The keys are torchvision's. `load_weights` renames them."""
        return Torchvision(BACKBONES[self.name]).pretrained_weights(image_size)


class Torchvision(Architecture):
    @property
    def _is_inception(self) -> bool:
        return self.name in ("inception_v3", "googlenet")

    @property
    def _weights_enum(self) -> Any:
        # --pretrained means V1, because torchvision's DEFAULT changes between releases.
        choices = torchvision.models.get_model_weights(self.name)
        return choices.__members__.get("IMAGENET1K_V1", choices.DEFAULT)

    def build(self, num_classes: int, image_size: int | None) -> nn.Module:
        options: dict[str, Any] = {"init_weights": True} if self._is_inception else {}
        if image_size and self.name.startswith("vit_"):
            options["image_size"] = image_size
        if image_size and self.name.startswith("maxvit"):
            options["input_size"] = (image_size, image_size)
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
            # This replaces torchvision's transform_input, which a checkpoint does not store.
            return replace(default, mean=(0.5,) * 3, std=(0.5,) * 3)
        preset = self._weights_enum.transforms()
        return Preprocessing(
            crop_size=preset.crop_size[0],
            val_size=preset.resize_size[0],
            interpolation=preset.interpolation.value,
            mean=tuple(preset.mean),
            std=tuple(preset.std),
        )


class Timm(Architecture):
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

    def build(self, num_classes: int, image_size: int | None) -> nn.Module:
        return self._create(image_size, num_classes=num_classes)

    def pretrained_weights(self, image_size: int | None) -> Weights:
        if not self._pretrained_cfg.has_weights:
            return super().pretrained_weights(image_size)
        return self._create(image_size, pretrained=True).state_dict()

    def preprocessing(self, pretrained: bool) -> Preprocessing:
        cfg = self._pretrained_cfg
        crop = cfg.input_size[-1]
        size = max(crop, int(crop / cfg.crop_pct))
        return Preprocessing(crop, size, cfg.interpolation, tuple(cfg.mean), tuple(cfg.std))

    def _create(self, image_size: int | None, **options: Any) -> nn.Module:
        import timm

        if image_size and self._pretrained_cfg.fixed_input_size:
            options["img_size"] = image_size
        return timm.create_model(self._timm_name, **options)


_ARCHITECTURES: dict[str, Architecture] = {
    **{name: Torchvision(name) for name in torchvision.models.list_models(torchvision.models)},
    **{name: OldResNet(name) for name in BACKBONES},
    **{
        f"resnet{depth}": Registered(
            f"resnet{depth}", partial(SmallResNet, depth), Preprocessing(32, 36), is_custom=False
        )
        for depth in DEPTHS
    },
}


def find_architecture(name: str) -> Architecture:
    if name in _ARCHITECTURES:
        return _ARCHITECTURES[name]
    if name.startswith("timm:"):
        return Timm(name)
    if is_import_path(name):
        return Registered(name, import_callable(name, "--arch"), Preprocessing())
    hint = did_you_mean(name, _ARCHITECTURES) or " Use old_resnet18, a torchvision classifier or timm:NAME."
    raise UserError(f"Unknown architecture {name!r}.{hint}")


def fetch_pretrained(architecture: Architecture, image_size: int | None) -> Checkpoint:
    try:
        weights = architecture.pretrained_weights(image_size)
    except UserError:
        raise
    except Exception as error:  # torchvision and timm raise unrelated exception types
        raise UserError(
            f"Cannot get the pretrained weights of {architecture.name}: {first_line(error)}. "
            "Without a network, download them elsewhere and pass --weights FILE."
        ) from error
    return Checkpoint(f"the pretrained {architecture.name}", weights)


def imagenet_wordnet_ids() -> list[str]:
    """ImageNet-1k's classes, in the label order of every pretrained model."""
    from timm.data import ImageNetInfo

    return list(ImageNetInfo("imagenet-1k").label_names())


def readable_names(classes: Sequence[str]) -> list[str]:
    """Translate ImageNet's WordNet ids to words, and keep all other names."""
    if not any(re.fullmatch(r"n\d{8}", name) for name in classes):
        return list(classes)
    from timm.data import ImageNetInfo

    words = ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)
    return [words.get(name, name).partition(",")[0] for name in classes]
