"""LARS and LAMB with timm's arithmetic and state, as a few kernels over all layers.

They read nothing back from the device. Like torch's fused optimizers, they take the learning rate as a
tensor too, and skip a step on the device if the attribute `found_inf` is set and not zero.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dali_imagenet.utils.errors import UserError

_ROW_LENGTH = 1024


class _Updates:
    """One buffer with a view for each parameter.

    Each row belongs to a single parameter, so one kernel can scale every parameter by its own factor.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        if len({parameter.dtype for parameter in parameters}) > 1:
            raise UserError(
                "This optimizer cannot mix half and fp32 parameters. Keep master weights, as O2 does."
            )
        self.parameters = list(parameters)
        counts = [math.ceil(parameter.numel() / _ROW_LENGTH) for parameter in parameters]
        self.rows = parameters[0].new_zeros(sum(counts), _ROW_LENGTH)
        self._owners = torch.repeat_interleave(torch.tensor(counts)).to(self.rows.device)
        self.views = [
            rows.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for parameter, rows in zip(parameters, self.rows.split(counts), strict=True)
        ]

    def scale(self, factors: Tensor) -> None:
        self.rows.mul_(factors[self._owners, None])


class OnDevice(torch.optim.Optimizer):
    """The base of this project's optimizers, whose steps a CUDA graph can capture."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in ("lr", "weight_decay"):
            if defaults[name] < 0:
                raise UserError(f"{name} must not be negative, as {defaults[name]} is.")
        super().__init__(params, {**defaults, "fused": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters.

        Args:
            closure: An optional function that computes the gradients and returns the loss.

        Returns:
            The closure's loss, or None.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update(getattr(self, "found_inf", None))
        return loss

    def _update(self, found_inf: Tensor | None) -> None:
        raise NotImplementedError

    @cached_property
    def _buffers(self) -> dict[int, _Updates]:
        return {}

    def _groups(self) -> Iterator[tuple[dict[str, Any], list[Tensor], list[Tensor]]]:
        """Each group that has gradients, with those parameters and their gradients."""
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                yield group, parameters, [parameter.grad for parameter in parameters]

    def _updates_for(self, group: dict[str, Any], parameters: list[Tensor]) -> _Updates:
        key = id(group["params"][0])
        known = self._buffers[key].parameters if key in self._buffers else []
        if list(map(id, known)) != list(map(id, parameters)):
            self._buffers[key] = _Updates(parameters)
        return self._buffers[key]

    def _state(self, parameters: Sequence[Tensor], name: str) -> list[Tensor]:
        for parameter in parameters:
            if self.state[parameter].get(name) is None:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _step_with_momentum(
        self,
        group: dict[str, Any],
        parameters: list[Tensor],
        gradients: list[Tensor],
        found_inf: Tensor | None,
    ) -> None:
        torch._fused_sgd_(
            parameters,
            gradients,
            self._state(parameters, "momentum_buffer") if group["momentum"] else [],
            weight_decay=0.0,
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=0.0,
            nesterov=group["nesterov"],
            maximize=False,
            is_first_step=False,
            found_inf=found_inf,
        )


class Lars(OnDevice):
    """LARS: SGD in which each layer's step is proportional to the norm of its weights (You et al., 2017).

    The parameters of a group must share a device and a dtype.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        momentum: The momentum factor.
        weight_decay: The L2 penalty. A group without weight decay takes plain SGD steps.
        nesterov: Use Nesterov momentum.
        trust_coeff: The coefficient of the trust ratio, which scales each layer's gradient.
        eps: Added to the denominator of the trust ratio.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            trust_coeff=trust_coeff,
            eps=eps,
        )

    def _update(self, found_inf: Tensor | None) -> None:
        for group, parameters, gradients in self._groups():
            if decay := group["weight_decay"]:
                weight_norms, gradient_norms = _norms(parameters), _norms(gradients)
                denominator = gradient_norms + decay * weight_norms + group["eps"]
                trust = group["trust_coeff"] * weight_norms / denominator
                updates = self._updates_for(group, parameters)
                torch._foreach_copy_(updates.views, gradients)
                torch._foreach_add_(updates.views, parameters, alpha=decay)
                updates.scale(trust.where((weight_norms > 0) & (gradient_norms > 0), 1.0))
                gradients = updates.views
            self._step_with_momentum(group, parameters, gradients, found_inf)


class Lamb(OnDevice):
    """LAMB: Adam in which each layer's step is proportional to the norm of its weights (You et al., 2019).

    The parameters of a group must share a device and a dtype.

    Args:
        params: Parameters, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay factors of the running averages of the gradient and of its square.
        eps: Added to the denominator of Adam's update.
        weight_decay: Decoupled weight decay. A group without weight decay takes plain Adam steps.
        max_grad_norm: The gradients of all groups together are first clipped, in place, to this norm.
            None turns clipping off.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
        )

    def _update(self, found_inf: Tensor | None) -> None:
        groups = list(self._groups())
        limit = self.defaults["max_grad_norm"]
        clip_divisor = None
        if groups and limit is not None:
            norm = _norms([gradient for _, _, gradients in groups for gradient in gradients]).norm()
            clip_divisor = (norm / limit).clamp_(min=1.0).float()
        stepped = 1.0 if found_inf is None else 1 - found_inf  # 0 if this step is skipped
        for group in self.param_groups:
            device = group["params"][0].device
            group["step"] = torch.as_tensor(group.get("step", 0), dtype=torch.float32, device=device)
            group["step"] += stepped
        for group, parameters, gradients in groups:
            updates = self._updates_for(group, parameters)
            updates.rows.zero_()
            # Adam with lr=1 on zeros writes its update into the buffer. A skipped step leaves the zeros.
            torch._fused_adam_(
                updates.views,
                gradients,
                self._state(parameters, "exp_avg"),
                self._state(parameters, "exp_avg_sq"),
                [],
                [group["step"]] * len(parameters),
                lr=1.0,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=0.0,
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
                grad_scale=clip_divisor,
                found_inf=found_inf,
            )
            if decay := group["weight_decay"]:
                torch._foreach_add_(updates.views, parameters, alpha=-decay)
                weight_norms, update_norms = _norms(parameters), _norms(updates.views)
                trust = (weight_norms / update_norms).where((weight_norms > 0) & (update_norms > 0), 1.0)
                updates.scale(trust * group["lr"] * stepped)
            else:
                updates.rows.mul_(group["lr"])
            torch._foreach_add_(parameters, updates.views)


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))
