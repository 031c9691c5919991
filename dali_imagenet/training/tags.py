"""What is particular to a run on images with tags: the settings that it refuses, its loss and its results."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dali_imagenet.checkpoint.schema import (
    CLASS_SCORES,
    DEFAULT_THRESHOLD,
    THRESHOLDS,
    Checkpoint,
    for_weights,
)
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.options import Config
from dali_imagenet.run_dir.tag_tables import class_scores_text, left_out_sentence, write_class_scores
from dali_imagenet.training.dataset import Dataset
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)


def settings_for_tags(
    config: Config, layers: ConfigLayers, dataset: Dataset, resumed: Checkpoint | None
) -> dict[str, Any]:
    """For `resolve`. It refuses what has no meaning with the dataset's kind of labels."""
    has_tags = dataset.train.is_multi_label
    if resumed and resumed.is_resumable and resumed.is_multi_label != has_tags:
        kinds = {True: "tags", False: "one class for each image"}
        raise UserError(
            f"{resumed.origin} was trained on {kinds[not has_tags]}, and {config.data} has "
            f"{kinds[has_tags]}. For a new run from its weights, use --weights instead of --resume."
        )
    if not has_tags:
        return {}
    meaningless = {
        "--loss cross-entropy": (
            layers.chosen.get("loss") == "cross-entropy",
            "Give --loss bce or --loss asymmetric.",
        ),
        f"--class-balance {config.class_balance}": (
            config.class_balance != "none",
            "Give --class-balance none. For rare tags, try --loss asymmetric.",
        ),
        "--teacher": (config.teacher, "Leave it out."),
    }
    for flag, (is_given, advice) in meaningless.items():
        if is_given:
            raise UserError(f"{flag} needs one class for each image, and {config.data} has tags. {advice}")
    check_tags(config, dataset)
    return {"loss": "bce"} if config.loss == "cross-entropy" else {}


def check_tags(config: Config, dataset: Dataset) -> None:
    """Refuse a dataset of tags that cannot be learned or scored."""
    count = len(dataset.classes)
    if count == 1:
        raise UserError(
            f"{config.data} has only one tag, so it has two classes: with it and without. Give each image "
            "one of two labels, and --no-multi-label."
        )
    if dataset.outputs != count:
        raise UserError(
            f"--train-class-num {dataset.outputs} does not fit: each of the {count} tags needs an output, "
            "and each output a tag. Leave it out."
        )
    if not dataset.val.class_counts().any():
        raise UserError(f"No validation image of {config.data} has a tag, so there would be no mAP.")


def describe_tags(config: Config, dataset: Dataset) -> None:
    loss = "" if config.task else f" The loss is {config.saved_settings()['loss']}."
    log.info("An image may have several labels.%s Validation's F1 is at a probability of 0.5.", loss)
    counts = zip(dataset.classes, dataset.val.class_counts(), strict=True)
    if empty := [name for name, count in counts if not count]:
        log.info("In validation, %s", left_out_sentence(empty))


def write_final_scores(
    path: Path, classes: Sequence[str], content: Mapping[str, Any], is_ema: bool, is_shown: bool
) -> None:
    """`content` is the checkpoint of the final weights."""
    if not (rows := content.get(for_weights(CLASS_SCORES, is_ema))):
        return
    thresholds = {
        "threshold": [DEFAULT_THRESHOLD] * len(rows),  # that of the scores
        "tuned_threshold": content[for_weights(THRESHOLDS, is_ema)],
    }
    write_class_scores(path, classes, rows, thresholds)
    if is_shown:
        print(f"\n{class_scores_text(classes, rows)}", flush=True)
        log.info("These are the best weights' classes, at a probability of 0.5. All are in %s.", path.name)
