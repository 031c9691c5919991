"""Triton kernels that take a whole batch at once. This module alone can be imported without Triton."""

import logging
from functools import cache
from importlib.util import find_spec

import torch

from dali_imagenet.utils.device import CAPTURE_LOCK
from dali_imagenet.utils.errors import first_line

log = logging.getLogger(__name__)


def has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def can_launch(device: torch.device) -> bool:
    """Triton may be installed and still fail, for want of a C compiler or on an old GPU. No value is read."""
    if device.type != "cuda" or not has_triton():
        return False
    try:
        from dali_imagenet.pipelines.kernels.common import launch_empty_kernel

        with CAPTURE_LOCK, torch.cuda.device(device):
            launch_empty_kernel()
    except Exception as error:  # its compiler, gcc and the driver each have their own
        log.warning("Triton cannot run here (%s), so the loaders take slower kernels.", first_line(error))
        return False
    return True
