"""fp32 master copies of an optimizer's half-precision parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dali_imagenet.utils.errors import UserError


class MasterWeights:
    """Swaps each half parameter of `optimizer` for an fp32 master, and moves values between the two."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.master_of: dict[Tensor, Tensor] = {}
        self.groups: list[list[Tensor]] = []
        self.own_masters: list[Tensor] = []  # the parameters that are fp32 already
        for group in optimizer.param_groups:
            self.groups.append([])
            for position, parameter in enumerate(group["params"]):
                if parameter.dtype == torch.float32:
                    self.own_masters.append(parameter)
                    continue
                master = self.master_of[parameter] = _master(parameter, optimizer)
                group["params"][position] = master
                self.groups[-1].append(master)
        self._note_versions()

    def take_gradients(self) -> None:
        """Copy the half gradients to the masters."""
        sources, targets = [], []
        for parameter, master in self.master_of.items():
            if parameter.grad is None:
                master.grad = None
                continue
            if master.grad is None:
                master.grad = torch.empty_like(master)
            sources.append(parameter.grad)
            targets.append(master.grad)
        _copy(targets, sources)

    def write_to_model(self) -> None:
        _copy(list(self.master_of), list(self.master_of.values()))
        self._note_versions()

    @torch.no_grad()
    def adopt_outside_changes(self) -> None:
        """Follow a load_state_dict or a broadcast made after the masters were, instead of undoing it."""
        for (parameter, master), version in zip(self.master_of.items(), self._versions, strict=True):
            if parameter._version != version:
                master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))
        self._note_versions()

    def load(self, groups: Sequence[Sequence[Tensor]]) -> None:
        _copy(
            [master for group in self.groups for master in group],
            [saved for group in groups for saved in group],
        )
        self.write_to_model()

    def _note_versions(self) -> None:
        self._versions = [parameter._version for parameter in self.master_of]


def _master(parameter: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    if parameter.dtype not in (torch.float16, torch.bfloat16):
        raise UserError(f"FP16_Optimizer takes half and float32 parameters, not {parameter.dtype}.")
    master = parameter.detach().float().requires_grad_()
    if parameter in optimizer.state:
        optimizer.state[master] = {
            name: value.float() if isinstance(value, Tensor) and value.dtype == parameter.dtype else value
            for name, value in optimizer.state.pop(parameter).items()
        }
    return master


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
