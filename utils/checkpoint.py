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
# Adding these defaults turns a checkpoint of format 1 into one of format 2.
_ADDED_IN_FORMAT_2: dict[str, Any] = {
    "progress": None,
    "ranks": {},
    "global_batch": None,
    "data": {},
    "run": None,
    "job": None,
    "saved_at": 0.0,
    "earlier": None,
}

DESCRIPTION_KEYS = {"arch", "settings", "classes", "left_out_classes", "num_classes"}
_RESUME_KEYS = DESCRIPTION_KEYS | {
    "format_version",
    "epoch",
    "step",
    "state_dict",
    "optimizer",
    "precision",
    "history",
}


def save_checkpoint(
    state: Mapping[str, Any], is_best: bool = False, checkpoint: PathLike = ".", filename: str = LATEST
) -> Path:
    """Save a checkpoint atomically: a crash never leaves a partly written file under its name.

    Args:
        state: What to save with `torch.save`.
        is_best: Also save it as model_best.pth.tar.
        checkpoint: The folder to save in. It is created if it is missing.
        filename: The file's name in that folder.

    Returns:
        The path of `filename`.
    """
    folder = Path(checkpoint)
    # The best is saved first. A run killed in between repeats the epoch, so its best is never missing.
    for name in [BEST, filename] if is_best else [filename]:
        with atomic_write(folder / name) as temporary:
            dump(state, temporary)
    return folder / filename


def load_checkpoint(path: PathLike) -> Any:
    """Load a checkpoint like `torch.load`, but without apex and without running code from the file.

    Args:
        path: A file written by `torch.save`, or a safetensors file.

    Returns:
        The saved object, with its tensors on the CPU. A pickled apex loss scaler or
        `argparse.Namespace` becomes a dict.

    Raises:
        UserError: The file is missing or damaged, or holds an object whose loading could run code.
    """
    content = _load_safely(Path(path))
    if isinstance(content, dict) and "format_version" in content:
        _verify_checksums(Path(path))
    return content


def dump(state: Mapping[str, Any], path: Path) -> None:
    """Like `torch.save`, but a full disk raises OSError instead of RuntimeError."""
    import torch

    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise error from None


def copy_atomic(source: Path, target: Path) -> None:
    with atomic_write(target) as temporary:
        retry(lambda: shutil.copyfile(source, temporary))


class DamagedFileError(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged, or is not a checkpoint. Use another copy.")


@dataclass(frozen=True)
class Checkpoint:
    """Model weights, and everything else that their file holds."""

    origin: str
    weights: dict[str, Any]
    content: dict[str, Any] = field(default_factory=dict)

    @property
    def is_resumable(self) -> bool:
        """Whether it has all that resuming needs."""
        return self.content.keys() >= _RESUME_KEYS

    @property
    def is_described(self) -> bool:
        """Whether it records its classes and preprocessing. Exported weights do too."""
        return self.content.keys() >= DESCRIPTION_KEYS

    @property
    def classes(self) -> list[str] | None:
        return self.content["classes"] if self.is_described else None

    def with_ema_weights(self) -> "Checkpoint":
        if not isinstance(self.content.get("state_dict_ema"), dict):
            raise UserError(
                f"--use-ema: {self.origin} holds no EMA weights. --ema-decay makes a run keep them."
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

    With `lazily`, the tensors are memory-mapped, and neither read nor verified.
    """
    import torch

    content = _load_safely(path, lazily=True) if lazily else load_checkpoint(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint or a state dict.")
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dali-imagenet."
        )
    if content.keys() >= _RESUME_KEYS:
        content = {**_ADDED_IN_FORMAT_2, **content}
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(key), dict):
            return Checkpoint(str(path), dict(content[key]), content)
    if not content or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise UserError(f"{path} holds no model weights: it has no 'state_dict' and is not one itself.")
    return Checkpoint(str(path), dict(content), _read_description(path))


def is_intact(path: Path) -> bool:
    try:
        _verify_checksums(path)
    except DamagedFileError:
        return False
    return True


def write_description(path: Path, description: Mapping[str, Any], files: Sequence[Path]) -> Path:
    """Write the JSON file that describes the exported `files`, which differ only in their extension.

    It holds their checksums, so that it is never applied to other weights.
    """
    checksums = {file.suffix: _file_checksum(file) for file in files}
    # An earlier export of the same model may have left weights in the other format.
    for suffix in {".pth", ".safetensors"} - checksums.keys():
        other = path.with_suffix(suffix)
        if all(_read_description(other).get(key) == description[key] for key in DESCRIPTION_KEYS):
            checksums[suffix] = _file_checksum(other)
    content = {"export_version": 1, **description, "checksums": checksums}
    write_atomic(path, json.dumps(content, indent=1) + "\n")
    return path


def _verify_checksums(path: Path) -> None:
    """torch writes a checksum for every tensor, but does not verify it when loading."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    if member.CRC:  # torch can be told to write no checksums
                        archive.read(member)
    except Exception as error:  # damaged bytes surface as almost any exception type
        raise DamagedFileError(path) from error


def _read_description(weights: Path) -> dict[str, Any]:
    """The JSON description beside `weights`; empty if there is none, or if it describes other weights."""
    try:
        description = json.loads(weights.with_suffix(".json").read_bytes())
        matches = _file_checksum(weights) in description["checksums"].values()
        return {key: description[key] for key in DESCRIPTION_KEYS} if matches else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _file_checksum(path: Path) -> str:
    return xxh3_64_hexdigest(path.read_bytes())


class _Fields:
    """Receives the attributes of a pickled object, such as apex's loss scaler, in place of its class."""


class _NumpyType:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # its byte order


def _numpy_scalar(kind: _NumpyType, content: bytes | str) -> Any:
    """NumPy's own unpickler would also rebuild Python objects, which `frombuffer` refuses."""
    return np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, kind.code).item()


_SAFE_GLOBALS: dict[str, Any] = {
    "apex.fp16_utils.loss_scaler.LossScaler": _Fields,
    "apex.fp16_utils.loss_scaler.DynamicLossScaler": _Fields,
    "apex.amp.scaler.LossScaler": _Fields,
    "argparse.Namespace": _Fields,
    "numpy.dtype": _NumpyType,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


def _load_safely(path: Path, lazily: bool = False) -> Any:
    """Load to the CPU. `lazily` memory-maps the tensors instead of reading them."""
    import safetensors.torch
    import torch

    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        magic = file.read(9)
    try:
        if magic[8:] == b"{" and not magic.startswith((b"PK", b"\x80\x02")):
            return safetensors.torch.load_file(path)
        safe_globals: list[Any] = [(replacement, name) for name, replacement in _SAFE_GLOBALS.items()]
        is_zip = magic.startswith(b"PK")
        with torch.serialization.safe_globals(safe_globals):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily and is_zip)
        return _objects_to_dicts(content)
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


def _objects_to_dicts(value: Any) -> Any:
    if isinstance(value, _Fields):
        return _objects_to_dicts(vars(value))
    if isinstance(value, dict):  # in place, because a state dict has attributes that a copy would lose
        for key, item in value.items():
            value[key] = _objects_to_dicts(item)
    return [_objects_to_dicts(item) for item in value] if isinstance(value, list) else value
