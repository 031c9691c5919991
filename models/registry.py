"""The model registry: building a model, and finding its architecture, by name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar, overload

import torchvision
from torch import nn

from dali_imagenet.checkpoint.hub import LOCAL, is_file_name, read_repository, repository_name
from dali_imagenet.checkpoint.schema import Checkpoint, read_checkpoint
from dali_imagenet.models.architectures import Architecture, OldResNet, Registered, Timm, Torchvision
from dali_imagenet.models.cifar_resnet import DEPTHS, SmallResNet
from dali_imagenet.models.deep_speech import DeepSpeech
from dali_imagenet.models.hub.transformers_model import Transformers
from dali_imagenet.models.language_model import LanguageModel
from dali_imagenet.models.network import BACKBONES
from dali_imagenet.models.plain_vit import PlainViT
from dali_imagenet.models.small_nets import VGG_STAGES, CifarVGG, MnistNet, Perceptron
from dali_imagenet.models.tweaks import add_blurpool, has_blurpool
from dali_imagenet.models.weights import load_weights
from dali_imagenet.models.whitened_net import WhitenedNet
from dali_imagenet.utils.errors import UserError, did_you_mean, first_line, shortened
from dali_imagenet.utils.files import PathLike
from dali_imagenet.utils.keywords import read_model_keywords
from dali_imagenet.utils.plugins import TRANSFORMERS, import_callable, is_import_path
from dali_imagenet.utils.preprocessing import Preprocessing

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])


_IMAGENET_CLASSES = 1000


def create_model(
    name: str,
    num_classes: int | None = None,
    *,
    pretrained: bool = False,
    weights: PathLike | None = None,
    image_size: int | None = None,
) -> nn.Module:
    """Build a model by name, and optionally load weights into it.

    Weights made for another number of classes than `num_classes` are loaded without their head.

    Args:
        name: A torchvision classifier such as "resnet50", a CIFAR ResNet such as "resnet20", a legacy
            name such as "old_resnet18", "timm:NAME", "hf-hub:OWNER/NAME", "local-dir:PATH", a name from
            `register_model`, or a factory's import path.
        num_classes: The number of logits. By default `weights` keep their own head, and any other model has
            1,000.
        pretrained: Download and load the published weights. It cannot be combined with `weights`.
        weights: A checkpoint, state dict or safetensors file to load.
        image_size: The input's side in pixels, for models with a fixed input size, such as a ViT.
            By default it is the size that `weights` record, or else the model's own.

    Returns:
        The model.

    Raises:
        UserError: The name is unknown, or the weights cannot be read or do not fit the model.
    """
    if pretrained and weights is not None:
        raise UserError("Give either pretrained=True or weights, not both.")
    source = None if weights is None else read_checkpoint(Path(weights))
    if pretrained and (repository := repository_of_arch(name)):
        source, pretrained = read_repository(repository), False
        architecture = _described_by(source)
    else:
        architecture = find_architecture(name)
    if source is not None:
        image_size = image_size or source.crop_size
        if source.settings.get("arch") == architecture.name:
            architecture = architecture.with_keywords(
                read_model_keywords(source.settings.get("model_kwargs", ()))
            )
        source = architecture.inspect(source, image_size)
        num_classes = num_classes or source.head_width
    image_size = image_size or architecture.recorded_crop_size
    num_classes = num_classes or _IMAGENET_CLASSES
    model = architecture.build(num_classes, image_size)
    if pretrained:
        source = fetch_pretrained(architecture, image_size)
    if source is None:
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


_MNIST_MODELS: dict[str, Callable[..., nn.Module]] = {
    "mnistnet": MnistNet,
    "fcn5net": partial(Perceptron, (200, 200)),
    "lr": partial(Perceptron, ()),
}
_ARCHITECTURES: dict[str, Architecture] = {
    **{name: Torchvision(name) for name in torchvision.models.list_models(torchvision.models)},
    **{name: OldResNet(name) for name in BACKBONES},
    **{
        f"resnet{depth}": Registered(
            f"resnet{depth}", partial(SmallResNet, depth), Preprocessing(32, 36), is_custom=False
        )
        for depth in DEPTHS
    },
    "plain_vit_s16": Registered(
        "plain_vit_s16", PlainViT, Preprocessing(mean=(0.5,) * 3, std=(0.5,) * 3), is_custom=False
    ),
    "whitened_net": Registered("whitened_net", WhitenedNet, Preprocessing(32, 32), is_custom=False),
    **{
        f"cifar_vgg{depth}": Registered(
            f"cifar_vgg{depth}", partial(CifarVGG, depth), Preprocessing(32, 32), is_custom=False
        )
        for depth in VGG_STAGES
    },
    **{
        name: Registered(name, factory, Preprocessing(28, 28), is_custom=False)
        for name, factory in _MNIST_MODELS.items()
    },
}
# The Horovod-style trainer's names for models that have another here.
_ALIASES = {"vgg16i": "vgg16", "inceptionv3": "inception_v3", "inceptionv4": "timm:inception_v4"}
# By name: the modality, the dataset that sets it, and the model.
_SEQUENCE_MODELS: dict[str, tuple[str, str, Callable[..., nn.Module]]] = {
    "lstm": ("text", "ptb", LanguageModel),
    "lstman4": ("speech", "an4", DeepSpeech),
}


def find_architecture(name: str) -> Architecture:
    if name in _ARCHITECTURES:
        return _ARCHITECTURES[name]
    if name in _ALIASES:
        return find_architecture(_ALIASES[name])
    if name in _SEQUENCE_MODELS:
        modality, dataset, _ = _SEQUENCE_MODELS[name]
        raise UserError(
            f"{name} is a model of {modality}, not an image classifier. `train --dataset {dataset}` trains "
            "it, and `train --evaluate --resume FILE` scores it."
        )
    if repository := repository_of_arch(name):
        return _described_by(read_repository(repository, with_weights=False))
    if name.startswith(TRANSFORMERS):
        return Transformers(name)
    if name.startswith("timm:"):
        return Timm(name)
    if is_import_path(name):
        return Registered(name, import_callable(name, "--arch"), Preprocessing())
    hint = (
        did_you_mean(name, _ARCHITECTURES)
        or " Use old_resnet18, a torchvision classifier, timm:NAME or hf-hub:OWNER/NAME."
    )
    raise UserError(f"Unknown architecture {name!r}.{hint}")


def repository_of_arch(name: str) -> str | None:
    """The Hub model or the folder that a model's name stands for. A registered name stands for none."""
    is_registered = name in _ARCHITECTURES or name in _ALIASES or name in _SEQUENCE_MODELS
    if is_registered or (is_import_path(name) and ":" in name):
        return None
    # A path is one too if it is missing, since a run that began from it must still resume.
    is_path = ":" not in name and not name.endswith(".py") and ("/" in name or is_file_name(name))
    return repository_name(name) or (repository_name(LOCAL + name) if is_path else None)


def check_names_no_code(source: Checkpoint) -> None:
    settings = source.settings
    if is_import_path(settings["arch"]) or repository_of_arch(settings["arch"]):
        raise UserError(
            f"{source.origin} names the model {shortened(settings['arch'])}, which only you may ask for. "
            "If you trust it, name that model, and give this one as its weights."
        )


def _described_by(source: Checkpoint) -> Architecture:
    check_names_no_code(source)
    settings = source.settings
    architecture = find_architecture(settings["arch"]).with_keywords(
        read_model_keywords(settings["model_kwargs"])
    )
    architecture.recorded, architecture.recorded_crop_size = architecture.keywords, source.crop_size
    return architecture


def find_sequence_model(name: str, modality: str) -> Architecture:
    if is_import_path(name) and not name.startswith("timm:"):
        return find_architecture(name)
    own, factory = next((own, entry[2]) for own, entry in _SEQUENCE_MODELS.items() if entry[0] == modality)
    if name != own:
        raise UserError(f"For {modality}, the model is {own} or MODULE:FACTORY, not {name}.")
    return Registered(name, factory, Preprocessing(), is_custom=False)


def fetch_pretrained(architecture: Architecture, image_size: int | None) -> Checkpoint:
    try:
        weights = architecture.pretrained_weights(image_size)
    except UserError:
        raise
    except Exception as error:  # torchvision and timm raise unrelated exception types
        raise UserError(
            f"Cannot get the pretrained weights of {architecture.name}: {first_line(error)}. "
            "Without a network, download them elsewhere and name the file (in `train`, with --weights FILE)."
        ) from error
    return Checkpoint(f"the pretrained {architecture.name}", weights)


def find_pretrained(name: str) -> str:
    """The architecture of a pretrained model's name. One of timm's needs no prefix, unless it is shared."""
    import timm

    bare = re.sub(r"^timm[:/]", "", name)
    if name in _ARCHITECTURES:
        return name
    if bare != name or timm.is_model(bare):
        return f"timm:{bare}"
    known = [*torchvision.models.list_models(torchvision.models), *timm.list_pretrained()]
    raise UserError(
        f"There is no checkpoint {name}, and no pretrained model of that name.{did_you_mean(name, known)}"
    )
