"""apex.optimizers: its fused optimizers, as torch's fused ones and this project's LAMB."""

from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

from dali_imagenet.optim.lars_lamb import Lamb
from dali_imagenet.utils.errors import UserError

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]


def FusedSGD(
    params: Any,
    lr: float,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    **others: Any,
) -> Optimizer:
    """Return torch's fused SGD. apex's other arguments are accepted only at their defaults.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The momentum's dampening.
        weight_decay: The L2 penalty.
        nesterov: Use Nesterov momentum.
    """
    _only_defaults("FusedSGD", others, wd_after_momentum=False, materialize_master_grads=True)
    return SGD(params, lr, momentum, dampening, weight_decay, nesterov, fused=True)


def FusedAdam(
    params: Any,
    lr: float = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    **others: Any,
) -> Optimizer:
    """Return torch's fused AdamW or Adam. apex's other arguments are accepted only at their defaults.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay factors of the running averages.
        eps: Added to the denominator.
        adam_w_mode: Decouple the weight decay, as AdamW does.
        weight_decay: The weight decay.
    """
    _only_defaults("FusedAdam", others, bias_correction=True, amsgrad=False)
    return (AdamW if adam_w_mode else Adam)(params, lr, betas, eps, weight_decay, fused=True)


def FusedLAMB(
    params: Any,
    lr: float = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.01,
    max_grad_norm: float = 1.0,
    **others: Any,
) -> Optimizer:
    """Return this project's LAMB. apex's other arguments are accepted only at their defaults.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay factors of the running averages.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        max_grad_norm: All gradients together are first clipped to this norm.
    """
    defaults = {"bias_correction": True, "adam_w_mode": True, "grad_averaging": True}
    _only_defaults("FusedLAMB", others, amsgrad=False, use_nvlamb=False, **defaults)
    return Lamb(params, lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm)


def _only_defaults(optimizer: str, given: dict[str, Any], **defaults: bool) -> None:
    accepted = {"set_grad_none": True, **defaults}  # torch's zero_grad sets gradients to None
    for name, value in given.items():
        if name not in accepted or value != accepted[name]:
            raise UserError(f"{optimizer} does not support {name}={value!r} here.")
