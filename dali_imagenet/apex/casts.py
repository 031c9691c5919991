"""apex.amp's decorators, which fix the type that a function computes in under autocast."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dali_imagenet.precision.half import cast_floats

Function = Callable[..., Any]

_DEVICE_TYPES = ("cpu", "cuda")


@contextmanager
def disable_casts() -> Iterator[None]:
    """Turn O1's casts off inside the block."""
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def half_function(fn: Function) -> Function:
    """Under O1, give a function its floating-point tensors in fp16.

    Args:
        fn: The function to decorate.
    """
    return _with_cast(fn, torch.float16)


def float_function(fn: Function) -> Function:
    """Under O1, run a function in fp32.

    Args:
        fn: The function to decorate.
    """
    return _with_cast(fn, torch.float32)


def promote_function(fn: Function) -> Function:
    """Under O1, give a function its floating-point tensors in the widest of their types.

    Args:
        fn: The function to decorate.
    """
    return _with_cast(fn, None)


def register_half_function(module: Any, name: str) -> None:
    """Apply `half_function` in place.

    Args:
        module: The module or class that holds the function.
        name: The function's name there.
    """
    setattr(module, name, half_function(getattr(module, name)))


def register_float_function(module: Any, name: str) -> None:
    """Apply `float_function` in place.

    Args:
        module: The module or class that holds the function.
        name: The function's name there.
    """
    setattr(module, name, float_function(getattr(module, name)))


def register_promote_function(module: Any, name: str) -> None:
    """Apply `promote_function` in place.

    Args:
        module: The module or class that holds the function.
        name: The function's name there.
    """
    setattr(module, name, promote_function(getattr(module, name)))


def _with_cast(function: Function, dtype: torch.dtype | None) -> Function:
    @wraps(function)
    def cast_and_call(*arguments: Any, **keywords: Any) -> Any:
        if not any(map(torch.is_autocast_enabled, _DEVICE_TYPES)):
            return function(*arguments, **keywords)
        given = (leaf.dtype for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor))
        chosen = dtype or reduce(
            torch.promote_types, (one for one in given if one.is_floating_point), torch.float16
        )
        arguments, keywords = cast_floats((arguments, keywords), chosen)
        with ExitStack() if dtype == torch.float16 else disable_casts():
            return function(*arguments, **keywords)

    return cast_and_call
