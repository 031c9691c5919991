"""`train --evaluate`: score a dataset's validation set, and write the reports in the run's folder."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from dali_imagenet.assembly.data import DataFolder, find_data, stage_if_asked
from dali_imagenet.assembly.held_out import without_trained_images
from dali_imagenet.assembly.labels import Labelling, read_labels
from dali_imagenet.assembly.start import Start
from dali_imagenet.assembly.tracing import tracing
from dali_imagenet.assembly.trained_model import build_trained
from dali_imagenet.assembly.val_split import divide, has_own_validation
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.config.resolution import without_val_split
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.evaluation.masks import choose_restriction
from dali_imagenet.evaluation.metrics import Predictions, balanced_results
from dali_imagenet.evaluation.report import as_json, tag_classes_text
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.evaluation.tables import PREDICTION_COLUMNS, prediction_rows, write_class_reports
from dali_imagenet.evaluation.tag_scoring import ScoredTags, check_settings_for_tags, score_tagged_split
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.names import TRAIN, VAL
from dali_imagenet.pipelines.splits.open import open_split, training_labels
from dali_imagenet.run_dir.outputs import Output, Outputs, claim, claim_file
from dali_imagenet.run_dir.tables import write_csv
from dali_imagenet.run_dir.tag_tables import write_class_scores, write_tag_answers
from dali_imagenet.utils.files import write_atomic
from dali_imagenet.utils.run_files import (
    CONFUSIONS,
    EVALUATION,
    OPEN_SET_METRICS,
    OPEN_SET_MODEL,
    OPEN_SET_PLOT,
    PER_CLASS,
)
from dali_imagenet.utils.urls import is_url, without_credentials

log = logging.getLogger(__name__)

_REPORTS = (EVALUATION, PER_CLASS, CONFUSIONS)
_OPEN_SET_REPORTS = (OPEN_SET_METRICS, OPEN_SET_PLOT, OPEN_SET_MODEL)


class Validation(NamedTuple):
    """A model, and the splits of a dataset with their own labels."""

    scorer: Scorer
    data: DataFolder
    val: DatasetIndex
    train: DatasetIndex | None  # only if it had to be opened
    reports: Outputs | None  # on rank 0
    predictions: Output | None  # on rank 0, with --predictions


def open_validation(
    start: Start, layers: ConfigLayers, world: World, cleanup: ExitStack, hooks: Sequence[Hook]
) -> Validation:
    """For a run with --val-split, the validation set is the images that it held out."""
    config, source = start.config, start.source
    data = find_data(config, start.folder, world)
    if source and not layers.given.val_split and has_own_validation(data, source, world):
        config = without_val_split(config)
        data = replace(data, config=config)
    reports, predictions = None, None
    if world.is_main:
        names = _OPEN_SET_REPORTS if config.openset else _REPORTS
        reports = cleanup.enter_context(claim(start.folder, names, "-c"))
        if config.predictions:
            predictions = cleanup.enter_context(claim_file(config.predictions, "--predictions"))
    trained = build_trained(config, source, layers.given.class_map, world)
    check_settings_for_tags(trained)
    data = replace(data, options=data.options.following(trained.classes, bool(trained.thresholds)))
    scorer = Scorer(trained, start.folder, world, cleanup, hooks)
    scorer.describe()
    if config.val_split:
        train, val, _ = divide(open_split(*data.split(TRAIN)), data, source, is_same_run=True)
        return Validation(scorer, data, val, train, reports, predictions)
    val = without_trained_images(open_split(*data.split(VAL)), source, data.options)
    training = open_split(*data.split(TRAIN)) if config.openset else None
    return Validation(scorer, data, val, training, reports, predictions)


def evaluate(validation: Validation) -> dict[str, float]:
    """Call it on every rank."""
    scorer, config, world = validation.scorer, validation.scorer.config, validation.scorer.world
    with world.share_errors():
        labelling = world.from_main(partial(_read_labels, validation))
        index = stage_if_asked(labelling.apply(validation.val, validation.data.options), config, world)
    labelling.report(validation.val.root)
    log.info("Data: %s, %d validation images, %d classes.", config.data, len(index), len(index.classes))
    if scorer.trained.thresholds:
        return _evaluate_tags(validation, index)
    labels, width = set(labelling.labels.values()), scorer.trained.head.width
    restriction = choose_restriction(config.restrict_classes, labels, labelling.classes, width, index.root)
    if restriction:
        log.info("The logits are masked to %s. --restrict-classes off takes all.", restriction.reason)

    with tracing(scorer.folder, scorer.device, world) if config.prof else nullcontext():
        metrics, predictions = scorer.score(index, restriction)
    with world.share_errors():
        if predictions is not None and not config.prof:
            _write_reports(validation, index, metrics, predictions)
    return metrics


def _evaluate_tags(validation: Validation, index: DatasetIndex) -> dict[str, float]:
    scorer, config, world = validation.scorer, validation.scorer.config, validation.scorer.world
    with tracing(scorer.folder, scorer.device, world) if config.prof else nullcontext():
        metrics, scored = score_tagged_split(scorer, index)
    with world.share_errors():
        if scored and not config.prof:
            _write_tag_reports(validation, scored)
    return metrics


def _write_tag_reports(validation: Validation, scored: ScoredTags) -> None:
    trained, reports, scores = validation.scorer.trained, validation.reports, scored.scores
    assert reports is not None and trained.thresholds is not None
    with reports.writing() as scratch:
        write_atomic(scratch / EVALUATION, as_json({**scored.results, **_subject(validation)}))
        thresholds = {"threshold": scores.thresholds.tolist()}
        write_class_scores(scratch / PER_CLASS, trained.classes, scores.rows(), thresholds)
    print(f"\n{tag_classes_text(scored.results)}\n", flush=True)
    if validation.predictions:
        with validation.predictions.writing() as path:
            write_tag_answers(path, ["path"], trained.classes, trained.thresholds, scored.answers())
        log.info("Predictions: %s", validation.predictions.path)
    log.info("Results: %s, %s", reports.path(EVALUATION), reports.path(PER_CLASS))


def _read_labels(validation: Validation) -> Labelling:
    scorer, data, val, train, *_ = validation
    head, options = scorer.trained.head, replace(data.options, comm=World())
    training = cache(lambda: training_labels(data.path, options) if train is None else train)
    if head.names is None and scorer.config.train_class_num:
        own = training()
        head = head.with_first_classes(val if own is None else own)
    return read_labels(val, data.path, head, training)


def _write_reports(
    validation: Validation, index: DatasetIndex, metrics: dict[str, float], predictions: Predictions
) -> None:
    reports = validation.reports
    assert reports is not None
    results = {name: metrics[name] for name in ("top1", "top5", "loss", "samples")}
    if balance := balanced_results(predictions):
        results |= balance
        log.info("The classes differ in size. Their mean top-1 is %.2f.", balance["balanced_top1"])
    with reports.writing() as scratch:
        write_atomic(scratch / EVALUATION, as_json({**results, **_subject(validation)}))
        write_class_reports(scratch, predictions, index.classes)
    log.info("Scored %d images, with a loss of %.4f.", metrics["samples"], metrics["loss"])
    if validation.predictions:
        with validation.predictions.writing() as path:
            write_csv(path, PREDICTION_COLUMNS, prediction_rows(predictions, index.path))
        log.info("Predictions: %s", validation.predictions.path)
    log.info("Results: %s", ", ".join(str(reports.path(name)) for name in _REPORTS))


def _subject(validation: Validation) -> dict[str, Any]:
    """What was scored on what, for evaluation.json."""
    scorer, config = validation.scorer, validation.scorer.config
    data = str(config.data)
    return {
        "model": scorer.model_record(config.resume or config.weights or config.arch),
        "set": {
            "data": without_credentials(data) if is_url(data) else str(validation.data.path.absolute()),
            "split": "held out" if config.val_split else config.val,
            "path": str(validation.val.root.absolute()),
        },
    }
