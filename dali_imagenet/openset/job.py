"""The open-set job: fit to the training images, score the validation images, and report."""

import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from dali_imagenet.assembly.data import stage_if_asked
from dali_imagenet.assembly.labels import choose_classes, with_imagenet_names
from dali_imagenet.config.options import OPEN_SET_METHODS
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.task import StepResult
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.evaluation.validation_set import Validation
from dali_imagenet.openset.features import Features, ScaleReader
from dali_imagenet.openset.fit import SAMPLE_SIZE, Fitter, OpenMaxSettings, is_in_sample
from dali_imagenet.openset.mahalanobis import Moments
from dali_imagenet.openset.methods import OpenSetModel, digest_of
from dali_imagenet.openset.metrics import compute_curves, compute_metrics, draw_open_set
from dali_imagenet.pipelines.index import DatasetIndex, numbering
from dali_imagenet.pipelines.splits.open import name_numeric_labels
from dali_imagenet.run_dir.tables import table, write_csv
from dali_imagenet.utils.files import check_free_space, explain_os_errors, write_atomic
from dali_imagenet.utils.meters import count_correct
from dali_imagenet.utils.run_files import OPEN_SET_METRICS, OPEN_SET_MODEL, OPEN_SET_PLOT

log = logging.getLogger(__name__)

_MAX_FLOAT32_EXPONENT = 88  # exp() of a larger logit overflows float32

_Columns = dict[str, NDArray]


class _Scoring(Hook):
    """Both a task that accepts unknown labels, and a hook that gives each batch's outputs to `on_batch`."""

    on_batch: Callable[[Tensor, Tensor, Features | None, Tensor], object]  # logits, labels, features, ids

    def __init__(self, reader: ScaleReader, flip_average: bool) -> None:
        self.reader, self._flip_average = reader, flip_average
        self.not_finite = 0  # how many images have had such logits

    def step(self, model: nn.Module, batch: Any) -> StepResult:
        images, labels, _ = batch
        logits, features = self.reader(model, images, self._flip_average)
        unknown_label = logits.shape[1]
        losses = nn.functional.cross_entropy(logits, labels, ignore_index=unknown_label, reduction="none")
        loss = losses.mean()
        top1, top5 = count_correct(logits, labels, (1, 5))
        return StepResult(loss, len(labels), {"top1": top1, "top5": top5}, (logits, features))

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        _, labels, ids = phase.batch
        logits, features = phase.result.output
        self.not_finite += int((~logits.isfinite().all(1)).sum())
        self.on_batch(logits.cpu(), labels.cpu(), features and features.cpu(), ids)


def evaluate_open_set(validation: Validation) -> dict[str, float]:
    """Call it on every rank. Top-1 and top-5 are among the known images."""
    scorer, config, world = validation.scorer, validation.scorer.config, validation.scorer.world
    with world.share_errors():
        fitting, val = _with_open_set_labels(validation)
    network, unknown = scorer.trained.model, scorer.trained.head.width
    digest = digest_of(network)
    network.to(scorer.device)
    reader = ScaleReader(scorer.trained.feature_reader())
    scoring = _Scoring(reader, config.val_flip)
    model = _fit(scorer, fitting, scoring, digest)
    batches: list[_Columns] = []
    scoring.on_batch = lambda *batch: batches.append(_predict_batch(model, *batch))
    metrics = scorer.run(val, scoring, scoring)
    with world.share_errors():
        scorer.check_finite(sum(world.gather(scoring.not_finite)), val.root)
        pooled = [batch for rank_batches in world.gather(batches) for batch in rank_batches]
        order = np.argsort(np.concatenate([batch["id"] for batch in pooled]))
        columns = {name: np.concatenate([batch[name] for batch in pooled])[order] for name in pooled[0]}
        if world.is_main:
            _report(validation, model, val, columns)
    known_fraction = float(np.mean(columns["label"] != unknown)) or 1.0
    return metrics | {name: metrics[name] / known_fraction for name in ("top1", "top5")}


def _with_open_set_labels(validation: Validation) -> tuple[DatasetIndex, DatasetIndex]:
    """The training images of the known classes, and the validation images. Other classes share one label."""
    scorer, data, val, train, *_ = validation
    assert train is not None
    head, config = scorer.trained.head, scorer.config
    if head.names is None and (config.train_class_num or len(train.classes) > head.width):
        head = head.with_first_classes(train)
    train, val = head.named(train), head.named(val)
    known, how = scorer.world.from_main(lambda: choose_classes(train, data.path, head, lambda: train))
    log.info("The known classes: %s.", how)

    def relabelled(index: DatasetIndex) -> DatasetIndex:
        index = with_imagenet_names(stage_if_asked(index, config, scorer.world), known)
        index = index.with_names(numbering([*known, *head.left_out])) if index.is_numbered else index
        spellings = {normalize("NFC", name) for name in known}
        others = [name for name in index.classes if normalize("NFC", name) not in spellings]
        labels = index.with_classes([*known, *others]).labels
        return replace(index, classes=tuple(known), labels=np.where(labels < len(known), labels, head.width))

    val = name_numeric_labels(val, train, head.mapped_order)
    return relabelled(train).first_classes(len(known)), relabelled(val)


def _fit(scorer: Scorer, fitting: DatasetIndex, scoring: _Scoring, digest: str) -> OpenSetModel:
    world, folder, width, images = scorer.world, scorer.folder, scorer.trained.head.width, len(fitting)
    with world.share_errors(), explain_os_errors(f"write in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        spooled = 4 * (width * images + scoring.reader.width * min(images, SAMPLE_SIZE)) // world.size
        check_free_space(folder, spooled, "Fitting", "Name another folder with -c.")
    settings = OpenMaxSettings(*(getattr(scorer.config, name) for name in OpenMaxSettings._fields))
    log.info("Fitting to %d training images of the known classes.", images)
    with (
        tempfile.TemporaryFile(dir=folder) as logits_file,
        tempfile.TemporaryFile(dir=folder) as features_file,
    ):
        fitter = Fitter(settings, width, logits_file)
        if scoring.reader.width:
            fitter.expect_features(Moments(width, scoring.reader.width, scorer.device), features_file)
        scoring.on_batch = lambda logits, labels, features, ids: fitter.add(
            logits, labels, features, is_in_sample(ids, images)
        )
        scorer.run(fitting, scoring, scoring, "train")
        with world.share_errors():
            scorer.check_finite(sum(world.gather(scoring.not_finite)), fitting.root)
            return fitter.finish(list(fitting.classes), digest, world)


def _predict_batch(
    model: OpenSetModel, logits: Tensor, labels: Tensor, features: Features | None, ids: Tensor
) -> _Columns:
    columns = {"id": ids, "label": labels, "largest": logits.abs().amax(1)}
    for method, decisions in model.predict(logits, features).items():
        if method not in model.unreliable:
            columns |= {f"{method}_{name}": values for name, values in decisions._asdict().items()}
    return {name: values.numpy().copy() for name, values in columns.items()}


def _report(validation: Validation, model: OpenSetModel, val: DatasetIndex, columns: _Columns) -> None:
    scorer, reports = validation.scorer, validation.reports
    assert reports is not None
    labels, unknown = columns["label"], scorer.trained.head.width
    _warn_of_edge_cases(columns, unknown)
    if scorer.config.weibull_threshold * unknown <= 1:
        log.info("No top probability of %d classes is under --weibull-threshold. Raise it.", unknown)
    methods = [method for method in OPEN_SET_METHODS if f"{method}_score" in columns]
    method_scores = {method: columns[f"{method}_score"] for method in methods}
    curves, results = {}, {}
    for method in methods:
        best_known = columns[f"{method}_best_known"]
        curves[method] = compute_curves(labels, best_known, method_scores[method], unknown)
        results[method] = compute_metrics(labels, columns[f"{method}_prediction"], curves[method])
    saved: dict[str, dict[str, Any]] = {
        method: results.get(method)
        or {**dict.fromkeys(results["softmax"]), "reason": model.unreliable[method]}
        for method in OPEN_SET_METHODS
    }
    with reports.writing() as scratch:
        model.save(scratch / OPEN_SET_MODEL)
        write_atomic(scratch / OPEN_SET_METRICS, json.dumps(saved, indent=2) + "\n")
        draw_open_set(method_scores, curves, labels != unknown, scratch / OPEN_SET_PLOT)
    log.info("Scored %d known and %d unknown images.", (labels != unknown).sum(), (labels == unknown).sum())
    print(_as_text(results, model.unreliable), flush=True)
    if validation.predictions:
        names = ["label", *(f"{method}_{name}" for method in methods for name in ("prediction", "score"))]
        paths = map(val.path, columns["id"])
        rows = zip(paths, *(columns[name].tolist() for name in names), strict=True)
        with validation.predictions.writing() as path:
            write_csv(path, ["path", *names], rows)
        log.info("Predictions: %s", validation.predictions.path)
    written = (reports.path(name) for name in (OPEN_SET_METRICS, OPEN_SET_PLOT, OPEN_SET_MODEL))
    log.info("Results: %s", ", ".join(map(str, written)))


def _as_text(results: dict[str, dict[str, float | None]], unreliable: dict[str, str]) -> str:
    lines: list[Sequence[str]] = [["method", *results["softmax"]]]
    for method, metrics in results.items():
        lines.append([method, *("-" if value is None else f"{value:.4f}" for value in metrics.values())])
    reasons = [f"{method} is not scored: {reason}." for method, reason in unreliable.items()]
    return "\n".join([table(lines), *reasons])


def _warn_of_edge_cases(columns: _Columns, unknown: int) -> None:
    is_known = columns["label"] != unknown
    if is_known.all() or not is_known.any():
        kind = "unknown" if is_known.all() else "known"
        log.warning("There are no %s validation images, so AUROC, FPR and OSCR are not defined.", kind)
    if (largest := columns["largest"].max(initial=0)) > _MAX_FLOAT32_EXPONENT:
        log.warning(
            "Logits reach %.3g, so probabilities round to 1. Images are ranked by their log-odds.", largest
        )
