"""apex.fp16_utils: half models, and helpers for loops that keep their own master weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

from dali_imagenet.precision import half, loss_scaler, masters
from dali_imagenet.precision.fp16_optimizer import FP16_Optimizer
from dali_imagenet.precision.half import convert_module, network_to_half, tofp16
from dali_imagenet.utils.errors import UserError

__all__ = [
    "BN_convert_float",
    "DynamicLossScaler",
    "FP16Model",
    "FP16_Optimizer",
    "LossScaler",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]


def to_python_float(t: Any) -> Any:
    """Return the number in a tensor of one element.

    Args:
        t: The tensor, or a sequence that starts with the number.
    """
    return t.item() if hasattr(t, "item") else t[0]


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Convert a model's BatchNorm layers to fp32 in place, and return the model.

    Args:
        module: The model.
    """
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            convert_module(layer, torch.float32)
    return module


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert a model in place, except for its BatchNorm layers, and return it.

    Args:
        network: The model.
        dtype: The new type of its floating-point parameters and buffers.
    """
    half.convert_to_half(network, dtype=dtype)
    return network


class FP16Model(nn.Module):
    """A half model with fp32 BatchNorm, which casts its floating-point inputs.

    Args:
        network: The model, which is converted in place. The keys of the state dict start with `network.`.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        inputs, named_inputs = half.cast_floats((inputs, named_inputs), torch.float16)
        return self.network(*inputs, **named_inputs)


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """Return a model's trainable parameters, and fp32 copies of them for the optimizer.

    Args:
        model: The half model.
        flat_master: Put all the copies in one vector.
    """
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    copies = [parameter.detach().to(torch.float32, copy=True) for parameter in parameters]
    if flat_master:
        return parameters, [nn.Parameter(torch.cat([copy.reshape(-1) for copy in copies]))]
    return parameters, [copy.requires_grad_() for copy in copies]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Copy the model's gradients to the masters. They are not unscaled.

    Args:
        model_params: The first result of `prep_param_lists`.
        master_params: Its second result.
        flat_master: As it was given to `prep_param_lists`.
    """
    if flat_master:
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in model_params)
        master_params[0].grad = torch.cat([gradient.reshape(-1).float() for gradient in gradients])
    else:
        masters.copy_gradients(_paired(model_params, master_params))


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Copy the masters to the model, after a step.

    Args:
        model_params: The first result of `prep_param_lists`.
        master_params: Its second result.
        flat_master: As it was given to `prep_param_lists`.
    """
    if flat_master:
        pieces = master_params[0].detach().split([parameter.numel() for parameter in model_params])
        master_params = [piece.view(p.shape) for piece, p in zip(pieces, model_params, strict=True)]
    pairs = _paired(model_params, master_params)
    masters.copy_all(list(pairs), list(pairs.values()))


def _paired(model_params: Iterable[Tensor], master_params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    parameters, copies = list(model_params), list(master_params)
    if [p.shape for p in parameters] != [copy.shape for copy in copies]:
        raise UserError("These masters do not fit the parameters. Is flat_master as in prep_param_lists?")
    return dict(zip(parameters, copies, strict=True))


class LossScaler:
    """A static loss scale, for a loop that unscales the gradients itself.

    Args:
        scale: The scale.
    """

    def __init__(self, scale: float = 1) -> None:
        self._scaler = loss_scaler.LossScaler(torch.device("cpu"), False, scale)

    @property
    def loss_scale(self) -> float:
        """The current scale. `cur_scale` is the same, and both can be set."""
        return self._scaler.cur_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._scaler.cur_scale = value

    cur_scale = loss_scale

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Run backward on the scaled loss."""
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Whether any of these parameters has a gradient that is not finite."""
        checks = [gradient.isfinite().all() for gradient in masters.gradients_of(params)]
        return bool(checks) and not torch.stack(checks).all()

    def update_scale(self, overflow: bool) -> None:
        """Call once in each step, with the result of `has_overflow`."""
        self._scaler.found_inf.fill_(float(overflow))
        self._scaler.update()


class DynamicLossScaler(LossScaler):
    """A loss scale that falls after an overflow, and rises after many steps without one.

    Args:
        init_scale: The first scale.
        scale_factor: The factor of each change.
        scale_window: The number of steps without an overflow after which it rises.
    """

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        device = torch.device("cpu")
        self._scaler = loss_scaler.LossScaler(device, True, init_scale, scale_factor, scale_window)
