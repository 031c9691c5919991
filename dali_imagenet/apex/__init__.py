"""Replacements, in plain PyTorch, for the parts of NVIDIA apex that training scripts import."""

from dali_imagenet.apex import amp, fp16_utils, multi_tensor_apply, normalization, optimizers, parallel
from dali_imagenet.distributed.ddp import DistributedDataParallel
from dali_imagenet.precision.fp16_optimizer import FP16_Optimizer
from dali_imagenet.precision.half import network_to_half

__all__ = [
    "DistributedDataParallel",
    "FP16_Optimizer",
    "amp",
    "fp16_utils",
    "multi_tensor_apply",
    "network_to_half",
    "normalization",
    "optimizers",
    "parallel",
]
