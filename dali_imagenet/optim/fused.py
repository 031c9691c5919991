"""torch's fused optimizers: skipping a step on the device, restoring their state, and capturing them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from dali_imagenet.optim.lars_lamb import Lamb, Lars, OnDevice
from dali_imagenet.optim.sgdw_muon import Muon, Sgdw
from dali_imagenet.utils.schedules import UNSCHEDULED_LR


def step_unless(found_inf: Tensor, optimizer: Any) -> None:
    """Step if `found_inf` is zero. A fused optimizer checks on the device; others make the host wait."""
    # With dampening, SGD's first step differs from a step with zero momentum.
    is_fused = all(group.get("fused") and not group.get("dampening") for group in optimizer.param_groups)
    # A wrapper such as LARC shows the groups of a fused optimizer, but would not pass `found_inf` on.
    can_skip = isinstance(optimizer, SGD | Adam | AdamW | OnDevice) or "_step_supports_amp_scaling" in vars(
        optimizer
    )
    if not (is_fused and can_skip):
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
    """Load the optimizer's saved state, but keep the settings that it was built with."""
    groups = optimizer.state_dict()["param_groups"]
    for group, saved_group in zip(groups, saved.get("param_groups", ()), strict=False):
        # Some optimizers keep state in the group, as LAMB does its step count.
        settings = {*group, "initial_lr", "lr_scale", UNSCHEDULED_LR} - {"step"}
        group.update({name: value for name, value in saved_group.items() if name not in settings})
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    match_state_layout(optimizer)


def match_state_layout(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels walk a parameter and its state as flat memory, so their strides must be equal."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def create_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Give fused SGD zeroed momentum buffers before it steps.

    Without them, it keeps uninitialized momentum if its first step is skipped, and fails if a layer is
    unfrozen later.
    """
    if not isinstance(optimizer, SGD):
        return
    for group in optimizer.param_groups:
        if not group["momentum"] or not group.get("fused") or group["dampening"]:
            continue
        for parameter in group["params"]:
            if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def why_not_capturable(optimizer: Optimizer, model: nn.Module) -> str | None:
    """Return the reason why a CUDA graph cannot hold this optimizer's step, or None.

    An unknown optimizer may keep its step count on the host, where a replay would not advance it.
    """
    if all(group.get("capturable") for group in optimizer.param_groups):
        return None
    if type(optimizer) not in (SGD, Adam, AdamW, Lars, Lamb, Muon, Sgdw):
        name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        return f"{name} is not torch's SGD, Adam or AdamW, or the Lars or Lamb of dali_imagenet.optim"
    if any(getattr(module, "sparse", None) is True for module in model.modules()):
        return "fused optimizers take no sparse gradients"
    if any(group.get("dampening") for group in optimizer.param_groups):
        return "with dampening, SGD treats a parameter's first step differently"
    return None


def fuse(optimizer: Optimizer) -> None:
    """Switch SGD, Adam or AdamW to fused kernels, which read `lr` and skip steps on the device."""
    if type(optimizer) not in (SGD, Adam, AdamW):
        return
    for group in optimizer.param_groups:
        group.update(fused=True, foreach=None)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if "step" in state:
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)


def optimizer_tables(optimizer: Any) -> list[dict[Any, Any]]:
    """The optimizer's dicts of state and hooks, for the CUDA graph guards to watch."""
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [optimizer.state, *optimizer.state.values(), *hooks]


def group_settings(optimizer: Optimizer) -> dict[str, Any]:
    """The settings of all parameter groups, except the learning rates, which may change between replays."""
    return {
        f"param_groups[{number}][{name!r}]": tuple(value) if name == "params" else value
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name != "lr"
    }


class LearningRates:
    """The learning rates as a tensor on the device, where a CUDA graph can read them.

    Outside `installed`, the parameter groups keep plain numbers, for hooks, schedulers and checkpoints.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._on_device = torch.zeros(len(optimizer.param_groups), device=device)
        self._sent: list[float] = []

    def send(self) -> None:
        """Update the tensor. The values go as kernel arguments, so no host buffer has to outlive the call."""
        lrs = [float(group["lr"]) for group in self._optimizer.param_groups]
        if len(lrs) != len(self._on_device):  # a new group, which has also invalidated the graphs
            self._on_device = self._on_device.new_zeros(len(lrs))
        if lrs != self._sent and len(set(lrs)) == 1:
            self._on_device.fill_(lrs[0])
        elif lrs != self._sent:
            slots = list(self._on_device)
            torch._foreach_zero_(slots)
            torch._foreach_add_(slots, lrs)
        self._sent = lrs

    @contextmanager
    def installed(self, capturing: bool = False) -> Iterator[None]:
        groups = self._optimizer.param_groups
        originals: list[dict[str, Any]] = [
            {name: group[name] for name in ("lr", "capturable") if name in group} for group in groups
        ]
        for group, lr in zip(groups, self._on_device, strict=True):
            group["lr"] = lr
            if capturing and "capturable" in group:  # torch warns of this flag outside a capture
                group["capturable"] = True
        try:
            yield
        finally:
            for group, settings in zip(groups, originals, strict=True):
                group.update(settings)
