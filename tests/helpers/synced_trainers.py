"""Small trainers whose gradient sync is chosen by command-line flags."""

import torch
from support import (
    tiny,
)

from dali_imagenet import Config, Trainer
from dali_imagenet.config.flags import parse_train_flags
from dali_imagenet.distributed.factory import make_sync
from dali_imagenet.distributed.world import World
from dali_imagenet.optim.registry import make_optimizer


def config_of(flags):
    return Config(**parse_train_flags(flags.split()))


def batch_of(rank, step):
    random = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(4, 3, 16, 16, generator=random), torch.randint(3, (4,), generator=random)


def trainer_with(flags, steps=19, factory=tiny, **options):
    torch.manual_seed(0)
    model, config = factory().to(memory_format=torch.channels_last), config_of(f"--lr 0.02 {flags}")
    batches = [batch_of(World.current().rank, step) for step in range(steps)]
    return Trainer(model, make_optimizer(config, model), batches, sync=make_sync(config), **options)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])
