"""The loss scale. It lives on the device, so that neither using nor updating it makes the host wait."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.utils.errors import UserError


class LossScaler:
    """Static, or dynamic: divided by `scale_factor` at an overflow, multiplied after a window without."""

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

    def unscale(self, gradients: Sequence[Tensor]) -> None:
        """Divide in place, and note in `found_inf` whether any value is not finite."""
        self.found_inf.zero_()
        if gradients:
            torch._amp_foreach_non_finite_check_and_unscale_(
                list(gradients), self.found_inf, self.scale.reciprocal()
            )

    def update(self) -> None:
        self.skipped_steps += self.found_inf.long()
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
        self.scale.fill_(state["cur_scale"])
        self.clean_steps.fill_(state["clean_steps"])
        self.skipped_steps.fill_(state["skipped_steps"])
        self.scale_factor, self.scale_window = state["scale_factor"], state["scale_window"]
