"""Calling back as backward finishes each parameter's gradient."""

from collections.abc import Callable, Iterable

from torch import Tensor


class GradientWatcher:
    def __init__(self, parameters: Iterable[Tensor], on_gradient: Callable[[Tensor], None]) -> None:
        self._unwatched = list(parameters)
        self._on_gradient = on_gradient

    def refresh(self) -> None:
        """Call this before each backward pass: a frozen parameter takes no hook until it thaws."""
        for parameter in self._unwatched:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
        self._unwatched = [parameter for parameter in self._unwatched if not parameter.requires_grad]
