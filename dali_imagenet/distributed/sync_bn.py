"""BatchNorm over the batches of all ranks. This adds a CPU version to torch's GPU-only SyncBatchNorm."""

from typing import Any

import torch
import torch.distributed as dist
from timm.layers import SyncBatchNormAct, convert_sync_batchnorm
from torch import Tensor, nn


def with_sync_batch_norm(model: nn.Module) -> nn.Module:
    """Convert all BatchNorm layers, including timm's with an activation. State dict keys do not change."""
    model = convert_sync_batchnorm(model)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.__class__ = _WithActivation if isinstance(module, SyncBatchNormAct) else _SyncBatchNorm
    return model


class _SyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or not self.training:
            return super().forward(input)
        values = input.movedim(1, -1).double()  # float64, since the variance comes from a sum of squares
        rows = values.reshape(-1, self.num_features)
        local = torch.stack([rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))])
        total, squares, count = _SumOverRanks.apply(local)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        self._update_running_stats(mean, variance * count / (count - 1))
        normalized = (values - mean) * (variance + self.eps).rsqrt()
        result = normalized * self.weight + self.bias if self.affine else normalized
        return result.to(input.dtype).movedim(-1, 1)

    @torch.no_grad()
    def _update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        factor = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.float(), factor)
        self.running_var.lerp_(variance.float(), factor)


class _WithActivation(SyncBatchNormAct, _SyncBatchNorm):
    pass


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradients[0])
