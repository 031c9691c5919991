"""Replacements, in plain PyTorch, for the parts of NVIDIA apex that legacy training scripts import."""

from dali_imagenet.distributed.ddp import DistributedDataParallel
from dali_imagenet.precision import amp
from dali_imagenet.precision.fp16_optimizer import FP16_Optimizer
from dali_imagenet.precision.half import network_to_half

__all__ = ["DistributedDataParallel", "FP16_Optimizer", "amp", "network_to_half"]
