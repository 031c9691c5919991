"""Triton kernels that process a whole batch at once. Only this module can be imported without Triton."""

import logging
from functools import cache

import torch

from dali_imagenet.utils.device import CAPTURE_LOCK
from dali_imagenet.utils.errors import first_line
from dali_imagenet.utils.installing import has_triton

log = logging.getLogger(__name__)


@cache
def can_launch(device: torch.device) -> bool:
    """Whether Triton works: it can fail without a C compiler, or on an old GPU. This causes no sync."""
    if device.type != "cuda" or not has_triton():
        return False
    try:
        from dali_imagenet.pipelines.kernels.common import launch_empty_kernel

        with CAPTURE_LOCK.exclusive(), torch.cuda.device(device):
            launch_empty_kernel()
    except Exception as error:  # Triton, gcc and the driver each raise their own exception types
        log.warning("Triton cannot run here (%s), so the loaders take slower kernels.", first_line(error))
        return False
    return True
