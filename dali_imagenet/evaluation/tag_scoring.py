"""Scoring a model of tags on a split.

A run tunes its thresholds on its validation images, so on those they would flatter the F1. Its checkpoints
therefore keep a hash of each such image. The stored thresholds are used only for a split that has none of
them, and any other is scored at a probability of 0.5. mAP needs no threshold.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.assembly.held_out import KnownImages
from dali_imagenet.assembly.trained_model import TrainedModel
from dali_imagenet.checkpoint.hub import LOCAL
from dali_imagenet.checkpoint.schema import DEFAULT_THRESHOLD, THRESHOLDS, TUNED_ON, Checkpoint, for_weights
from dali_imagenet.engine.tag_metrics import ClassScores, TagPredictions, score_tags
from dali_imagenet.engine.task import ImageTagging
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.hooks.tags import TagCollector
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.run_dir.discovery import peek
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.run_files import BEST, LATEST


@dataclass(frozen=True)
class ScoredTags:
    index: DatasetIndex
    predictions: TagPredictions
    scores: ClassScores
    results: dict[str, Any]  # for a JSON file

    def answers(self, *cells: str) -> list[tuple[list[str], NDArray[np.float32]]]:
        """For `write_tag_answers`: `cells` and each image's path, with its logits."""
        images = zip(self.predictions.ids.tolist(), self.predictions.logits.T, strict=True)
        return [([*cells, self.index.path(image_id)], logits) for image_id, logits in images]


def check_settings_for_tags(trained: TrainedModel) -> None:
    config = trained.config
    if config.multi_label not in (None, bool(trained.thresholds)):
        flag, kind = ("--no-multi-label", "tags") if trained.thresholds else ("--multi-label", "one class")
        raise UserError(f"{flag} does not fit {trained.source.origin}, which gives an image {kind}.")
    flags = {
        "Open-set scoring (--openset)": config.openset,
        "--restrict-classes on": config.restrict_classes == "on",
    }
    for flag, is_given in flags.items():
        if is_given and trained.thresholds:
            raise UserError(
                f"{flag} needs a model of one class for each image, and {trained.source.origin} gives tags. "
                "Score it with a plain `dali-imagenet evaluate`."
            )


def score_tagged_split(
    scorer: Scorer, index: DatasetIndex, title: str = "", crop_mode: str | None = None
) -> tuple[dict[str, float], ScoredTags | None]:
    """`index` has the model's labels. All ranks get the metrics, and rank 0 the rest too."""
    collector, name = TagCollector(), title or index.root
    metrics = scorer.run(
        index, ImageTagging(flip_average=scorer.config.val_flip), collector, title, crop_mode
    )
    scored = None
    with scorer.world.share_errors():
        if predictions := collector.predictions:
            scorer.check_finite(predictions.count_not_finite(), name)
            if not (scorer.config.prof or any(map(len, predictions.positives))):
                raise UserError(f"No image of {name} has one of the model's tags, so there is no mAP.")
            scored = _measure(scorer.trained, index, predictions, metrics)
    return metrics | scorer.world.from_main(lambda: scored.scores.figures() if scored else {}), scored


def _measure(
    trained: TrainedModel, index: DatasetIndex, predictions: TagPredictions, metrics: dict[str, float]
) -> ScoredTags:
    stored = trained.thresholds or []
    is_tuned = set(stored) != {DEFAULT_THRESHOLD}
    seen = _count_tuning_images(trained, index) if is_tuned else 0
    scores = score_tags(predictions, stored if seen == 0 else None)
    results: dict[str, Any] = {**scores.figures(), "loss": metrics["loss"], "samples": metrics["samples"]}
    results["thresholds"] = "stored" if is_tuned and seen == 0 else str(DEFAULT_THRESHOLD)
    if not is_tuned:
        note = "F1 is at a probability of 0.5, since the weights have no other thresholds."
    elif seen == 0:
        note = "F1 is at the stored thresholds, which were tuned on other images."
    elif seen:
        note = f"F1 is at a probability of 0.5, since {seen:,} of these images tuned the stored thresholds."
    else:
        figures = score_tags(predictions, stored).figures()
        note = (
            "F1 is at a probability of 0.5, since the weights do not say which images tuned the thresholds. "
            "At those, micro F1 is {micro_f1:.2f} and macro F1 {macro_f1:.2f}, which is not held out if "
            "these are the run's validation images.".format(**figures)
        )
    rows = zip(index.classes, scores.rows(), scores.thresholds.tolist(), strict=True)
    results |= {
        "thresholds_note": note,
        "classes_without_images": [
            name for name, count in zip(index.classes, scores.images, strict=True) if not count
        ],
        "classes": {name: {**row, "threshold": threshold} for name, row, threshold in rows},
    }
    return ScoredTags(index, predictions, scores, results)


def _count_tuning_images(trained: TrainedModel, index: DatasetIndex) -> int | None:
    """How many images of `index` the thresholds were tuned on. None if that is not known."""
    run = _checkpoint_with_thresholds(trained.source)
    if run is None:
        return None
    # Resizing changes an image's bytes. Then its path tells too, and a false match only costs the thresholds.
    may_be_resized = index.is_pack or run.content["data"].get("validation", {}).get("is_resized", False)
    known = KnownImages(run.origin, run.content[TUNED_ON])
    return int(known.sides(index, cache_folder(trained.config.index_cache), may_be_resized).is_held_out.sum())


def _checkpoint_with_thresholds(source: Checkpoint) -> Checkpoint | None:
    """An export may be published, so it says nothing of the images. It goes by the run that it lies in."""
    if TUNED_ON in source.content:
        return source
    path = Path(source.origin.removeprefix(LOCAL))
    places = [folder / name for folder in path.absolute().parents[:2] for name in (BEST, LATEST)]
    for run in filter(None, map(peek, filter(Path.exists, places))):
        own = [run.content.get(for_weights(THRESHOLDS, is_ema)) for is_ema in (False, True)]
        if TUNED_ON in run.content and source.thresholds in own:
            return run
    return None
