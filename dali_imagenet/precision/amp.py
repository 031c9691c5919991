"""Loss scaling for loops that call `backward` themselves, as those written for apex's amp do."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dali_imagenet.precision.fp16_optimizer import FP16_Optimizer
from dali_imagenet.precision.loss_scaler import LossScaler, any_not_finite, rescale
from dali_imagenet.precision.masters import GradientEdits, gradients_of
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

_FIRST_SCALE, _SMALLEST_SCALE = 2.0**16, 2.0**-24


@dataclass
class _Use:
    """A scaler's part in one step. Optimizers that share a backward pass share it, so it counts once."""

    found_inf: Tensor
    is_counted: bool = False


class AmpOptimizer(FP16_Optimizer):
    """Takes backward passes at the scales of several losses, or a plain `loss.backward()`.

    Its own `loss_scaler` only tracks the scale that the gradients have. The `scalers` are updated in `step`,
    after the all-reduce, so that an overflow in one rank's accumulated batches changes them on all ranks.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scalers: Sequence[LossScaler],
        master_weights: bool = True,
        logs_overflows: bool = False,
    ) -> None:
        super().__init__(optimizer, verbose=False, master_weights=master_weights)
        self.scalers, self._logs_overflows = scalers, logs_overflows
        self._uses: dict[LossScaler, _Use] = {}  # since the last step, the latest one last
        self._edits = GradientEdits(self.masters.master_of)
        self._has_begun = False

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.scalers[0].dynamic

    def begin_pass(self) -> None:
        """Take note of what the loop has done to the gradients since the last backward pass."""
        self._edits.carry_to_model(self.loss_scaler.scale)
        self._notice_discarded_overflow()

    def scaled(self, loss: Tensor, loss_id: int = 0) -> Tensor:
        self.begin_pass()
        self.masters.adopt_new_groups()
        if not self._has_begun:  # until now, a script may have set weights through `.data`
            self.masters.adopt_outside_changes(compare_all=True)
            self._has_begun = True
        own, scaler = self.loss_scaler, self.scalers[min(loss_id, len(self.scalers) - 1)]
        if not self._uses:
            own.found_inf.zero_()
            self._unscaled = True
        # Bring the gradients that are still scaled to the scale of this pass, which adds to them.
        holders = [*self.masters.master_of, *([] if self._unscaled else self.masters.unmastered)]
        rescale(gradients_of(holders), scaler.scale / own.scale)
        own.scale.copy_(scaler.scale)
        own.min_scale = scaler.min_scale
        use = self._uses.pop(scaler, None)
        self._uses[scaler] = _Use(torch.zeros_like(own.found_inf)) if not use or use.is_counted else use
        return super().scaled(loss)

    def update_master_grads(self) -> None:
        if not self._uses and not self._unscaled:  # a plain backward
            self.loss_scaler.scale.fill_(1)
        had_inf = self.loss_scaler.found_inf.clone()
        super().update_master_grads()
        if self._uses:
            next(reversed(self._uses.values())).found_inf += self.loss_scaler.found_inf > had_inf
        self._edits.note()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.masters.adopt_new_groups()
        if not self._uses and self._edits.is_model_untouched():  # a second step on the same gradients
            self._unscaled = True
        if self._unscaled and _has_peers():  # the loop may have averaged another rank's overflow into them
            found_inf = self.loss_scaler.found_inf
            found_inf.copy_(
                found_inf.maximum(any_not_finite(gradients_of(self._all_masters()), found_inf.device))
            )
        loss = super().step(closure)
        self._edits.note()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self.masters.adopt_new_groups()

    def zero_grad(self, set_grads_to_None: bool = True, *, set_to_none: bool = True) -> None:
        super().zero_grad(set_grads_to_None, set_to_none=set_to_none)
        self.loss_scaler.scale.fill_(1)

    def _blame(self, use: _Use) -> Tensor:
        """Ranks agree on whether a step overflowed, but perhaps not on which of its losses did."""
        return self.loss_scaler.found_inf if _has_peers() else (use.found_inf > 0).float()

    def _back_off(self, has_overflowed: Tensor) -> None:
        for scaler, use in self._uses.items():
            if not use.is_counted:
                scaler.back_off(has_overflowed * self._blame(use))
                use.found_inf.mul_(1 - has_overflowed)

    def _update_scale(self) -> None:
        for scaler, use in self._uses.items():
            if not use.is_counted:
                scaler.found_inf.copy_(self._blame(use))
                scaler.update()
                use.is_counted = True
        if self._logs_overflows and self.loss_scaler.found_inf:
            scales = ", ".join(f"{scaler.loss_scale():g}" for scaler in self._uses) or "unused"
            log.warning("Gradient overflow: the step is skipped. The loss scale is now %s.", scales)
        self._uses, self._awaits_step = {}, False


def make_scalers(
    device: torch.device, static: float | None, count: int, least: float | None = 1.0, most: float = 2.0**24
) -> list[LossScaler]:
    """One for each loss. Without `static`, they are dynamic between `least` and `most`."""
    least = least or _SMALLEST_SCALE
    if count < 1 or not 0 < least <= most:
        raise UserError("num_losses must be at least 1, and min_loss_scale between 0 and max_loss_scale.")
    first = static or min(max(_FIRST_SCALE, least), most)
    return [LossScaler(device, static is None, first, min_scale=least, max_scale=most) for _ in range(count)]


@contextmanager
def scaled_backward(loss: Tensor, optimizers: Sequence[Any], loss_id: int, unscale: bool) -> Iterator[Tensor]:
    """Yield the loss to call backward on. An optimizer without a loss scale gets true gradients too."""
    if len(optimizers) == 1:
        with _scaled_for_one(loss, optimizers[0], loss_id, unscale) as scaled:
            yield scaled
        return
    parameters = list(map(_model_parameters, optimizers))
    if not optimizers or sum(map(len, parameters)) != len(set().union(*parameters)):
        raise UserError("scale_loss needs one or more optimizers, and they must share no parameter.")
    for optimizer in optimizers:  # first, since this may lower a scale that they share
        if isinstance(optimizer, AmpOptimizer):
            optimizer.begin_pass()
    # Backward runs at the lowest of their scales, and each one's gradients are then brought to its own.
    with ExitStack() as unscaling:
        for optimizer in optimizers:
            unscaling.enter_context(_scaled_for_one(loss, optimizer, loss_id, unscale))
        scales = [one.loss_scale if isinstance(one, FP16_Optimizer) else 1.0 for one in optimizers]
        others = [
            (own, scale / min(scales))
            for own, scale in zip(parameters, scales, strict=True)
            if scale != min(scales)
        ]
        for own, ratio in others:
            _multiply_gradients(own, 1 / ratio)
        yield loss.float() * min(scales)
        for own, ratio in others:
            _multiply_gradients(own, ratio)
    if unscale:
        _share_overflow([optimizer for optimizer in optimizers if isinstance(optimizer, AmpOptimizer)])


@contextmanager
def _scaled_for_one(loss: Tensor, optimizer: Any, loss_id: int, unscale: bool) -> Iterator[Tensor]:
    if not isinstance(optimizer, FP16_Optimizer):
        yield loss
        return
    yield optimizer.scaled(loss, loss_id) if isinstance(optimizer, AmpOptimizer) else optimizer.scaled(loss)
    if unscale:
        optimizer.update_master_grads()


def _share_overflow(optimizers: Sequence[AmpOptimizer]) -> None:
    """All optimizers of a backward pass skip their step, or none does."""
    if not optimizers:
        return
    flags = [optimizer.loss_scaler.found_inf for optimizer in optimizers]
    found_inf, shared = torch.stack(flags).amax(), dict[LossScaler, _Use]()
    for optimizer in optimizers:
        optimizer.loss_scaler.found_inf.copy_(found_inf)
        scaler, use = next(reversed(optimizer._uses.items()))
        optimizer._uses[scaler] = shared.setdefault(scaler, use)
        shared[scaler].found_inf = shared[scaler].found_inf.maximum(use.found_inf)


def _has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def _model_parameters(optimizer: Any) -> list[Tensor]:
    if isinstance(optimizer, FP16_Optimizer):
        return optimizer.masters.model_parameters
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _multiply_gradients(parameters: Sequence[Tensor], factor: float) -> None:
    if gradients := gradients_of(parameters):
        torch._foreach_mul_(gradients, factor)
