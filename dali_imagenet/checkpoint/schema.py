"""What this project's checkpoints and exports hold, and how those of earlier formats are brought up to date.

A checkpoint is a dict. Its description (`Description`) is all that using the model needs, and an export
has only that, in a JSON file beside the weights. Resuming also needs the rest. A file is migrated as it
is read, so no other module knows of earlier formats.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from dali_imagenet.checkpoint.hub_config import CONFIG, with_config
from dali_imagenet.checkpoint.layouts import DEIT, LIGHTNING, TIMM, TORCHVISION, Layout, recognize
from dali_imagenet.checkpoint.ranking import Best, Ranking
from dali_imagenet.utils.checkpoint import load_verified
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import write_atomic
from dali_imagenet.utils.unpickling import refusal, unpickle

FORMAT_VERSION = 3


ASSUMED_CLASSES = "classes_are_assumed"  # in the description of exported weights that named none
FIRST_NUMBER = "first_class_number"
THRESHOLDS, CLASS_SCORES, TUNED_ON = "thresholds", "class_scores", "tuned_on"  # of a model of tags
DEFAULT_THRESHOLD = 0.5
# The pixel rules of format 2, which had no settings for them. See `PixelRules`.
_UNCONVERTED_PIXELS = {"pixel_range": [0.0, 0.0], "transparency": "drop"}


class Description(TypedDict):
    arch: str
    settings: dict[str, Any]  # as in config.yaml
    classes: list[str]  # in label order
    left_out_classes: list[str]  # those beyond --train-class-num
    num_classes: int  # the model's outputs
    first_class_number: NotRequired[int]  # if a class map named the dataset's numbered classes
    size: NotRequired[dict[str, Any]]  # its parameters, and its MACs for one validation image
    thresholds: NotRequired[list[float]]  # only a model of tags has them: a probability for each class


class Format1(Description):
    format_version: int
    epoch: int  # the number that are finished
    step: int
    state_dict: dict[str, Any]  # in fp32
    state_dict_ema: NotRequired[dict[str, Any]]
    optimizer: dict[str, Any]
    precision: dict[str, Any]  # the loss scaler's state
    history: list[dict[str, Any]]  # the lines of metrics.jsonl
    best_prec1: NotRequired[float | None]


class Format2(Format1):
    progress: dict[str, Any] | None  # the position in an unfinished epoch
    ranks: dict[int, dict[str, Any]]  # each one's running sums, hooks' states, residuals and bucket plan
    global_batch: int | None
    data: dict[str, Any]  # what tells a changed dataset, by split
    run: str | None  # the same in all checkpoints of a run
    job: dict[str, Any] | None  # what tells a restart
    saved_at: float
    earlier: dict[str, Any] | None  # the log and the best accuracy of another script that began the run
    task: NotRequired[str]  # the class name of the user's own


class StoredSplit(TypedDict):
    """A row for each image of a run with --val-split. It holds no file names."""

    contents: torch.Tensor  # N x (length, hash) of its bytes; zeros if that is not known
    paths: torch.Tensor  # as from `path_hashes`
    is_held_out: torch.Tensor


class Format3(Format2):
    split: NotRequired[StoredSplit]
    best_since: NotRequired[int]  # how many epochs were validated on other images
    teacher: NotRequired[str]  # a digest of its weights
    objective: NotRequired[list[torch.Tensor]]  # the trained parameters of the user's loss or task
    # From the latest validation on images with tags, as are the thresholds:
    class_scores: NotRequired[list[dict[str, float | None]]]  # see `ClassScores.rows`
    class_scores_ema: NotRequired[list[dict[str, float | None]]]
    thresholds_ema: NotRequired[list[float]]
    tuned_on: NotRequired[StoredSplit]  # its images


DESCRIPTION_KEYS = Description.__required_keys__
FROM_VALIDATION = (THRESHOLDS, f"{THRESHOLDS}_ema", CLASS_SCORES, f"{CLASS_SCORES}_ema", TUNED_ON)
MODEL_KEYS = DESCRIPTION_KEYS | {THRESHOLDS}  # two exports that agree in these can share one description
_RESUME_KEYS = Format1.__required_keys__


def _from_format_1(saved: Format1) -> Format2:
    """It was saved only between epochs, and by a run that recorded nothing of its data or its job."""
    return {
        **saved,
        "progress": None,
        "ranks": {},
        "global_batch": None,
        "data": {},
        "run": None,
        "job": None,
        "saved_at": 0.0,
        "earlier": None,
    }


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """It had the paths of its held-out images, `held_out`, which --seed chose."""
    content = {key: value for key, value in saved.items() if key != "held_out"}
    settings = saved["settings"]
    if settings.get("modality", "image") == "image":
        content["settings"] = {"exif_rotate": False, **settings, **_UNCONVERTED_PIXELS}
    if settings.get("class_balance", "none") != "none" and "task" not in saved:
        content["settings"] = {"best_metric": "top1", **content["settings"]}  # which chose its best epoch
    if "task" not in saved:  # the running sums of its accuracies were in percent, and not counts
        content["ranks"] = {
            rank: {**state, "totals": _as_counts(state["totals"])} for rank, state in saved["ranks"].items()
        }
    if paths := saved.get("held_out"):
        content["settings"]["split_seed"] = settings["seed"]
        content["split"] = StoredSplit(
            contents=torch.zeros(len(paths), 2, dtype=torch.int64),
            paths=path_hashes(paths),
            is_held_out=torch.ones(len(paths), dtype=torch.bool),
        )
    return content


def _as_counts(totals: Mapping[str, float]) -> dict[str, float]:
    return {name: total / 100 if name in ("top1", "top5") else total for name, total in totals.items()}


def for_weights(key: str, is_ema: bool) -> str:
    """The key under which the plain or the EMA weights have their thresholds or their class scores."""
    return f"{key}_ema" if is_ema else key


def path_hashes(paths: Iterable[str]) -> torch.Tensor:
    hashes = np.fromiter((xxh3_64_intdigest(os.fsencode(path)) for path in paths), np.uint64)
    return torch.from_numpy(hashes.view(np.int64))


@dataclass(frozen=True)
class Checkpoint:
    """Model weights, and everything else that their file holds."""

    origin: str
    weights: dict[str, Any]
    content: dict[str, Any] = field(default_factory=dict)
    layout: Layout = field(default_factory=lambda: Layout({}))  # as its trainer saved it
    is_ema: bool = False
    head_width: int | None = None  # 0 for a backbone; None until `Architecture.inspect` has been asked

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
        if not self.is_described:
            return self.layout.classes
        return None if self.content.get(ASSUMED_CLASSES) else self.content["classes"]

    @property
    def is_multi_label(self) -> bool:
        """Whether each output is a tag of its own. One output alone is read as a binary classifier's."""
        return (THRESHOLDS in self.content or self.layout.is_multi_label) and self.head_width != 1

    @property
    def thresholds(self) -> list[float] | None:
        """Those that were tuned for `weights`, if any were."""
        return self.content.get(for_weights(THRESHOLDS, self.is_ema), self.layout.thresholds)

    @property
    def finished_epochs(self) -> int | None:
        """Some trainers save the number of the last epoch, counted from 0, and others how many there were."""
        epoch = self.content.get("epoch")
        # Lightning saves either, depending on the hook that saves.
        if not isinstance(epoch, int) or self.layout.writer == LIGHTNING:
            return None
        schedulers = [self.content.get(key) for key in ("scheduler", "lr_scheduler", "scheduler_state_dict")]
        is_ahead = any(
            isinstance(state, dict) and state.get("last_epoch") == epoch + 1 for state in schedulers
        )
        return epoch + (self.layout.writer in (TIMM, TORCHVISION, DEIT) or is_ahead)

    @property
    def best(self) -> Best | None:
        """Its run's best epoch, if that is the one that it was saved after."""
        if not self.is_resumable or self.content["progress"]:
            return None
        best = Ranking.of(self.settings).best(self.content["history"])
        return best if best and best.record is self.content["history"][-1] else None

    def with_ema_weights(self) -> "Checkpoint":
        if self.layout.ema_weights is None:
            advice = "" if self.layout.writer else " --ema-decay makes a run keep them."
            raise UserError(f"--use-ema: {self.origin} holds no EMA weights.{advice}")
        return replace(self, weights=self.layout.ema_weights, is_ema=True)

    @property
    def crop_size(self) -> int | None:
        """The input size that it records."""
        return self.settings.get("crop_size") or self.layout.validation.get("crop_size")

    @property
    def settings(self) -> dict[str, Any]:
        return self.content["settings"] if self.is_described else self.layout.settings


def read_checkpoint(path: Path, lazily: bool = False, origin: str = "") -> Checkpoint:
    """Open one of our checkpoints, another trainer's, a bare state dict or a safetensors file.

    With `lazily`, the tensors are memory-mapped, and neither read nor verified. Bare weights are described by
    the JSON file of their name, or else, unless `lazily`, by a config.json beside them.
    """
    content, unknown = unpickle(path, lazily=True) if lazily else load_verified(path)
    layout = recognize(content, path) if isinstance(content, dict) else None
    if unknown and not (layout and layout.weights):
        raise refusal(path, f"a pickled {unknown[0]}")
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint or a state dict.")
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dali-imagenet."
        )
    if layout is None:
        raise UserError(f"{path} holds no model weights: it has no 'state_dict' and is not one itself.")
    if content.keys() >= _RESUME_KEYS:
        content = {**_from_format_1(cast(Format1, content)), **content}
        content = _from_format_2(content) if version < 3 else content
    elif layout.weights.keys() == content.keys():
        content = _read_description(path)
        if not (content or lazily or layout.writer):
            layout = with_config(layout, path.with_name(CONFIG), origin or str(path))
    return Checkpoint(origin or str(path), layout.weights, content, layout, layout.is_ema)


def write_description(path: Path, description: Mapping[str, Any], files: Sequence[Path]) -> Path:
    """Write the JSON file that describes the exported `files`, which differ only in their extension.

    It holds their checksums, so that it is never applied to other weights.
    """
    checksums = {file.suffix: _file_checksum(file) for file in files}
    # An earlier export of the same model may have left weights in the other format.
    for suffix in {".pth", ".safetensors"} - checksums.keys():
        other = path.with_suffix(suffix)
        earlier = _read_description(other)
        if all(earlier.get(key) == description.get(key) for key in MODEL_KEYS):
            checksums[suffix] = _file_checksum(other)
    content = {"export_version": 1, **description, "checksums": checksums}
    write_atomic(path, json.dumps(content, indent=1) + "\n")
    return path


def _read_description(weights: Path) -> dict[str, Any]:
    """The JSON description beside `weights`; empty if there is none, or if it describes other weights."""
    try:
        description = json.loads(weights.with_suffix(".json").read_bytes())
        matches = _file_checksum(weights) in description["checksums"].values()
        keys = DESCRIPTION_KEYS | ({ASSUMED_CLASSES, FIRST_NUMBER, THRESHOLDS} & description.keys())
        return {key: description[key] for key in keys} if matches else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _file_checksum(path: Path) -> str:
    return xxh3_64_hexdigest(path.read_bytes())
