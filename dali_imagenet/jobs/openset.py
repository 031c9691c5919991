"""The open-set job: fit to the training images, judge the validation images, and report."""

import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from dali_imagenet.config.options import OPEN_SET_METHODS as METHODS
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.task import StepResult, scores
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.jobs.setup import Job, monitor_hooks
from dali_imagenet.openset.fit import Fitter
from dali_imagenet.openset.methods import OpenSetModel, digest_of
from dali_imagenet.openset.metrics import compute_curves, compute_metrics, draw_open_set
from dali_imagenet.utils.files import check_free_space, explain_os_errors, write_atomic
from dali_imagenet.utils.meters import count_correct
from dali_imagenet.utils.run_files import OPEN_SET_METRICS, OPEN_SET_MODEL, OPEN_SET_PLOT
from dali_imagenet.utils.tables import table, write_csv

log = logging.getLogger(__name__)

_OVERFLOWS_FLOAT32 = 88  # as an exponent

Columns = dict[str, NDArray]


class _Scoring(Hook):
    """A task for which unknown labels are no error, and a hook that passes each batch's logits on."""

    take: Callable[[Tensor, Tensor, Tensor], object]

    def __init__(self, flip_average: bool) -> None:
        self._flip_average = flip_average

    def step(self, model: nn.Module, batch: Any) -> StepResult:
        images, labels, _ = batch
        logits = scores(model, images, self._flip_average)
        loss = nn.functional.cross_entropy(
            logits, labels, ignore_index=logits.shape[1], reduction="none"
        ).mean()
        top1, top5 = count_correct(logits, labels, (1, 5))
        return StepResult(loss, len(labels), {"top1": 100 * top1, "top5": 100 * top5}, logits)

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        _, labels, ids = phase.batch
        self.take(phase.result.output.cpu(), labels.cpu(), ids)


def evaluate_open_set(job: Job, world: World) -> tuple[float, float, float]:
    """Returns top-1 and top-5 among the known images, and the rate."""
    config, scoring, digest = job.config, _Scoring(job.config.val_flip), digest_of(job.model)
    batches: list[Columns] = []
    with monitor_hooks(job, world) as monitors:
        hooks = [*monitors, *([Progress(None, config.print_freq)] if world.is_main else []), scoring]
        trainer = Trainer(job.model, task=scoring, precision=job.precision, hooks=hooks)
        model = _fit(job, trainer, scoring, digest, world)
        scoring.take = lambda *batch: batches.append(_predict_batch(model, *batch))
        figures = _one_pass(job, trainer, job.loaders.val, "val")
    with world.share_errors():
        pooled = [batch for share in world.gather(batches) for batch in share]
        order = np.argsort(np.concatenate([batch["id"] for batch in pooled]))
        columns = {name: np.concatenate([batch[name] for batch in pooled])[order] for name in pooled[0]}
        if world.is_main:
            model.save(job.folder / OPEN_SET_MODEL)
            _report(job, columns)
    known_share = float(np.mean(columns["label"] != job.dataset.num_classes)) or 1.0
    return figures["top1"] / known_share, figures["top5"] / known_share, figures["images_per_s"]


def _fit(job: Job, trainer: Trainer, scoring: _Scoring, digest: str, world: World) -> OpenSetModel:
    assert job.loaders.fitting is not None
    width, images = job.dataset.num_classes, len(job.loaders.fitting.index)
    with world.share_errors(), explain_os_errors(f"write in {job.folder}"):
        job.folder.mkdir(parents=True, exist_ok=True)
        check_free_space(
            job.folder, 4 * width * images // world.size, "Fitting", "Name another folder with -c."
        )
    log.info("Fitting to %d training images of the known classes.", images)
    with tempfile.TemporaryFile(dir=job.folder) as spool:
        fitter = Fitter(job.config, width, spool)
        scoring.take = lambda logits, labels, _: fitter.add(logits, labels)
        _one_pass(job, trainer, job.loaders.fitting, "train")
        with world.share_errors():
            return fitter.finish(job.dataset.classes, digest, world)


def _one_pass(job: Job, trainer: Trainer, loader: Any, name: str) -> dict[str, float]:
    bad_files = BadFiles(job.folder, job.config.max_bad_files, job.is_writer, val_name=name)
    trainer.val_loader, trainer.hooks = loader, [*trainer.hooks, bad_files]
    figures = trainer.validate()
    bad_files.check(trainer)
    trainer.hooks.pop()
    return figures


def _predict_batch(model: OpenSetModel, logits: Tensor, labels: Tensor, ids: Tensor) -> Columns:
    columns = {"id": ids, "label": labels, "largest": logits.abs().amax(1)}
    for method, decisions in model.predict(logits).items():
        columns |= {f"{method}_{name}": values for name, values in decisions._asdict().items()}
    return {name: values.numpy().copy() for name, values in columns.items()}


def _report(job: Job, columns: Columns) -> None:
    labels, unknown = columns["label"], job.dataset.num_classes
    _warn_of_odd_cases(columns, unknown)
    if job.config.weibull_threshold * unknown <= 1:
        log.info("No top probability of %d classes is under --weibull-threshold. Raise it.", unknown)
    own_scores = {method: columns[f"{method}_score"] for method in METHODS}
    curves = {m: compute_curves(labels, columns[f"{m}_best_known"], own_scores[m], unknown) for m in METHODS}
    results = {
        method: compute_metrics(labels, columns[f"{method}_prediction"], curves[method]) for method in METHODS
    }
    write_atomic(job.folder / OPEN_SET_METRICS, json.dumps(results, indent=2) + "\n")
    draw_open_set(own_scores, curves, labels != unknown, job.folder / OPEN_SET_PLOT)
    if job.config.predictions:
        names = ["label", *(f"{method}_{name}" for method in METHODS for name in ("prediction", "score"))]
        rows = zip(
            map(job.loaders.val.path, columns["id"]), *(columns[name].tolist() for name in names), strict=True
        )
        write_csv(Path(job.config.predictions).expanduser(), ["path", *names], rows)
    log.info("Scored %d known and %d unknown images.", (labels != unknown).sum(), (labels == unknown).sum())
    lines: list[Sequence[str]] = [["method", *results["softmax"]]]
    lines += [
        [m, *("-" if value is None else f"{value:.4f}" for value in own.values())]
        for m, own in results.items()
    ]
    print(table(lines), flush=True)


def _warn_of_odd_cases(columns: Columns, unknown: int) -> None:
    is_known, is_finite = columns["label"] != unknown, np.isfinite(columns["largest"])
    if is_known.all() or not is_known.any():
        kind = "unknown" if is_known.all() else "known"
        log.warning("There are no %s validation images, so AUROC, FPR and OSCR are not defined.", kind)
    if not is_finite.all():
        log.warning("%d image(s) have logits that are not finite. They count as wrong.", (~is_finite).sum())
    if (largest := columns["largest"][is_finite].max(initial=0)) > _OVERFLOWS_FLOAT32:
        log.warning(
            "Logits reach %.3g, so probabilities round to 1. Images are ranked by their log-odds.", largest
        )
