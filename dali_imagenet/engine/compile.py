"""`torch.compile` for the training step."""

from typing import Any

import torch
from torch import nn

from dali_imagenet.utils.errors import UserError, first_line

_TORCH_MODES = {"default": "default", "cudagraphs": "reduce-overhead", "max-autotune": "max-autotune"}
_CAPTURED_MODES = {
    "default": "default",
    "cudagraphs": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
}


class Compiled(nn.Module):
    """Shares the model's parameters. The model stays as it is, for validation and for checkpoints."""

    def __init__(
        self, model: nn.Module, mode: str, batches_in_a_step: int, is_captured: bool = False
    ) -> None:
        """In a step that `is_captured` whole, Inductor must make no CUDA graphs of its own."""
        super().__init__()
        if mode not in _TORCH_MODES:
            raise UserError(f"Unknown compile mode {mode!r}. Use one of off, {', '.join(_TORCH_MODES)}.")
        self._has_cuda_graphs = mode != "default" and next(model.parameters()).is_cuda and not is_captured
        if self._has_cuda_graphs and batches_in_a_step > 1:
            raise UserError(
                f"--compile {mode} cannot accumulate gradients, since each replay of a CUDA graph overwrites "
                "them. With --nsteps-update, use plain --compile, or add --cuda-graph."
            )
        self.model = model

        def call(*inputs: Any, **named_inputs: Any) -> Any:  # takes the model's hooks into the one graph
            return model(*inputs, **named_inputs)

        # Training batches keep their shape, and kernels made for one shape are the fastest.
        self._compiled = torch.compile(
            call, mode=(_CAPTURED_MODES if is_captured else _TORCH_MODES)[mode], dynamic=False
        )

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if self._has_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            return self._compiled(*inputs, **named_inputs)
        except torch._dynamo.exc.ShortenTraceback as error:  # the compiler's own failures
            raise UserError(f"torch.compile failed: {first_line(error)}. Use --compile off.") from error
