"""Half-precision models with fp32 BatchNorm."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

log = logging.getLogger(__name__)


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Convert a model to fp16 in place, except for its BatchNorm layers, which stay in fp32.

    Args:
        network: The model to convert.

    Returns:
        An `nn.Sequential` of a layer that casts the input to fp16, and `network`. So the keys of its
        state dict start with `1.`.
    """
    convert_to_half(network)
    return nn.Sequential(_HalfInput(), network)


def convert_to_half(model: nn.Module) -> None:
    """Convert in place. BatchNorm is never cast to fp16, which loses small updates and large variances."""
    for module in model.modules():
        dtype = torch.float32 if isinstance(module, _BatchNorm) else torch.float16
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.grad = None
                parameter.data = parameter.data.to(dtype)
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(module, name, buffer.to(dtype))
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def as_half(value: Any) -> Any:
    return value.half() if isinstance(value, Tensor) and value.is_floating_point() else value


def as_float(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value


@cache
def warn_once_of_slow_cpu() -> None:
    log.warning("Half precision is slow on most CPUs. The results are real, but fp32 will be much faster.")


class _HalfInput(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return as_half(inputs)
