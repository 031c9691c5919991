"""BatchNorm over the batches of all ranks. This adds a CPU version to torch's GPU-only SyncBatchNorm."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dali_imagenet.utils.errors import UserError


def with_sync_batch_norm(model: nn.Module, process_group: dist.ProcessGroup | None = None) -> nn.Module:
    """Convert all BatchNorm layers, including timm's with an activation. State dict keys do not change."""
    from timm.layers import SyncBatchNormAct, convert_sync_batchnorm

    model = convert_sync_batchnorm(model, process_group)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.__class__ = _WithActivation if isinstance(module, SyncBatchNormAct) else SyncBatchNorm
    return model


def refuse_channel_last(channel_last: bool) -> None:
    if channel_last:
        raise UserError("channel_last is not supported. Give N x C x H x W tensors, in any memory format.")


class SyncBatchNorm(nn.SyncBatchNorm):
    """BatchNorm with the statistics of all ranks' batches, on CPUs too.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The share of each batch in the running statistics.
        affine: Learn a weight and a bias.
        track_running_stats: Keep running statistics for evaluation.
        process_group: The ranks that share their statistics; by default, all.
        channel_last: Refused. The memory format `torch.channels_last` needs no argument.
        fuse_relu: Refused.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        refuse_channel_last(channel_last)
        if fuse_relu:
            raise UserError("fuse_relu is not supported. Put a ReLU after the layer.")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or not self.training or not dist.is_initialized():
            return super().forward(input)
        values = input.movedim(1, -1).double()  # float64, since the variance comes from a sum of squares
        rows = values.reshape(-1, self.num_features)
        local = torch.stack([rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))])
        total, squares, count = _SumOverRanks.apply(local, self.process_group)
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
        self.running_mean.lerp_(mean.to(self.running_mean), factor)
        self.running_var.lerp_(variance.to(self.running_var), factor)


_SyncBatchNorm = SyncBatchNorm  # the name in models that `torch.save` has pickled


class _WithActivation(SyncBatchNorm):
    """Takes the place of timm's SyncBatchNormAct."""

    drop: nn.Module
    act: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(input)))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        context.group = group
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.forward(context, gradients[0], context.group), None
