"""Joining the other ranks."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from dali_imagenet.launch.environment import Placement
from dali_imagenet.parallel.world import World
from dali_imagenet.utils.errors import UserError

# While setting up, ranks wait for rank 0 to index the data or download weights, however long that takes.
# If it dies instead, its closed connection ends the wait.
_SETUP_PATIENCE = timedelta(days=7)


@contextmanager
def joined(placement: Placement, may_use_gpu: bool) -> Iterator[World]:
    """Join the process group, or use the one that exists. CUDA tensors go by NCCL, the rest by gloo."""
    is_ours = placement.world_size > 1 and not dist.is_initialized()
    if is_ours:
        # NCCL connects at its first collective, so devices can be checked through gloo before then.
        backend = "cpu:gloo,cuda:nccl" if may_use_gpu and torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, rank=placement.rank, world_size=placement.world_size)
    if not dist.is_initialized():
        yield World()
        return
    setup_group = dist.new_group(backend="gloo", timeout=_SETUP_PATIENCE)
    world = World(dist.get_rank(), dist.get_world_size(), placement.local_rank, setup_group)
    yield world
    # Not after a failure: leaving in good order would wait for peers that are waiting for this rank.
    world.barrier()
    dist.destroy_process_group(None if is_ours else setup_group)


def check_rank_counts(in_all: int | None, on_each_node: int | None, world: World) -> None:
    on_this_node = world.gather(socket.gethostname()).count(socket.gethostname())
    if in_all not in (None, world.size):
        raise UserError(f"--nworkers is {in_all}, but the launcher started {world.size} rank(s).")
    if on_each_node not in (None, on_this_node):
        raise UserError(
            f"--nwpernode is {on_each_node}, but the launcher started {on_this_node} on this node."
        )
