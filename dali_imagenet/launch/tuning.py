"""torch's switches between speed and repeatability."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def tune_for_speed(device: torch.device) -> None:
    """Let cuDNN time its algorithms, and use TF32, unless the results must repeat."""
    if device.type == "cuda":
        is_free = not torch.are_deterministic_algorithms_enabled()
        torch.backends.cudnn.benchmark = is_free
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_free


@contextmanager
def repeatable(wanted: bool) -> Iterator[None]:
    """Inside, torch takes deterministic kernels, and warns of any operation that has none."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
