"""Optimizers and learning-rate schedules."""

from typing import TYPE_CHECKING

from dali_imagenet.optim.registry import register_optimizer, register_schedule
from dali_imagenet.utils.plugins import lazy_exports

if TYPE_CHECKING:
    from dali_imagenet.optim.lars_lamb import Lamb, Lars

__all__ = ["Lamb", "Lars", "register_optimizer", "register_schedule"]

__getattr__, __dir__ = lazy_exports(
    __name__, Lamb="dali_imagenet.optim.lars_lamb", Lars="dali_imagenet.optim.lars_lamb"
)
