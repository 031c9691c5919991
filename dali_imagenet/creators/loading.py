"""A replica's share of the creators' datasets."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from dali_imagenet.distributed.world import World
from dali_imagenet.raysgd.creators import Creators
from dali_imagenet.utils.errors import UserError


def make_loaders(
    creators: Creators, batch_size: int, shuffles: bool, world: World
) -> tuple[DataLoader, DataLoader | None]:
    for has_its_turn in (world.local_rank == 0, world.local_rank > 0):  # so that a node downloads once
        if has_its_turn:
            train, val = creators.datasets()
        world.barrier()
    options = dict(creators.dataloader_config)
    shuffles = options.pop("shuffle", shuffles)
    is_stream = isinstance(train, IterableDataset) or isinstance(val, IterableDataset)
    if "sampler" not in options and not is_stream:
        options["sampler"] = DistributedSampler(train, world.size, world.rank, shuffles)
    elif world.size > 1:
        raise UserError("Several replicas need datasets that can be indexed, and no sampler of your own.")
    training = DataLoader(train, batch_size, **options)
    if val is None:
        return training, None
    each_once = None if isinstance(val, IterableDataset) else range(world.rank, len(val), world.size)
    options.update(sampler=each_once, drop_last=False)
    return training, DataLoader(val, batch_size, **options)


def own_samples(loader: Any) -> int:
    return len(loader.sampler if hasattr(loader.sampler, "__len__") else loader.dataset)
