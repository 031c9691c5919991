"""Layer-wise adaptive rate control, around any optimizer."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from dali_imagenet.precision.masters import gradients_of


class LARC:
    """Scales each parameter's gradient by the ratio of its norm to the gradient's, and then steps.

    Args:
        optimizer: The optimizer to wrap. It is kept as the attribute `optim`, which a scheduler needs.
        trust_coefficient: A step moves a parameter by about this fraction of its norm.
        clip: Use the layer's own rate only where it is below the learning rate. Otherwise multiply the two.
        eps: Added to the ratio's denominator.
    """

    LARC: ClassVar[type]

    def __init__(
        self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    @property
    def state(self) -> Any:
        return self.optim.state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none=set_to_none)

    def step(self) -> None:
        """The weight decay is scaled with the gradient, so the wrapped optimizer steps without its own."""
        decays = [group.get("weight_decay", 0) for group in self.param_groups]
        try:
            for group, decay in zip(self.param_groups, decays, strict=True):
                self._adapt(group, decay)
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = decay

    @torch.no_grad()
    def _adapt(self, group: dict[str, Any], decay: float) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        gradients = gradients_of(parameters)
        sizes, slopes = (torch.stack(torch._foreach_norm(part)).float() for part in (parameters, gradients))
        factors = self.trust_coefficient * sizes / (slopes + decay * sizes + self.eps)
        if self.clip:
            factors = (factors / group["lr"]).clamp(max=1)
        is_adapted = (sizes != 0) & (slopes != 0)  # the others get neither a factor nor the decay
        for parameter, gradient, factor, own_decay in zip(
            parameters, gradients, factors.where(is_adapted, 1), decay * is_adapted, strict=True
        ):
            gradient.addcmul_(parameter, own_decay).mul_(factor)


# In the package, the class hides this module's name. Scripts also write `apex.parallel.LARC.LARC`.
LARC.LARC = LARC
