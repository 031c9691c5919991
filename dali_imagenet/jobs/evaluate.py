"""--evaluate: score the validation set, and write the reports."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dali_imagenet.distributed.world import World
from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.hooks.bad_files import BadFiles
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.jobs.setup import Job, monitor_hooks
from dali_imagenet.models.registry import readable_names
from dali_imagenet.run_dir.logs import json_line
from dali_imagenet.utils.files import write_atomic
from dali_imagenet.utils.meters import top_classes
from dali_imagenet.utils.run_files import CONFUSIONS, EVALUATION, PER_CLASS
from dali_imagenet.utils.tables import write_csv

log = logging.getLogger(__name__)

_MAX_CONFUSED_PAIRS = 100


class _Prediction(NamedTuple):
    image_id: int
    label: int
    prediction: int
    confidence: float
    is_in_top5: bool


class _Predictions(Hook):
    """Runs on every rank. After validation, `rows` has the images of all ranks, in index order."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, ...]] = []
        self.rows: list[_Prediction] = []

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        _, labels, ids = phase.batch
        logits = phase.result.output
        # Rank the classes as the accuracy does: fp16 logits can tie, and argmax may break ties differently.
        best = top_classes(logits, 5)
        confidence = logits.softmax(dim=1).amax(dim=1)
        is_in_top5 = (best == labels[:, None]).any(1)
        self._batches.append((ids, labels.clone(), best[:, 0], confidence, is_in_top5))

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        columns = [torch.cat(column).tolist() for column in zip(*self._batches, strict=True)]
        per_rank = trainer.world.gather(list(zip(*columns, strict=True)))
        self.rows = sorted(_Prediction(*row) for rows in per_rank for row in rows)


def evaluate(job: Job, world: World) -> tuple[float, float, float]:
    """Validate once and write the reports. Return top-1, top-5 and the throughput."""
    config = job.config
    hooks: list[Hook] = [Progress(None, config.print_freq)] if world.is_main else []
    predictions = _Predictions()
    bad_files = BadFiles(job.folder, config.max_bad_files, job.is_writer)
    with monitor_hooks(job, world) as monitors:
        trainer = make_evaluator(job, [*monitors, *hooks, *job.hooks, predictions, bad_files])
        metrics = trainer.validate()
    bad_files.check(trainer)
    with world.share_errors():
        if world.is_main:
            results = {name: metrics[name] for name in ("top1", "top5", "loss", "samples")}
            write_atomic(job.folder / EVALUATION, json_line(results))
            _write_class_reports(job.folder, predictions.rows, job.dataset.classes)
            if config.predictions:
                _write_predictions(
                    Path(config.predictions).expanduser(), predictions.rows, job.loaders.val.path
                )
            log.info("Scored %d images, with a loss of %.4f.", metrics["samples"], metrics["loss"])
    return metrics["top1"], metrics["top5"], metrics["images_per_s"]


def make_evaluator(job: Job, hooks: Sequence[Hook] = ()) -> Trainer:
    return Trainer(job.model, val_loader=job.loaders.val, task=job.task, precision=job.precision, hooks=hooks)


def _write_predictions(path: Path, rows: Sequence[_Prediction], path_of: Callable[[int], str]) -> None:
    table = ((path_of(row.image_id), row.label, row.prediction, row.confidence) for row in rows)
    write_csv(path, ["path", "label", "prediction", "confidence"], table)


def _write_class_reports(folder: Path, rows: Sequence[_Prediction], classes: Sequence[str]) -> None:
    names = dict(enumerate(zip(classes, readable_names(classes), strict=True)))
    samples = Counter(row.label for row in rows)
    top1 = Counter(row.label for row in rows if row.prediction == row.label)
    top5 = Counter(row.label for row in rows if row.is_in_top5)
    write_csv(
        folder / PER_CLASS,
        ["label", "class", "name", "samples", "top1", "top5"],
        (
            (label, *names[label], count, 100 * top1[label] / count, 100 * top5[label] / count)
            for label, count in sorted(samples.items())
        ),
    )
    mistakes = Counter((row.label, row.prediction) for row in rows if row.prediction not in (row.label, -1))
    worst = sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))[:_MAX_CONFUSED_PAIRS]
    write_csv(
        folder / CONFUSIONS,
        ["label", "class", "name", "prediction", "predicted_class", "predicted_name", "count"],
        (
            (label, *names[label], wrong, *names.get(wrong, ("", "")), count)
            for (label, wrong), count in worst
        ),
    )
