"""Reading torch's files without running code from them. Known classes become plain values."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explaining_os_errors


class DamagedFileError(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged, or is not a checkpoint. Use another copy.")


class _Fields:
    """Receives the attributes of a pickled object, such as apex's loss scaler, in place of its class."""


class _NumpyType:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # its byte order


def _numpy_scalar(kind: _NumpyType, content: bytes | str) -> Any:
    """NumPy's own function would also rebuild objects. `frombuffer` refuses those."""
    return np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, kind.code).item()


_KNOWN: dict[str, Any] = {
    "apex.fp16_utils.loss_scaler.LossScaler": _Fields,
    "apex.fp16_utils.loss_scaler.DynamicLossScaler": _Fields,
    "apex.amp.scaler.LossScaler": _Fields,
    "argparse.Namespace": _Fields,
    "numpy.dtype": _NumpyType,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


def load_safely(path: Path, lazily: bool = False) -> Any:
    """Tensors come to the host. `lazily` maps the file instead of reading them, for a look at the rest."""
    import safetensors.torch
    import torch

    with explaining_os_errors(f"read {path}"), path.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] == b"{" and not start.startswith((b"PK", b"\x80\x02")):
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in _KNOWN.items()]):
            is_zip = start.startswith(b"PK")
            return _plain(torch.load(path, map_location="cpu", weights_only=True, mmap=lazily and is_zip))
    except MemoryError:
        raise
    except Exception as error:  # damaged bytes surface as almost any exception type
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise UserError(
                f"{path} contains a pickled {refused[1]}, and loading that could run code. "
                "Save the model's state_dict() alone and use that file."
            ) from error
        raise DamagedFileError(path) from error


def _plain(value: Any) -> Any:
    if isinstance(value, _Fields):
        return _plain(vars(value))
    if isinstance(value, dict):  # in place: a state dict carries attributes
        for key, item in value.items():
            value[key] = _plain(item)
    return [_plain(item) for item in value] if isinstance(value, list) else value
