"""Checkpoint files: atomic writing, and reading that runs no code from the file."""

import json
import pickle
import re
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike, atomic_write, explain_os_errors, retry, write_atomic
from dali_imagenet.utils.run_files import BEST, LATEST

FORMAT_VERSION = 2
# With these, a file of format 1 is one of format 2.
_ADDED_IN_FORMAT_2: dict[str, Any] = {
    **{"progress": None, "ranks": {}, "global_batch": None, "data": {}},
    **{"run": None, "job": None, "saved_at": 0.0, "earlier": None},
}
_OUR_KEYS = {
    *("format_version", "arch", "settings", "classes", "left_out_classes", "num_classes"),
    *("epoch", "step", "state_dict", "optimizer", "precision", "history"),
}

DESCRIPTION_KEYS = {"arch", "settings", "classes", "left_out_classes", "num_classes"}


def save_checkpoint(
    state: Mapping[str, Any], is_best: bool = False, checkpoint: PathLike = ".", filename: str = LATEST
) -> Path:
    """Save `state` in the folder `checkpoint`, and as model_best.pth.tar too if `is_best`."""
    folder = Path(checkpoint)
    # Best first: killed in between, a run repeats the epoch instead of citing a best it never saved.
    for name in [BEST, filename] if is_best else [filename]:
        with atomic_write(folder / name) as scratch:
            dump(state, scratch)
    return folder / filename


def dump(state: Mapping[str, Any], path: Path) -> None:
    """`torch.save`, but a full disk is the OSError that it should be."""
    import torch

    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def copy_atomic(source: Path, target: Path) -> None:
    with atomic_write(target) as scratch:
        retry(lambda: shutil.copyfile(source, scratch))


@dataclass(frozen=True)
class Checkpoint:
    """Weights, and whatever else came with them."""

    origin: str
    weights: dict[str, Any]
    content: dict[str, Any] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        """Whether it has all that resuming needs."""
        return self.content.keys() >= _OUR_KEYS

    @property
    def is_described(self) -> bool:
        """Whether it knows its classes and preprocessing, as exported weights do too."""
        return self.content.keys() >= DESCRIPTION_KEYS

    @property
    def classes(self) -> list[str] | None:
        return self.content["classes"] if self.is_described else None

    def with_ema_weights(self) -> "Checkpoint":
        if not isinstance(self.content.get("state_dict_ema"), dict):
            raise UserError(
                f"--use-ema: {self.origin} holds no moving average. --ema-decay makes a run keep one."
            )
        return replace(self, weights=dict(self.content["state_dict_ema"]))

    @property
    def settings(self) -> dict[str, Any]:
        if self.is_described:
            return self.content["settings"]
        arch = self.content.get("arch")
        return {"arch": arch} if isinstance(arch, str) else {}


def read_checkpoint(path: Path, lazily: bool = False) -> Checkpoint:
    """Open one of our checkpoints, another script's, a bare state dict or a safetensors file.

    `lazily` is for a quick look: the tensors are then neither read nor checked.
    """
    import torch

    content = load_safely(path, lazily=True) if lazily else load_checkpoint(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint or a state dict.")
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dali-imagenet."
        )
    if content.keys() >= _OUR_KEYS:
        content = {**_ADDED_IN_FORMAT_2, **content}
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(key), dict):
            return Checkpoint(str(path), dict(content[key]), content)
    if not content or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise UserError(f"{path} holds no model weights: it has no 'state_dict' and is not one itself.")
    return Checkpoint(str(path), dict(content), read_description(path))


def load_checkpoint(path: PathLike) -> Any:
    """What `torch.load` would give, on the host and without apex: a pickled loss scaler becomes a dict."""
    content = load_safely(Path(path))
    if isinstance(content, dict) and "format_version" in content:
        _check_sums(Path(path))
    return content


def is_intact(path: Path) -> bool:
    try:
        _check_sums(path)
    except DamagedFileError:
        return False
    return True


def _check_sums(path: Path) -> None:
    """torch writes a checksum for every tensor, and never reads it."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    if member.CRC:  # writing them can be switched off
                        archive.read(member)
    except Exception as error:  # damaged bytes surface as almost any exception type
        raise DamagedFileError(path) from error


def write_description(path: Path, description: Mapping[str, Any], files: Sequence[Path]) -> Path:
    """The files share their name but for the ending. Checksums tie the description to them."""
    checksums = {file.suffix: _checksum(file) for file in files}
    for ending in {".pth", ".safetensors"} - checksums.keys():  # an earlier export may have left the other
        if all(
            read_description(other := path.with_suffix(ending)).get(key) == description[key]
            for key in DESCRIPTION_KEYS
        ):
            checksums[ending] = _checksum(other)
    write_atomic(
        path, json.dumps({"export_version": 1, **description, "checksums": checksums}, indent=1) + "\n"
    )
    return path


def read_description(weights: Path) -> dict[str, Any]:
    """Empty if there is none, or it is that of other weights."""
    try:
        description = json.loads(weights.with_suffix(".json").read_bytes())
        is_theirs = _checksum(weights) in description["checksums"].values()
        return {key: description[key] for key in DESCRIPTION_KEYS} if is_theirs else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _checksum(path: Path) -> str:
    return xxh3_64_hexdigest(path.read_bytes())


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

    with explain_os_errors(f"read {path}"), path.open("rb") as file:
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
