"""What the loaders and the trainer share on a GPU."""

import threading

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CAPTURE_LOCK = threading.Lock()
"""Held while a CUDA graph is captured, and by a loader's thread while it uses the GPU through torch."""


def upload(values: NDArray, device: torch.device) -> Tensor:
    """Through pinned memory, since a copy from pageable memory could make the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
