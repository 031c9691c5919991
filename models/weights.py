"""Loading saved weights into a model, whichever wrappers they were saved from."""

import logging
import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dali_imagenet.models.network import network_key
from dali_imagenet.utils.checkpoint import Checkpoint
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]

_WRAPPERS_ANYWHERE = ("module", "_orig_mod")  # DataParallel and DistributedDataParallel; torch.compile
_WRAPPERS_IN_FRONT = ("1.", "network.")  # network_to_half; FP16Model
_HEAD_WEIGHT = re.compile(r"(^|\.)(fc|head|classifier)(\.\d+)?\.weight$")


class ClassCountMismatchError(UserError):
    """The weights fit the model, except for the head's number of classes."""


class Head(NamedTuple):
    """What to keep of a saved head whose classes are known."""

    keys: list[str]  # the tensors that have a row for each class
    rows: list[int]  # the saved row of each of the run's classes; empty for a new head


def head_width(weights: Weights) -> int | None:
    """The rows of a classifier's last layer, found by name if possible: safetensors reorders the keys."""
    shapes = {str(key): shape for key, value in weights.items() if (shape := _shape(value))}
    named = [shape for key, shape in shapes.items() if len(shape) > 1 and _HEAD_WEIGHT.search(key)]
    return (named or list(shapes.values()))[-1][0] if shapes else None


def load_weights(
    model: nn.Module,
    source: Checkpoint,
    arch: str,
    num_classes: int,
    *,
    may_replace_head: bool,
    head: Head | None = None,
) -> None:
    """Load every tensor, or change nothing and raise an error that says what does not fit."""
    wanted = model.state_dict()
    weights = with_model_keys(source.weights, wanted)
    if (
        head
        and head.keys
        and all(key in weights and weights[key].shape[1:] == wanted[key].shape[1:] for key in head.keys)
    ):
        weights = _with_head(weights, wanted, head, source.origin)
    # BatchNorm had no step counter before torch 0.4.1.
    missing = [key for key in wanted if key not in weights and not key.endswith("num_batches_tracked")]
    extra = [key for key in weights if key not in wanted]
    mismatched = [key for key in weights if key in wanted and _shape(weights[key]) != _shape(wanted[key])]

    saved_classes = None if missing or extra else _saved_class_count(mismatched, weights, wanted, num_classes)
    if saved_classes and not may_replace_head:
        raise ClassCountMismatchError(
            f"The head of {source.origin} has {saved_classes} classes, "
            f"which does not fit this run's {num_classes}."
        )
    if saved_classes:
        _log_replaced_head(saved_classes, source.origin, num_classes)
        weights = {key: tensor for key, tensor in weights.items() if key not in mismatched}
    elif missing or extra or mismatched:
        shapes = [f"{key} ({_shape(weights[key])}, not {_shape(wanted[key])})" for key in mismatched]
        kinds = {"it lacks": missing, "it has no place for": extra, "wrong shape": shapes}
        problems = "; ".join(f"{kind}: {first_few(keys, 2)}" for kind, keys in kinds.items() if keys)
        saved_arch = source.settings.get("arch", arch)
        advice = (
            f"It was saved from {saved_arch}: use -a {saved_arch}." if saved_arch != arch else "Check -a."
        )
        raise UserError(f"{source.origin} does not fit the model {arch} ({problems}). {advice}")
    model.load_state_dict({**wanted, **weights})


def with_model_keys(weights: Weights, wanted: Weights) -> Weights:
    """Rename the saved keys, in the way that matches the most keys of the model."""
    keys = [str(key) for key in weights]
    candidates = [
        keys,
        [".".join(part for part in key.split(".") if part not in _WRAPPERS_ANYWHERE) for key in keys],
    ]
    for prefix in _WRAPPERS_IN_FRONT:
        if all(key.startswith(prefix) for key in candidates[-1]):
            candidates.append([key.removeprefix(prefix) for key in candidates[-1]])
    candidates.append([network_key(key) for key in candidates[-1]])
    best = max(candidates, key=lambda candidate: len(wanted.keys() & set(candidate)))
    return dict(zip(best, weights.values(), strict=True))


def _with_head(weights: Weights, wanted: Weights, head: Head, origin: str) -> Weights:
    """Keep the saved rows that `head` names, and take the other rows from the model's own head."""
    saved_classes, num_classes = len(weights[head.keys[-1]]), len(wanted[head.keys[-1]])
    if head.rows:
        log.info(
            "Kept the rows of this run's %d classes from the %d-class head of %s.",
            len(head.rows),
            saved_classes,
            origin,
        )
    else:
        _log_replaced_head(saved_classes, origin, num_classes)
    kept = {
        key: torch.cat([weights[key][head.rows].float(), wanted[key][len(head.rows) :]]) for key in head.keys
    }
    return {**weights, **kept}


def _log_replaced_head(saved_classes: int, origin: str, num_classes: int) -> None:
    log.info("Replaced the %d-class head of %s with a new one for %d.", saved_classes, origin, num_classes)


def _shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _saved_class_count(
    mismatched: list[str], weights: Weights, wanted: Weights, num_classes: int
) -> int | None:
    """The saved number of classes, if that alone explains every difference in shape."""
    widths = set()
    for key in mismatched:
        saved = _shape(weights[key])
        if not saved or _shape(wanted[key]) != (num_classes, *saved[1:]):
            return None
        widths.add(saved[0])
    return widths.pop() if len(widths) == 1 else None
