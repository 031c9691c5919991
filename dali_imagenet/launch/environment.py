"""What a launcher tells its ranks."""

import os
from dataclasses import dataclass

from dali_imagenet.utils.errors import UserError


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def is_launched() -> bool:
    return "WORLD_SIZE" in os.environ


def read_placement(local_rank_flag: int | None = None) -> Placement:
    """From the variables of torchrun and torch.distributed.launch."""
    if not is_launched() or _number("WORLD_SIZE") == 1:
        return Placement()
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise UserError(f"WORLD_SIZE is set, but not {', '.join(missing)}. Start the ranks with torchrun.")
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    if rank >= world_size:
        raise UserError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {world_size}.")
    if "LOCAL_RANK" in os.environ:
        return Placement(rank, world_size, _number("LOCAL_RANK"))
    return Placement(rank, world_size, rank if local_rank_flag is None else local_rank_flag)


def _number(name: str) -> int:
    if not os.environ[name].isdecimal():
        raise UserError(f"{name} must be a whole number, not {os.environ[name]!r}.")
    return int(os.environ[name])
