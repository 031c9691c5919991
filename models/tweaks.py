"""Changes that recipes make to a standard model: weight initialization, BlurPool and grey input."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock, Bottleneck

from dali_imagenet.utils.errors import UserError

_BLUR = "blur_filter"
_MIN_BLURRED_CHANNELS = 16  # so that the stem is not blurred
_LUMA = (0.299, 0.587, 0.114)  # as in Pillow's convert("L")


def zero_init_residual(model: nn.Module, arch: str) -> None:
    """Zero each residual block's last BatchNorm weight, so that the block starts as the identity."""
    torchvision_blocks = (BasicBlock, Bottleneck)
    blocks = [
        block
        for block in model.modules()
        if isinstance(block, torchvision_blocks) or hasattr(block, "zero_init_last")
    ]
    if not blocks:
        raise UserError(f"{arch} has no ResNet blocks to start at zero. Give --no-zero-init-residual.")
    for block in blocks:
        if isinstance(block, torchvision_blocks):
            nn.init.zeros_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)
        else:
            block.zero_init_last()  # type: ignore[operator]


def init_linear_layers(model: nn.Module, std: float) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def add_blurpool(model: nn.Module) -> None:
    """Blur the input of each strided convolution, as FFCV does.

    The filters are saved in the state dict, so loading it into a model without BlurPool fails.
    """
    taps = torch.tensor([0.25, 0.5, 0.25])
    for layer in model.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and max(layer.stride) > 1
            and layer.in_channels >= _MIN_BLURRED_CHANNELS
        ):
            layer.register_buffer(_BLUR, torch.outer(taps, taps).repeat(layer.in_channels, 1, 1, 1))
            layer.register_forward_pre_hook(_blur)


def has_blurpool(weights: Mapping[str, Tensor]) -> bool:
    return any(str(key).endswith(_BLUR) for key in weights)


def is_blurred(layer: nn.Module) -> bool:
    return _blur in layer._forward_pre_hooks.values()


def _blur(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    taps = getattr(layer, _BLUR)
    return functional.conv2d(inputs[0], taps, padding=1, groups=taps.shape[0])


def first_convolution(model: nn.Module) -> tuple[str, nn.Conv2d] | None:
    return next(((name, own) for name, own in model.named_modules() if isinstance(own, nn.Conv2d)), None)


def take_grey(model: nn.Module) -> None:
    """Make the model turn colour images to grey. A first convolution of three channels is narrowed to one."""
    stem = first_convolution(model)
    if stem is None:
        raise UserError("in_chans=1 needs a model that begins with a convolution.")
    _, layer = stem
    if layer.in_channels == 3:
        layer.in_channels = 1
        layer.weight = nn.Parameter(layer.weight.detach().sum(1, keepdim=True), layer.weight.requires_grad)
    model.register_forward_pre_hook(_to_grey)


def accept_colour(model: nn.Module) -> None:
    """For a user's model that begins with one channel. It may make images grey before that layer."""
    stem = first_convolution(model)
    if stem and stem[1].in_channels == 1:
        stem[1].register_forward_pre_hook(_to_grey)


def is_grey(model: nn.Module) -> bool:
    return any(_to_grey in layer._forward_pre_hooks.values() for layer in model.modules())


def _to_grey(model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not inputs or inputs[0].shape[1] != 3:
        return inputs
    red, green, blue = inputs[0].split(1, dim=1)
    return (_LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue, *inputs[1:])
