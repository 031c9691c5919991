"""How the loaders' hot loops are compiled. Numba does it on first use, so installing needs no compiler."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"contract", "nnan", "nsz"}, "error_model": "numpy"}
_NOT_FROM_PYTHON = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _OptionalCache(FunctionCache):
    """Numba's own cache raises an error if its disk is full or a file is damaged. This one compiles anew."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba would first import all that it can compile, which takes most of a second.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # damaged bytes surface as almost any exception type
            with suppress(OSError):
                self.flush()  # saving reads the index, so a damaged one would stay for good
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


def compiled(function: Callable[..., Any]) -> Any:
    """Numba's cache notices changes to a function's own file only, so call no compiled code of another."""
    dispatcher = njit(**_OPTIONS)(function)
    with suppress(RuntimeError, OSError):  # there is no writable place for the cache
        dispatcher._cache = _OptionalCache(function)  # as `cache=True` would, with Numba's own class
    return dispatcher


def internal(function: Callable[..., Any]) -> Any:
    """For a function that only compiled code calls. It compiles faster, and Python must never call it."""
    return njit(**_OPTIONS, **_NOT_FROM_PYTHON)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Like `internal`, for one that makes no array. Counting references would cost more than its work."""
    return njit(forceinline=True, _nrt=False, **_OPTIONS, **_NOT_FROM_PYTHON)(function)
