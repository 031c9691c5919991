"""apex's FP16_Optimizer, on plain torch."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.optim.fused import match_state_layout, step_unless
from dali_imagenet.precision.half import warn_once_of_slow_cpu
from dali_imagenet.precision.loss_scaler import LossScaler, any_not_finite, rescale
from dali_imagenet.precision.masters import MasterWeights, gradients_of
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)


class FP16_Optimizer:
    """Wraps an optimizer with fp32 master weights and a loss scale. Call `backward(loss)`, then `step()`.

    A step whose gradients overflow is skipped, also with a static scale. The check comes after the gradient
    all-reduce, which spreads one rank's overflow to all ranks, so they agree without another message.

    Args:
        optimizer: The optimizer to wrap. Its half-precision parameters are replaced by fp32 masters. It is
            kept as the attribute `optimizer`, which is what a torch scheduler needs.
        static_loss_scale: The fixed loss scale. Ignored with `dynamic_loss_scale`.
        dynamic_loss_scale: Lower the scale after an overflow, and raise it after many steps without one.
        dynamic_loss_args: Settings for the dynamic scale: `init_scale` (2**16), `scale_factor` (2) and
            `scale_window` (2000 steps).
        verbose: Log the numbers of half and fp32 parameters.
        master_weights: If false, the optimizer updates half parameters directly, and small updates are lost.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
        *,
        master_weights: bool = True,
    ) -> None:
        device = next(p.device for group in optimizer.param_groups for p in group["params"])
        settings = dict(dynamic_loss_args or {}) if dynamic_loss_scale else {"init_scale": static_loss_scale}
        self.loss_scaler = LossScaler(device, dynamic_loss_scale, **settings)
        self.optimizer = optimizer
        self.masters = MasterWeights(optimizer, master_weights)
        self._unscaled = False
        self._awaits_step = False  # gradients were checked for overflow, and no step has followed
        if device.type == "cpu" and self.masters.master_of:
            warn_once_of_slow_cpu()
        if verbose:
            counts = len(self.masters.master_of), len(self.masters.unmastered)
            log.info("FP16_Optimizer holds %d half parameters with fp32 masters, and %d in fp32.", *counts)

    @property
    def loss_scale(self) -> float:
        """The current loss scale, which can also be set. Reading it waits for the device."""
        return self.loss_scaler.cur_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler.cur_scale = value

    @property
    def dynamic_loss_scale(self) -> bool:
        """Whether the loss scale is dynamic."""
        return self.loss_scaler.dynamic

    @property
    def overflow(self) -> bool:
        """Whether the latest gradients overflowed. Reading it waits for the device."""
        return bool(self.loss_scaler.found_inf)

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        """For each parameter group, the masters of its half parameters."""
        return self.masters.groups

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        """For each parameter group, its half parameters, in the order of their masters."""
        parameter_of = {master: parameter for parameter, master in self.masters.master_of.items()}
        return [[parameter_of[master] for master in group] for group in self.masters.groups]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        """For each parameter group, its parameters that have no separate master."""
        unmastered = set(self.masters.unmastered)
        return [[p for p in group["params"] if p in unmastered] for group in self.param_groups]

    @property
    def state(self) -> Any:
        """The wrapped optimizer's `state`."""
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The wrapped optimizer's `param_groups`, which hold the masters."""
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    def zero_grad(self, set_grads_to_None: bool = True, *, set_to_none: bool = True) -> None:
        """Clear the gradients of the model and of the masters.

        Args:
            set_grads_to_None: apex's name for `set_to_none`.
            set_to_none: Set the gradients to None. If either argument is false, fill them with zeros.
        """
        drop = set_grads_to_None and set_to_none
        self.optimizer.zero_grad(**({} if drop else {"set_to_none": False}))  # old ones take no argument
        for parameter in self.masters.master_of:
            if drop:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()
        self._unscaled = False

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Scale the loss and run backward. The gradients of several calls before a step add up.

        Args:
            loss: The unscaled loss.
            update_master_grads: Also call `update_master_grads`. Pass False to accumulate or all-reduce
                the model's gradients first.
            retain_graph: Passed to `Tensor.backward`.
        """
        self.scaled(loss).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def scaled(self, loss: Tensor) -> Tensor:
        """Return the loss times the loss scale, in fp32. Call `backward` on the result right away.

        Args:
            loss: The unscaled loss.
        """
        self._notice_discarded_overflow()
        self._restore_scale()
        return loss.float() * self.loss_scaler.scale

    def update_master_grads(self) -> None:
        """Copy the model's gradients to the masters, unscale them, and check them for overflow."""
        self._restore_scale()
        self.masters.take_gradients()
        self.loss_scaler.unscale(gradients_of(self._all_masters()))
        self._unscaled = self._awaits_step = True

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Clip the masters' unscaled gradients. This waits for the device.

        Args:
            max_norm: The maximum norm of all gradients together.
            norm_type: The `p` of the p-norm.

        Returns:
            The norm before clipping, or -1 after an overflow.
        """
        self._ensure_master_grads()
        if self.overflow:
            return -1
        return torch.nn.utils.clip_grad_norm_(self._all_masters(), max_norm, norm_type).item()

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """Return the masters' gradients by parameter group, or None after an overflow."""
        if self.overflow:
            return None
        return [[master.grad for master in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the masters unless the gradients overflowed, and copy them to the model.

        Args:
            closure: A function that calls this object's `zero_grad` and `backward`, and returns the loss.
                After an overflow it is called again with a lower scale. If the scale cannot be lowered,
                `UserError` is raised.

        Returns:
            With a closure, what the wrapped optimizer's `step` returns. Otherwise None.
        """
        self.masters.adopt_outside_changes()
        loss = None
        if closure is None:
            self._ensure_master_grads()
            step_unless(self.loss_scaler.found_inf, self.optimizer)
        else:
            loss = self.optimizer.step(lambda: self._evaluate_without_overflow(closure))
        self.masters.write_to_model()
        self._update_scale()
        self._unscaled = False
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state under apex's keys. It can be loaded with `weights_only=True`."""
        self.masters.adopt_outside_changes()
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[master.detach() for master in group] for group in self.masters.groups],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the optimizer, the loss scale and the masters, and copy the masters to the model.

        Args:
            state: What `state_dict` returned, here or in apex.
        """
        saved = state["fp32_from_fp16"]
        if _shapes(saved) != _shapes(self.masters.groups):
            raise UserError("The saved master weights do not fit this optimizer's half parameters.")
        self.optimizer.load_state_dict(state["optimizer_state_dict"])
        match_state_layout(self.optimizer)
        self.masters.load(saved)
        self.loss_scaler.load_state_dict(state["loss_scaler"])
        self.loss_scaler.dynamic = state["dynamic_loss_scale"]
        self.loss_scaler.found_inf.fill_(float(state["overflow"]))

    def _all_masters(self) -> list[Tensor]:
        return [master for group in self.param_groups for master in group["params"]]

    def _update_scale(self) -> None:
        self.loss_scaler.update()
        self._awaits_step = False

    def _notice_discarded_overflow(self) -> None:
        """A loop may clear gradients that overflowed and leave out `step`. The scale must still fall."""
        if self._awaits_step:
            found_inf, self._awaits_step = self.loss_scaler.found_inf, False
            remains = any_not_finite(gradients_of(self.masters.model_parameters), found_inf.device)
            self._back_off(found_inf * (1 - remains))
            found_inf.mul_(remains)

    def _back_off(self, has_overflowed: Tensor) -> None:
        self.loss_scaler.back_off(has_overflowed)

    def _ensure_master_grads(self) -> None:
        if not self._unscaled:
            self.update_master_grads()

    def _restore_scale(self) -> None:
        """Scale again, before adding to them, the gradients that were unscaled in place."""
        if not self._unscaled:
            return
        rescale(gradients_of(self.masters.unmastered), self.loss_scaler.scale)
        self._unscaled = False

    def _evaluate_without_overflow(self, closure: Callable[[], Any]) -> Any:
        # A step in progress cannot be skipped, so the closure is repeated at lower scales.
        self.masters.write_to_model()
        while True:
            loss = closure()
            self._ensure_master_grads()
            if not self.overflow:
                return loss
            if not self.dynamic_loss_scale or self.loss_scale <= self.loss_scaler.min_scale:
                raise UserError(f"The closure's gradients overflow at a loss scale of {self.loss_scale:g}.")
            self._update_scale()


def _shapes(groups: list[list[Tensor]]) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in group] for group in groups]
