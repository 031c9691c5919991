"""apex.parallel: averaging gradients, and BatchNorm over several ranks."""

import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp

from dali_imagenet.apex.parallel.LARC import LARC
from dali_imagenet.distributed.ddp import DistributedDataParallel, Reducer
from dali_imagenet.distributed.sync_bn import SyncBatchNorm, refuse_channel_last, with_sync_batch_norm
from dali_imagenet.utils.errors import UserError

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]


def convert_syncbn_model(
    module: nn.Module, process_group: dist.ProcessGroup | None = None, channel_last: bool = False
) -> nn.Module:
    """Return the model with every BatchNorm layer synchronized. Its parameters and keys stay the same.

    Args:
        module: The model.
        process_group: The ranks that share their statistics; by default, all.
        channel_last: Refused. The memory format `torch.channels_last` needs no argument.
    """
    refuse_channel_last(channel_last)
    return with_sync_batch_norm(module, process_group)


def create_syncbn_process_group(group_size: int) -> dist.ProcessGroup | None:
    """Divide the ranks into groups of neighbours, and return this rank's. Call it on every rank.

    Args:
        group_size: The number of ranks in a group. 0 means all of them.
    """
    if group_size == 0:
        return None
    if group_size < 0 or dist.get_world_size() % group_size:
        raise UserError(f"{dist.get_world_size()} ranks cannot be divided into groups of {group_size}.")
    return dist.new_subgroups(group_size)[0]
