"""From a name to a model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar, overload

import torchvision
from torch import nn

from dali_imagenet.models.architectures import Architecture, OldResNet, Registered, Timm, Torchvision
from dali_imagenet.models.cifar_resnet import DEPTHS, SmallResNet
from dali_imagenet.models.network import BACKBONES
from dali_imagenet.models.tweaks import add_blurpool, has_blurpool
from dali_imagenet.models.weights import load_weights
from dali_imagenet.utils.checkpoint import Checkpoint, read_checkpoint
from dali_imagenet.utils.errors import UserError, did_you_mean, first_line
from dali_imagenet.utils.files import PathLike
from dali_imagenet.utils.plugins import import_callable, is_import_path
from dali_imagenet.utils.preprocessing import Preprocessing

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])

_ARCHITECTURES: dict[str, Architecture] = {
    **{name: Torchvision(name) for name in torchvision.models.list_models(torchvision.models)},
    **{name: OldResNet(name) for name in BACKBONES},
    **{
        f"resnet{depth}": Registered(
            f"resnet{depth}", partial(SmallResNet, depth), Preprocessing(32, 36), is_users=False
        )
        for depth in DEPTHS
    },
}


@overload
def register_model(factory: Factory, /) -> Factory: ...
@overload
def register_model(name: str, /) -> Callable[[Factory], Factory]: ...
def register_model(factory_or_name: Factory | str, /) -> Factory | Callable[[Factory], Factory]:
    """`@register_model` or `@register_model("name")` makes `factory(num_classes=N)` available by name."""
    name = factory_or_name if isinstance(factory_or_name, str) else factory_or_name.__name__

    def register(factory: Factory) -> Factory:
        _ARCHITECTURES[name] = Registered(name, factory, Preprocessing())
        return factory

    return register if isinstance(factory_or_name, str) else register(factory_or_name)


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
    except Exception as error:  # the two hubs raise unrelated families of errors
        raise UserError(
            f"Cannot get the pretrained weights of {architecture.name}: {first_line(error)}. "
            "Without a network, download them elsewhere and pass --weights FILE."
        ) from error
    return Checkpoint(f"the pretrained {architecture.name}", weights)


def create_model(
    name: str,
    num_classes: int = 1000,
    *,
    pretrained: bool = False,
    weights: PathLike | None = None,
    image_size: int | None = None,
) -> nn.Module:
    """Build a model. Weights made for another number of classes are loaded without their head."""
    if pretrained and weights is not None:
        raise UserError("Give either pretrained=True or weights, not both.")
    architecture = find_architecture(name)
    model = architecture.build(num_classes, image_size)
    if pretrained or weights is not None:
        source = (
            fetch_pretrained(architecture, image_size) if weights is None else read_checkpoint(Path(weights))
        )
        if has_blurpool(source.weights):
            add_blurpool(model)
        load_weights(model, source, name, num_classes, may_replace_head=True)
    return model
