"""Checkpoint files: atomic writing, and reading that runs no code from the file."""

import io
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike, explaining_os_errors, write_whole

FORMAT_VERSION = 1
LATEST = "checkpoint.pth.tar"
BEST = "model_best.pth.tar"
_OUR_KEYS = {
    *("format_version", "arch", "settings", "classes", "left_out_classes", "num_classes"),
    *("epoch", "step", "state_dict", "optimizer", "precision", "history"),
}


def save_checkpoint(
    state: Mapping[str, Any], is_best: bool = False, checkpoint: PathLike = ".", filename: str = LATEST
) -> Path:
    """Save `state` in the folder `checkpoint`, and as model_best.pth.tar too if `is_best`."""
    import torch

    buffer = io.BytesIO()
    torch.save(state, buffer)
    folder = Path(checkpoint)
    # Best first: killed in between, a run repeats the epoch instead of citing a best it never saved.
    for name in [BEST, filename] if is_best else [filename]:
        write_whole(folder / name, buffer.getbuffer())
    return folder / filename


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
    def classes(self) -> list[str] | None:
        return self.content.get("classes") if self.is_ours else None

    @property
    def settings(self) -> dict[str, Any]:
        if self.is_ours:
            return self.content.get("settings", {})
        arch = self.content.get("arch")
        return {"arch": arch} if isinstance(arch, str) else {}


def read_checkpoint(path: Path) -> Checkpoint:
    """Open one of our checkpoints, another script's, a bare state dict or a safetensors file."""
    import torch

    content = _load(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint or a state dict.")
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dali-imagenet."
        )
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(key), dict):
            return Checkpoint(str(path), dict(content[key]), content)
    if not content or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise UserError(f"{path} holds no model weights: it has no 'state_dict' and is not one itself.")
    return Checkpoint(str(path), dict(content))


class _ApexLossScaler:
    """Receives the fields of a pickled apex loss scaler, so that such files open without apex."""


_APEX_SCALERS = (
    "apex.fp16_utils.loss_scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.DynamicLossScaler",
    "apex.amp.scaler.LossScaler",
)


def _load(path: Path) -> object:
    import safetensors.torch
    import torch

    with explaining_os_errors(f"read {path}"):
        path.open("rb").close()
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([(_ApexLossScaler, name) for name in _APEX_SCALERS]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damaged bytes surface as almost any exception type
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise UserError(
                f"{path} contains a pickled {refused[1]}, and loading that could run code. "
                "Save the model's state_dict() alone and use that file."
            ) from error
        raise UserError(f"{path} is damaged, or is not a checkpoint. Use another copy.") from error
