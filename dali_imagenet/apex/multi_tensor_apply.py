"""apex.multi_tensor_apply, as in an apex that was built without its CUDA extensions."""

from typing import Any, NoReturn

from dali_imagenet.utils.errors import UserError

__all__ = ["multi_tensor_applier"]


class _Unavailable:
    """Scripts import it, and ask `available` before they call it."""

    available = False

    def __call__(self, *_: Any) -> NoReturn:
        raise UserError("multi_tensor_applier needs apex's own kernels. Use torch's _foreach_ functions.")


multi_tensor_applier = _Unavailable()
