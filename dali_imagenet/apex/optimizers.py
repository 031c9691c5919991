"""apex.optimizers: its fused optimizers, as torch's fused ones and this project's LAMB."""

from typing import Any

import torch
from torch.optim import SGD, Adam, Optimizer

from dali_imagenet.optim.fused import match_state_layout
from dali_imagenet.optim.lars_lamb import Lamb
from dali_imagenet.utils.errors import UserError

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]


class _LoadsApexState(Optimizer):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also take apex's states, whose groups lack torch's settings and hold Adam's step count."""
        saved, state = state_dict["param_groups"], dict(state_dict["state"])
        groups = [{**self.defaults, **group} for group in saved]
        for group in groups:
            if isinstance(self, Adam) and "step" in group:
                step = float(group.pop("step"))
                state |= {
                    key: {"step": torch.tensor(step), **state[key]} for key in group["params"] if key in state
                }
        super().load_state_dict({"state": state, "param_groups": groups})
        match_state_layout(self)


class FusedSGD(_LoadsApexState, SGD):
    """torch's fused SGD. apex's other arguments are accepted only at their defaults.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The momentum's dampening.
        weight_decay: The L2 penalty.
        nesterov: Use Nesterov momentum.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **others: Any,
    ) -> None:
        _only_defaults("FusedSGD", others, wd_after_momentum=False, materialize_master_grads=True)
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, fused=True)


class FusedAdam(_LoadsApexState, Adam):
    """torch's fused AdamW or Adam. apex's other arguments are accepted only at their defaults.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay factors of the running averages.
        eps: Added to the denominator.
        adam_w_mode: Decouple the weight decay, as AdamW does.
        weight_decay: The weight decay.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        **others: Any,
    ) -> None:
        _only_defaults("FusedAdam", others, bias_correction=True, amsgrad=False)
        super().__init__(params, lr, betas, eps, weight_decay, fused=True, decoupled_weight_decay=adam_w_mode)


class FusedLAMB(_LoadsApexState, Lamb):
    """This project's LAMB. apex's other arguments are accepted only at their defaults.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay factors of the running averages.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        max_grad_norm: All gradients together are first clipped to this norm.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
        **others: Any,
    ) -> None:
        defaults = {"bias_correction": True, "adam_w_mode": True, "grad_averaging": True}
        _only_defaults("FusedLAMB", others, amsgrad=False, use_nvlamb=False, **defaults)
        super().__init__(
            params, lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
        )


def _only_defaults(optimizer: str, given: dict[str, Any], **defaults: bool) -> None:
    accepted = {"set_grad_none": True, **defaults}  # torch's zero_grad sets gradients to None
    for name, value in given.items():
        if name not in accepted or value != accepted[name]:
            raise UserError(f"{optimizer} does not support {name}={value!r} here.")
