"""fp32 master weights of half-precision parameters."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD

from dali_imagenet.precision.half import as_float
from dali_imagenet.utils.errors import UserError


class MasterWeights:
    """Swaps each half parameter of `optimizer` for an fp32 master, and moves values between the two."""

    def __init__(self, optimizer: torch.optim.Optimizer, is_enabled: bool = True) -> None:
        self._optimizer, self._is_enabled = optimizer, is_enabled
        self.master_of: dict[Tensor, Tensor] = {}
        self.groups: list[list[Tensor]] = []
        self.unmastered: list[Tensor] = []  # the optimizer updates these directly
        self._versions: list[int] = []
        self.adopt_new_groups()

    @property
    def model_parameters(self) -> list[Tensor]:
        return [*self.master_of, *self.unmastered]

    def adopt_new_groups(self) -> None:
        """Take the parameter groups that the optimizer has gained."""
        for group in self._optimizer.param_groups[len(self.groups) :]:
            self.groups.append([])
            for position, parameter in enumerate(group["params"]):
                if parameter.dtype == torch.float32 or not self._is_enabled:
                    if (
                        parameter.dtype != torch.float32
                        and parameter.is_cpu
                        and isinstance(self._optimizer, SGD)
                    ):
                        group["fused"] = False  # torch 2.9's fused SGD gives wrong half weights on a CPU
                    self.unmastered.append(parameter)
                    continue
                master = self.master_of[parameter] = _make_master(parameter, self._optimizer)
                group["params"][position] = master
                self.groups[-1].append(master)
                self._versions.append(parameter._version)

    def take_gradients(self) -> None:
        copy_gradients(self.master_of)

    def write_to_model(self) -> None:
        copy_all(list(self.master_of), list(self.master_of.values()))
        self._note_versions()

    @torch.no_grad()
    def adopt_outside_changes(self, compare_all: bool = False) -> None:
        """Copy to the masters any weights that other code changed, such as a load or a broadcast.

        A change through `.data` leaves no trace, so only `compare_all` finds it.
        """
        for (parameter, master), version in zip(self.master_of.items(), self._versions, strict=True):
            if compare_all or parameter._version != version:
                master.copy_(_most_exact(parameter, master))
        self._note_versions()

    def load(self, groups: Sequence[Sequence[Tensor]]) -> None:
        masters = [master for group in self.groups for master in group]
        copy_all(masters, [saved for group in groups for saved in group])
        self.write_to_model()

    def _note_versions(self) -> None:
        self._versions = [parameter._version for parameter in self.master_of]


class GradientEdits:
    """Tells which copy of a gradient a loop has changed since both stood for the same values."""

    def __init__(self, master_of: Mapping[Tensor, Tensor]) -> None:
        self._master_of = master_of
        self._noted: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}

    def note(self) -> None:
        gradients = {holder: holder.grad for pair in self._master_of.items() for holder in pair}
        self._noted = {
            holder: (weakref.ref(g), g._version) for holder, g in gradients.items() if g is not None
        }

    def is_model_untouched(self) -> bool:
        return bool(self._noted) and all(self._is_untouched(half) for half in self._master_of)

    @torch.no_grad()
    def carry_to_model(self, scale: Tensor) -> None:
        """Give the half gradients, which the next backward adds to, what was done to the masters' alone."""
        for half, master in self._master_of.items():
            if half.grad is not None and self._is_untouched(half) and not self._is_untouched(master):
                half.grad = None if master.grad is None else (master.grad * scale).to(half.dtype)
        self._noted = {}

    def _is_untouched(self, holder: Tensor) -> bool:
        if holder not in self._noted or holder.grad is None:
            return holder not in self._noted and holder.grad is None
        reference, version = self._noted[holder]
        return reference() is holder.grad and holder.grad._version == version


def keep_state_dict_in_fp32(model: nn.Module, master_of: Mapping[Tensor, Tensor]) -> None:
    """Make a half model's `state_dict` give the masters, and `load_state_dict` fill them too."""
    for module in model.modules():
        module.register_state_dict_post_hook(partial(_save_in_fp32, master_of))
        module.register_load_state_dict_pre_hook(partial(_load_masters, master_of))


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients that exist; of a sparse one, its values."""
    gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def copy_gradients(master_of: Mapping[Tensor, Tensor]) -> None:
    sources, targets = [], []
    for parameter, master in master_of.items():
        if parameter.grad is None or parameter.grad.is_sparse:
            master.grad = None if parameter.grad is None else parameter.grad.to(master.dtype, copy=True)
            continue
        if master.grad is None:
            master.grad = torch.empty_like(master)
        sources.append(parameter.grad)
        targets.append(master.grad)
    copy_all(targets, sources)


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


@torch.no_grad()
def _most_exact(parameter: Tensor, master: Tensor) -> Tensor:
    """The master, except where the parameter is no longer its rounding."""
    master = master.to(parameter.device)
    return torch.where(master.to(parameter.dtype) == parameter, master, parameter)


def _save_in_fp32(
    master_of: Mapping[Any, Tensor], module: nn.Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    for name, own in (module._parameters | module._buffers).items():
        if (value := state.get(prefix + name)) is not None:
            state[prefix + name] = _most_exact(value, master_of[own]) if own in master_of else as_float(value)


@torch.no_grad()
def _load_masters(
    master_of: Mapping[Any, Tensor], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    for name, own in module._parameters.items():
        if own in master_of and getattr(state.get(prefix + name), "shape", None) == master_of[own].shape:
            master_of[own].copy_(state[prefix + name])


def _make_master(parameter: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    if parameter.dtype not in (torch.float16, torch.bfloat16):
        raise UserError(f"FP16_Optimizer takes half and float32 parameters, not {parameter.dtype}.")
    master = parameter.detach().float().requires_grad_()
    if parameter in optimizer.state:
        optimizer.state[master] = {
            name: value.float() if isinstance(value, Tensor) and value.dtype == parameter.dtype else value
            for name, value in optimizer.state.pop(parameter).items()
        }
    return master
