"""The loss scale. It is stored on the device, so that using and updating it never makes the host wait."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.utils.errors import UserError

# Each key of our state, and its names in apex's scalers and in torch's GradScaler.
_STATE_ALIASES = {
    "cur_scale": ("_loss_scale", "loss_scale", "scale"),
    "clean_steps": ("_unskipped", "unskipped", "_growth_tracker"),
    "skipped_steps": (),
    "scale_factor": ("growth_factor",),
    "scale_window": ("_scale_seq_len", "growth_interval"),
}


class LossScaler:
    """A static or dynamic loss scale.

    A dynamic scale is divided by `scale_factor` after an overflow, and is multiplied by it after
    `scale_window` steps without an overflow.
    """

    def __init__(
        self,
        device: torch.device,
        dynamic: bool,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
    ) -> None:
        if not 0 < init_scale < float("inf"):
            raise UserError(f"The loss scale must be a positive number, not {init_scale}.")
        if scale_factor <= 1 or scale_window < 1:
            raise UserError(
                "A dynamic loss scale needs a scale_factor above 1 and a scale_window of 1 or more."
            )
        self.dynamic = dynamic
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.min_scale, self.max_scale = min(min_scale, init_scale), max(max_scale, init_scale)
        self.scale = torch.tensor(init_scale, dtype=torch.float32, device=device)
        self.found_inf = torch.zeros((), dtype=torch.float32, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device=device)
        self.skipped_in_a_row = torch.zeros((), dtype=torch.float32, device=device)

    @property
    def cur_scale(self) -> float:
        """apex's name for the scale as a number. Reading it waits for the device."""
        return self.scale.item()

    @cur_scale.setter
    def cur_scale(self, value: float) -> None:
        self.scale.fill_(value)

    _loss_scale = cur_scale  # scripts read and set this too

    def loss_scale(self) -> float:
        """The same, by its name in later releases of apex."""
        return self.cur_scale

    def unscale(self, gradients: Sequence[Tensor]) -> None:
        """Divide the gradients by the scale in place, and set `found_inf` if any value is not finite."""
        rescale(gradients, self.scale.reciprocal(), self.found_inf.zero_())

    def back_off(self, has_overflowed: Tensor) -> None:
        """Count a step that was never taken, and lower the scale, if `has_overflowed` is 1."""
        self.skipped_steps += has_overflowed.long()
        if self.dynamic:
            self.scale.div_(self.scale_factor**has_overflowed).clamp_(min=self.min_scale)
            self.clean_steps.mul_(1 - has_overflowed.int())

    def update(self) -> None:
        self.skipped_steps += self.found_inf.long()
        self.skipped_in_a_row.add_(1).mul_(self.found_inf)
        if self.dynamic:
            torch._amp_update_scale_(
                self.scale,
                self.clean_steps,
                self.found_inf,
                self.scale_factor,
                1 / self.scale_factor,
                self.scale_window,
            )
            self.scale.clamp_(self.min_scale, self.max_scale)

    def state_dict(self) -> dict[str, Any]:
        return {
            "cur_scale": self.scale.item(),
            "clean_steps": self.clean_steps.item(),
            "skipped_steps": self.skipped_steps.item(),
            "scale_factor": self.scale_factor,
            "scale_window": self.scale_window,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load any state that `scaler_state` understands."""
        state = {**self.state_dict(), **scaler_state(state)}
        self.scale.fill_(state["cur_scale"])
        self.clean_steps.fill_(state["clean_steps"])
        self.skipped_steps.fill_(state["skipped_steps"])
        self.scale_factor, self.scale_window = state["scale_factor"], state["scale_window"]


def rescale(gradients: Sequence[Tensor], factor: Tensor, found_inf: Tensor | None = None) -> Tensor:
    """Multiply in place, and return `found_inf`, which is set to 1 if any value is not finite.

    `mul_` would not do: on a GPU it rounds the factor to half, where 2**16 is infinite.
    """
    found_inf = torch.zeros_like(factor) if found_inf is None else found_inf
    if gradients:
        torch._amp_foreach_non_finite_check_and_unscale_(list(gradients), found_inf, factor)
    return found_inf


def any_not_finite(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """1 or 0, on the device."""
    return rescale(gradients, torch.ones((), device=device))


def scaler_state(saved: Any) -> dict[str, Any]:
    """Convert the state of a LossScaler, of apex's three scalers or of torch's GradScaler to our keys."""
    fields = dict(saved if isinstance(saved, Mapping) else vars(saved))
    if "cur_iter" in fields:
        since_overflow = fields["cur_iter"] - fields.get("last_overflow_iter", -1) - 1
        fields["clean_steps"] = since_overflow % fields.get("scale_window", 1000)
    state = {"clean_steps": 0, "skipped_steps": 0}
    for key, aliases in _STATE_ALIASES.items():
        for name in (*aliases, key):
            if name in fields:
                state[key] = fields[name]
    if "cur_scale" not in state:
        raise UserError("The saved loss scaler has no scale.")
    return {**state, "cur_scale": float(state["cur_scale"])}
