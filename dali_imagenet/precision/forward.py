"""Putting casts around a model's `forward`, so that the loop that calls it needs none."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from dali_imagenet.precision.half import as_float, cast_floats, map_tensors


def wrap_forward(model: nn.Module, *casts: Any) -> None:
    """`casts` are those of `_forward_with_casts`. Partials can be copied and pickled with the model."""
    vars(model).update(
        forward=partial(_forward_with_casts, model.forward, *casts),
        _replicate_for_data_parallel=partial(_replicate, model, *casts),
    )


def _replicate(model: nn.Module, *casts: Any) -> nn.Module:
    """For nn.DataParallel, whose copies would otherwise all call the original's `forward`."""
    replica = type(model)._replicate_for_data_parallel(model)
    del replica.forward
    wrap_forward(replica, *casts)
    return replica


def guard_lstms(model: nn.Module, device: torch.device) -> None:
    """torch picks oneDNN by an LSTM's input type before autocast, and fails on a CPU without the new type."""
    for module in model.modules():
        if isinstance(module, nn.LSTM) and device.type == "cpu":
            vars(module)["forward"] = partial(_with_autocast_inputs, module.forward)


def _with_autocast_inputs(forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    if torch.is_autocast_enabled("cpu"):
        inputs, named = cast_floats((inputs, named), torch.get_autocast_dtype("cpu"))
    return forward(*inputs, **named)


def _forward_with_casts(
    forward: Callable[..., Any],
    autocast_device: str | None,
    input_dtype: torch.dtype | None,
    output_dtype: torch.dtype | None,
    /,
    *inputs: Any,
    **named: Any,
) -> Any:
    if input_dtype:
        inputs, named = cast_floats((inputs, named), input_dtype)
    with torch.autocast(autocast_device, torch.float16) if autocast_device else nullcontext():
        output = forward(*inputs, **named)
    return cast_floats(output, output_dtype) if output_dtype else map_tensors(as_float, output)
