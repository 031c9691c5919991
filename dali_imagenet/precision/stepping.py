"""What fused optimizers need in order to skip a step, and to take back a saved state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def step_unless(found_inf: Tensor, optimizer: Any) -> None:
    """Step if `found_inf` is zero. A fused optimizer decides that on the device; others make the host ask."""
    # With dampening, SGD's first step differs from a step with zero momentum.
    if not all(group.get("fused") and not group.get("dampening") for group in optimizer.param_groups):
        if not found_inf:
            optimizer.step()
        return
    create_momentum(optimizer)
    optimizer.found_inf, optimizer.grad_scale = found_inf, None
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf, optimizer.grad_scale


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """It takes back its state, but keeps the settings that it was built with."""
    groups = optimizer.state_dict()["param_groups"]
    for group, earlier in zip(groups, saved.get("param_groups", ()), strict=False):
        if "step" in earlier:  # LAMB counts its steps there
            group["step"] = earlier["step"]
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    match_state_layout(optimizer)


def match_state_layout(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels walk a parameter and its state as flat memory, so their strides must be equal."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def create_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD keeps uncleared momentum if its first step is skipped, and fails if a layer thaws later."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        needs_it = group["momentum"] and group.get("fused") and not group["dampening"]
        for parameter in group["params"] if needs_it else ():
            if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
