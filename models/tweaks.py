"""Changes that recipes make to a stock model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock, Bottleneck

from dali_imagenet.utils.errors import UserError

_BLUR = "blur_filter"
_FEWEST_BLURRED_CHANNELS = 16  # which spares the stem


def zero_init_residual(model: nn.Module, arch: str) -> None:
    """Each residual block then starts as the identity."""
    kinds = (BasicBlock, Bottleneck)
    blocks = [
        block for block in model.modules() if isinstance(block, kinds) or hasattr(block, "zero_init_last")
    ]
    if not blocks:
        raise UserError(f"{arch} has no ResNet blocks to start at zero. Give --no-zero-init-residual.")
    for block in blocks:
        if isinstance(block, kinds):
            nn.init.zeros_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)
        else:
            block.zero_init_last()  # type: ignore[operator]


def init_linear_layers(model: nn.Module, deviation: float) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=deviation)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def add_blurpool(model: nn.Module) -> None:
    """As FFCV does. The filters are saved with the weights, so that a model without them refuses those."""
    taps = torch.tensor([0.25, 0.5, 0.25])
    for layer in model.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and max(layer.stride) > 1
            and layer.in_channels >= _FEWEST_BLURRED_CHANNELS
        ):
            layer.register_buffer(_BLUR, torch.outer(taps, taps).repeat(layer.in_channels, 1, 1, 1))
            layer.register_forward_pre_hook(_blur)


def has_blurpool(weights: Mapping[str, Tensor]) -> bool:
    return any(str(key).endswith(_BLUR) for key in weights)


def _blur(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    taps = getattr(layer, _BLUR)
    return functional.conv2d(inputs[0], taps, padding=1, groups=taps.shape[0])
