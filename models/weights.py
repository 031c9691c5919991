"""Loading saved weights into a model, whichever trainer saved them."""

import logging
import re
from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn

from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.models.conversion import POSITIONAL, convert
from dali_imagenet.models.keys import Weights
from dali_imagenet.utils.errors import UserError, first_few

log = logging.getLogger(__name__)

_HEAD_WEIGHT = re.compile(r"(^|\.)(fc|head|classifier)(\.\d+)?\.weight$")
HEAD_MODULE = re.compile(r"(fc|heads?|head_dist|classifier)\.")
"""The start of the keys of a head, which may have norms and hidden layers before its last layer."""
AUXILIARY_HEAD = re.compile(r"(aux[12]|AuxLogits)\.")
"""GoogLeNet's and Inception's extra heads. Only training uses them, so many files have none."""


class ClassCountMismatchError(UserError):
    """The weights fit the model, except for the head's number of classes."""


class Head(NamedTuple):
    """What to keep of a saved head whose classes are known."""

    keys: list[str]  # the tensors that have a row for each class
    rows: list[int | None]  # the saved row of each of the run's classes; None for a class that is new


def guess_head_width(weights: Weights) -> int | None:
    """The rows of the last layer, for weights that fit no known model. safetensors reorders the keys."""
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
    is_quiet: bool = False,
) -> list[str]:
    """Load every tensor, or change nothing and raise an error that says what does not fit.

    Return the keys of a head that `source` does not have.
    """
    if source.layout.has_caffe_strides:
        _check_caffe_strides(model, source.origin, arch)
    wanted = model.state_dict()
    weights, unused, is_resampled = convert(source.weights, model)
    if (
        head
        and head.keys
        and all(key in weights and weights[key].shape[1:] == wanted[key].shape[1:] for key in head.keys)
    ):
        weights = _with_head(weights, wanted, head, source.origin)
    # BatchNorm had no step counter before torch 0.4.1.
    missing = [key for key in wanted if key not in weights and not key.endswith("num_batches_tracked")]
    missing = [key for key in missing if not AUXILIARY_HEAD.match(key)]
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
    elif not mismatched and _lacks_only_the_head(missing, extra, wanted, num_classes):
        if not may_replace_head:
            raise no_head(source)
        if not is_quiet:
            log.info("%s has no classifier, so it gets a new one for %d classes.", source.origin, num_classes)
        weights = {key: tensor for key, tensor in weights.items() if key not in extra}
        unused += extra
    elif missing or extra or mismatched:
        shapes = [f"{key} ({_shape(weights[key])}, not {_shape(wanted[key])})" for key in mismatched]
        kinds = {"it lacks": missing, "it has no place for": extra, "wrong shape": shapes}
        problems = "; ".join(f"{kind}: {first_few(keys, 2)}" for kind, keys in kinds.items() if keys)
        advice = _advice(source, arch, wanted, num_classes, missing, mismatched)
        raise UserError(f"{source.origin} does not fit the model {arch} ({problems}). {advice}")
    model.load_state_dict({**wanted, **weights})
    if unused:
        log.warning("These tensors of %s are not part of %s: %s.", source.origin, arch, first_few(unused))
    if is_resampled:
        log.warning(
            "%s was made for another input size, so its position embeddings are resampled. "
            "--crop-size sets the size.",
            source.origin,
        )
    return missing


def _check_caffe_strides(model: nn.Module, origin: str, arch: str) -> None:
    """The tensors fit either way. In Caffe's ResNet, only the stem has a stride and a kernel over 1 x 1."""
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    if sum(layer.stride[0] > 1 and layer.kernel_size[0] > 1 for layer in convolutions) > 1:
        raise UserError(
            f"{origin} has its strides in each bottleneck's first convolution, as Caffe's ResNet does, and "
            f"{arch} has them in the second. Build such a model in a function, and give -a FILE.py:FUNCTION. "
            "docs/other-trainers.md has one."
        )


def no_head(source: Checkpoint) -> UserError:
    return UserError(
        f"{source.origin} is a backbone with no classifier that this model can take. To train one, give it "
        "to `dali-imagenet train --weights`. `predict --features FILE.npz` writes its features."
    )


def _lacks_only_the_head(missing: list[str], extra: list[str], wanted: Weights, num_classes: int) -> bool:
    """Another kind of head, such as a projection, may lie under the classifier's name."""
    by_class = [key for key, value in wanted.items() if (_shape(value) or ())[:1] == (num_classes,)]
    last_layer = [key for key in by_class if wanted[key].dim() > 1][-1:]
    in_head = {*by_class, *filter(HEAD_MODULE.match, wanted)}
    if not (last_layer and set(last_layer) <= set(missing) <= in_head):
        return False
    return all(key.startswith(last_layer[0].removesuffix("weight")) for key in extra)


def _advice(
    source: Checkpoint,
    arch: str,
    wanted: Weights,
    num_classes: int,
    missing: list[str],
    mismatched: list[str],
) -> str:
    """-a is blamed only if the file names another model, or if its tensors have other shapes."""
    saved_arch = source.settings.get("arch")
    if saved_arch and _base_name(saved_arch) != _base_name(arch):
        return f"It was saved from {saved_arch}: use -a {saved_arch}."
    body_mismatched = [key for key in mismatched if wanted[key].shape[:1] != (num_classes,)]
    if body_mismatched and not missing and all(map(POSITIONAL.search, body_mismatched)):
        return "It was made for another input size, which this model cannot convert. Give that --crop-size."
    body = Counter(shape for shape in map(_shape, wanted.values()) if shape and num_classes not in shape)
    if missing and body <= Counter(map(_shape, source.weights.values())):
        trainer = source.layout.writer or "its trainer"
        return f"Its tensors have this model's shapes, but {trainer}'s names for them are not known here."
    if saved_arch and saved_arch != arch:
        return f"It was saved from {saved_arch}: use -a {saved_arch}."
    if saved_arch:
        return "It was saved from a variant of that model. -a MODULE:FACTORY can build one."
    return "The file does not name its model. Check -a."


def _base_name(arch: str) -> str:
    """The name without its library and its tag: timm's resnet50 is torchvision's too."""
    return arch.removeprefix("timm:").removeprefix("old_").partition(".")[0]


def _with_head(weights: Weights, wanted: Weights, head: Head, origin: str) -> Weights:
    """Keep the saved rows that `head` names, and take the other rows from the model's own head."""
    saved_classes, num_classes = len(weights[head.keys[-1]]), len(wanted[head.keys[-1]])
    rows = {row: saved for row, saved in enumerate(head.rows) if saved is not None}
    if len(rows) == len(head.rows):
        log.info(
            "Kept the rows of this run's %d classes from the %d-class head of %s.",
            len(rows),
            saved_classes,
            origin,
        )
    elif rows:
        log.info(
            "Kept the rows of %d classes from the head of %s, and added %d.",
            len(rows),
            origin,
            num_classes - len(rows),
        )
    else:
        _log_replaced_head(saved_classes, origin, num_classes)
    kept = {key: wanted[key].clone() for key in head.keys}
    for key, tensor in kept.items():
        tensor[list(rows)] = weights[key][list(rows.values())].to(tensor.dtype)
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
