"""Which device a rank uses."""

import os
import socket
from pathlib import Path

import torch

from dali_imagenet.distributed.world import World
from dali_imagenet.utils.errors import UserError, first_line


def claim_device(requested: str, world: World) -> torch.device:
    device = _open_device(requested, world.local_rank)
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    check_claims(world.gather((socket.gethostname(), gpu)))
    return device


def check_claims(claims: list[tuple[str, str | None]]) -> None:
    """`claims` is each rank's (host, GPU). A UUID names a GPU whatever CUDA_VISIBLE_DEVICES calls it."""
    if len({gpu is None for _, gpu in claims}) > 1:
        rank, host = next((rank, host) for rank, (host, gpu) in enumerate(claims) if gpu is None)
        raise UserError(f"Rank {rank} on {host} has no GPU, but other ranks have. Give every rank one.")
    for rank, (host, gpu) in enumerate(claims):
        if gpu is not None and (first := claims.index((host, gpu))) != rank:
            gpus = len({other for other_host, other in claims if other_host == host})
            raise UserError(
                f"Ranks {first} and {rank} are on the same GPU of {host}. Start one rank for each GPU "
                f"(--nproc_per_node={gpus}), or use --device cpu."
            )


def machine_has_gpu() -> bool:
    """Whether there is one at all, asked without CUDA, which may be what is broken."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def _open_device(requested: str, local_rank: int) -> torch.device:
    if requested == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if machine_has_gpu():
            raise _cannot_open(
                "this build of torch has no CUDA" if not torch.version.cuda else "no device answers"
            )
        if requested == "cuda":
            raise UserError("--device cuda was given, but this machine has no visible GPU. Use --device cpu.")
        return torch.device("cpu")
    # With one visible GPU for each task, every rank's GPU is number 0. A real clash is caught by UUID.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    try:
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        raise _cannot_open(first_line(error)) from error
    return device


def _cannot_open(reason: str) -> UserError:
    return UserError(
        f"This machine has a GPU, but CUDA cannot open it: {reason}. Check nvidia-smi, CUDA_VISIBLE_DEVICES "
        f"and that the driver suits torch {torch.__version__}; or use --device cpu."
    )
