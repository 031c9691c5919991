"""Half-precision models with fp32 BatchNorm."""

import copy
import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map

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
    return nn.Sequential(tofp16(), network)


def convert_to_half(
    model: nn.Module, half_batchnorm: bool = False, dtype: torch.dtype = torch.float16
) -> None:
    """Convert in place. BatchNorm stays in fp32 by default: fp16 loses small updates and large variances."""
    for module in model.modules():
        convert_module(
            module, torch.float32 if isinstance(module, _BatchNorm) and not half_batchnorm else dtype
        )
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert a module's own floating-point parameters and buffers in place, but not those of its children.

    Args:
        module: The module.
        dtype: Their new type.
    """
    for parameter in module.parameters(recurse=False):
        if parameter.is_floating_point():
            parameter.grad = None
            parameter.data = parameter.data.to(dtype)
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point():
            setattr(module, name, buffer.to(dtype))


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to all that is inside any nesting of lists, tuples, dicts and dict subclasses."""

    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return change(leaf)
        changed = copy.copy(leaf)
        changed.update(map_tensors(change, dict(leaf)))
        return changed

    return tree_map(visit, value)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in `value`. As in apex, a batch class casts itself, with `to`."""

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(dtype) if leaf.is_floating_point() else leaf
        return leaf.to(dtype) if hasattr(leaf, "to") and not isinstance(leaf, nn.Module | Mapping) else leaf

    return map_tensors(cast, value)


def as_half(value: Any) -> Any:
    return value.half() if isinstance(value, Tensor) and value.is_floating_point() else value


def as_float(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value


@cache
def warn_once_of_slow_cpu() -> None:
    log.warning("Half precision is slow on most CPUs. The results are real, but fp32 will be much faster.")


class tofp16(nn.Module):
    """A layer that casts its input to fp16."""

    def forward(self, inputs: Tensor) -> Tensor:
        return as_half(inputs)


_HalfInput = tofp16  # the name in models that `torch.save` has pickled
