"""The precision modes. They hold all that the training loop knows about number formats."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.optim import Optimizer

from dali_imagenet.optim.fused import create_momentum
from dali_imagenet.precision.forward import guard_lstms, wrap_forward
from dali_imagenet.precision.fp16_optimizer import FP16_Optimizer
from dali_imagenet.precision.half import (
    as_float,
    as_half,
    convert_to_half,
    warn_once_of_slow_cpu,
)
from dali_imagenet.precision.loss_scaler import LossScaler
from dali_imagenet.utils.errors import UserError

_RUNNING_STATS = ("running_mean", "running_var")


class Precision:
    """Plain fp32, and the interface of the other modes."""

    name = "fp32"
    input_dtype = torch.float32
    scaler: LossScaler | None = None  # set in the modes that skip a step after an overflow

    def attach(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        """Take an fp32 model, already on its device, and its optimizer. Either may be changed in place."""
        self._model = model
        self._optimizer: Any = optimizer
        self._device = next(model.parameters()).device

    def cast_model(
        self, model: nn.Module, device: torch.device, output_dtype: torch.dtype | None = None
    ) -> None:
        """For a loop of the user's own, instead of `attach`: make the model's `forward` do all the casts."""
        if output_dtype:
            wrap_forward(model, None, None, output_dtype)

    @property
    def optimizer(self) -> Any:
        """The attached optimizer, or in a mode with a loss scale, the FP16_Optimizer that wraps it."""
        return self._optimizer

    def use_low_precision_inputs(self, device: torch.device) -> None:
        """Ask for batches in the compute dtype. Not if user code sees them: NumPy has no bfloat16."""

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip(self, max_norm: float) -> None:
        groups = self._optimizer.param_groups
        nn.utils.clip_grad_norm_([parameter for group in groups for parameter in group["params"]], max_norm)

    def step(self) -> None:
        create_momentum(self._optimizer)
        self._optimizer.step()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def adopt_outside_changes(self) -> None:
        """Copy a hook's weight changes to the masters. `step` does too, but a CUDA graph replay cannot."""

    def weights(self) -> dict[str, Any]:
        """The model's state in fp32."""
        return self._model.state_dict()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self._model.load_state_dict(weights)

    def metrics(self) -> dict[str, float]:
        """The entries that this mode adds to an epoch's record."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` may come from another mode."""


class BFloat16(Precision):
    """fp32 weights under bf16 autocast. bf16 has fp32's range, so it needs no loss scale."""

    name = "bf16"

    def use_low_precision_inputs(self, device: torch.device) -> None:
        if device.type == "cuda":
            self.input_dtype = torch.bfloat16

    def attach(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        super().attach(model, optimizer)
        guard_lstms(model, self._device)
        if self._device.type == "cuda" and not torch.cuda.is_bf16_supported():
            raise UserError("This GPU has no bf16. Use --precision amp or --fp16.")
        if self._device.type == "cpu" and not _has_fast_bf16(self._device):
            warn_once_of_slow_cpu()

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, torch.bfloat16)


class _LossScaled(Precision):
    input_dtype = torch.float16

    def __init__(self, static_loss_scale: float | None = None, master_weights: bool = True) -> None:
        self._static_loss_scale, self._has_masters = static_loss_scale, master_weights

    def attach(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        super().attach(model, optimizer)
        if self._device.type == "cpu":
            warn_once_of_slow_cpu()
        if optimizer is not None:
            static = self._static_loss_scale
            self._optimizer = FP16_Optimizer(
                optimizer,
                static or 1.0,
                dynamic_loss_scale=static is None,
                verbose=False,
                master_weights=self._has_masters,
            )
            self.scaler = self._optimizer.loss_scaler
            self._batch_norm_guard = _BatchNormGuard(model)

    def zero_grad(self) -> None:
        super().zero_grad()
        self._batch_norm_guard.remember()

    def clip(self, max_norm: float) -> None:
        self._optimizer.update_master_grads()
        super().clip(max_norm)  # after an overflow this gives NaN, but that step is skipped

    def step(self) -> None:
        super().step()
        self._batch_norm_guard.undo_overflow()

    def backward(self, loss: Tensor) -> None:
        self._optimizer.backward(loss, update_master_grads=False)

    def metrics(self) -> dict[str, float]:
        state = self.state_dict()["loss_scaler"]
        return {"loss_scale": state["cur_scale"], "skipped_steps": state["skipped_steps"]}

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scaler": self._optimizer.loss_scaler.state_dict()} if self._optimizer else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._optimizer and "loss_scaler" in state:
            self._optimizer.loss_scaler.load_state_dict(state["loss_scaler"])
            if self._static_loss_scale is not None:
                self._optimizer.loss_scale = self._static_loss_scale


class Amp(_LossScaled):
    """fp32 weights under fp16 autocast, with a loss scale."""

    name = "amp"

    def attach(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        super().attach(model, optimizer)
        guard_lstms(model, self._device)

    def cast_model(
        self, model: nn.Module, device: torch.device, output_dtype: torch.dtype | None = None
    ) -> None:
        guard_lstms(model, device)
        # Only around forward: across an optimizer step, autocast would reuse stale fp16 weights.
        wrap_forward(model, device.type, None, output_dtype)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, torch.float16)


class Half(_LossScaled):
    """A half-precision model with a loss scale, and by default with fp32 BatchNorm and master weights."""

    name = "fp16"

    def __init__(
        self,
        static_loss_scale: float | None = None,
        master_weights: bool = True,
        half_batchnorm: bool = False,
    ) -> None:
        super().__init__(static_loss_scale, master_weights)
        self._has_half_batchnorm = half_batchnorm

    def cast_model(
        self, model: nn.Module, device: torch.device, output_dtype: torch.dtype | None = None
    ) -> None:
        convert_to_half(model, self._has_half_batchnorm)
        wrap_forward(model, None, torch.float16, output_dtype)

    def attach(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        fp32_weights = model.state_dict()
        convert_to_half(model, self._has_half_batchnorm)
        model.register_forward_pre_hook(_cast_inputs)
        super().attach(model, optimizer)
        self.load_weights(fp32_weights)

    def adopt_outside_changes(self) -> None:
        if self._optimizer:
            self._optimizer.masters.adopt_outside_changes()

    def weights(self) -> dict[str, Any]:
        self.adopt_outside_changes()
        masters = self._masters()
        return {
            key: masters[key].detach() if key in masters else as_float(value)
            for key, value in self._model.state_dict().items()
        }

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        super().load_weights(weights)
        for key, master in self._masters().items():
            master.detach().copy_(weights[key])

    def _masters(self) -> dict[str, Tensor]:
        master_of = self._optimizer.masters.master_of if self._optimizer else {}
        named = self._model.named_parameters(remove_duplicate=False)
        return {key: master_of[parameter] for key, parameter in named if parameter in master_of}


def choose_precision(
    name: str,
    device: torch.device,
    static_loss_scale: float | None = None,
    eager_model: nn.Module | None = None,
    *,
    master_weights: bool = True,
    half_batchnorm: bool = False,
) -> Precision:
    """Return the mode with this name. Without `static_loss_scale`, a loss scale is dynamic.

    "auto" is the fastest mode for the device. Pass a model that will not be compiled as `eager_model`,
    so that its layers are considered too. The last two arguments are for "fp16".
    """
    if name == "auto":
        name = _fastest_mode(device, eager_model)
    half = Half(static_loss_scale, master_weights, half_batchnorm)
    choices = (Precision(), BFloat16(), Amp(static_loss_scale), half)
    modes = {mode.name: mode for mode in choices}
    if name not in modes:
        raise UserError(f"Unknown precision {name!r}. Use one of {', '.join(modes)} or auto.")
    return modes[name]


def _fastest_mode(device: torch.device, eager_model: nn.Module | None) -> str:
    if device.type != "cuda":
        return "bf16" if _has_fast_bf16(device) else "fp32"
    # torch uses cuDNN's BatchNorm in fp16 but not in bf16, which costs a ResNet a fifth of its speed.
    has_batch_norm = eager_model is not None and any(isinstance(m, _BatchNorm) for m in eager_model.modules())
    return "bf16" if _has_fast_bf16(device) and not has_batch_norm else "amp"


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def _cast_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(as_half, inputs))


class _BatchNormGuard:
    """Undoes a step's updates of the running statistics if any became non-finite, without a host sync."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [m for m in model.modules() if isinstance(m, _NormBase) and m.running_mean is not None]
        self._live: list[Tensor] = []
        self._views: list[Tensor] = []

    @torch.no_grad()
    def remember(self) -> None:
        self._live = [getattr(layer, name) for layer in self._layers for name in _RUNNING_STATS]
        if not self._live:
            return
        if not self._views:
            self._before = torch.cat(self._live)
            self._views = list(self._before.split([len(tensor) for tensor in self._live]))
        torch.cat(self._live, out=self._before)

    @torch.no_grad()
    def undo_overflow(self) -> None:
        if self._live:
            now = torch.cat(self._live)
            torch.where(now.isfinite().all(), now, self._before, out=self._before)
            torch._foreach_copy_(self._live, self._views)
