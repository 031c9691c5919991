"""Small helpers that every other layer may use. Importing them does not import torch."""

from dali_imagenet.utils.checkpoint import load_checkpoint, save_checkpoint
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.logger import Logger
from dali_imagenet.utils.meters import AverageMeter, accuracy
from dali_imagenet.utils.schedules import adjust_learning_rate

__all__ = [
    "AverageMeter",
    "Logger",
    "UserError",
    "accuracy",
    "adjust_learning_rate",
    "load_checkpoint",
    "save_checkpoint",
]
