"""`evaluate`: one model on several test sets, each by its own protocol."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dali_imagenet.assembly.held_out import without_trained_images
from dali_imagenet.assembly.preprocessing import for_testing
from dali_imagenet.assembly.trained_model import TrainedModel, load_trained
from dali_imagenet.config.layers import ConfigLayers
from dali_imagenet.distributed.world import World
from dali_imagenet.evaluation import report
from dali_imagenet.evaluation.corruptions import corruption_errors, is_imagenet_c
from dali_imagenet.evaluation.metrics import (
    Predictions,
    balanced_results,
    calibration_error,
    real_accuracy,
)
from dali_imagenet.evaluation.report_data import model_facts, set_report
from dali_imagenet.evaluation.report_pictures import ScoredSplit
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.evaluation.sets import PlannedSplit, TestSet, find_set, plan_set
from dali_imagenet.evaluation.tables import PREDICTION_COLUMNS, prediction_rows
from dali_imagenet.evaluation.tag_report import tag_set_report
from dali_imagenet.evaluation.tag_scoring import check_settings_for_tags, score_tagged_split
from dali_imagenet.models.imagenet import imagenet_wordnet_ids
from dali_imagenet.pages.render import write_page
from dali_imagenet.pages.report import Report
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.registry import find_split
from dali_imagenet.pipelines.splits.open import open_split
from dali_imagenet.pipelines.tools.access import EVERYONE, Readers, readers_of_split, shared
from dali_imagenet.run_dir.outputs import Outputs, claim, claim_file
from dali_imagenet.run_dir.restart import check_consensus
from dali_imagenet.run_dir.tables import write_csv
from dali_imagenet.run_dir.tag_tables import write_tag_answers
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import write_atomic
from dali_imagenet.utils.run_files import REPORT, RESULTS
from dali_imagenet.utils.urls import is_url

log = logging.getLogger(__name__)

_MEANS = ("top1", "top5", "loss")


@dataclass(frozen=True)
class _Scored:
    """One split's results, on rank 0."""

    metrics: dict[str, float]
    split: ScoredSplit
    readers: Readers
    bad_files: int
    real: dict[str, float] | None
    is_imagenet_c: bool
    rows: list[Sequence[object]]  # for --predictions


class _Outcome(NamedTuple):
    """One set's results, on rank 0."""

    entry: dict[str, Any]  # for results.json
    readers: Readers
    rows: list[Any]  # for --predictions
    report: Callable[[int], object]  # from the number of sets to its part of the page


@dataclass
class _Page:
    """report.html, which grows by one set at a time."""

    outputs: Outputs
    scorer: Scorer
    set_count: int
    sets: list[object] = field(default_factory=list)
    readers: Readers = EVERYONE
    is_written: bool = False

    def add(self, name: str, results: dict[str, Any], outcome: _Outcome) -> None:
        self.readers = shared([self.readers, outcome.readers])
        template = "tag_report" if self.scorer.trained.thresholds else "report"
        try:
            self.sets.append(outcome.report(self.set_count))
            page = Report(results["model"]["name"], model_facts(results), self.sets)
            with self.outputs.writing() as scratch:
                write_page(scratch / REPORT, template, page, self.readers)
            self.is_written = True
        except UserError as error:  # the scores are saved, and the other sets still get theirs
            log.warning("There is no report on %s. %s", name, error)


def evaluate_sets(
    layers: ConfigLayers, world: World, model: str, sets: Sequence[str], folder: Path, test_size: bool
) -> None:
    """Call it on every rank. Every set is checked before any is scored, and saved as soon as it is."""
    with ExitStack() as cleanup:
        with world.share_errors():
            check_consensus(layers.given, world)
            if len(set(world.gather((len(sets), test_size)))) > 1:
                raise UserError("The ranks disagree on the sets or --test-size. Start them with one command.")
            if world.is_main:
                _check_outputs(folder, layers.given.predictions)
                outputs = cleanup.enter_context(claim(folder, [RESULTS, REPORT], "-o"))
                outputs.companions = [REPORT]
                if layers.given.predictions:
                    table = cleanup.enter_context(claim_file(layers.given.predictions, "--predictions"))
            trained = load_trained(model, layers.flags, world, test_size)
            check_settings_for_tags(trained)
            scorer = Scorer(trained, folder, world, cleanup)
            results: dict[str, Any] = {**_describe(trained, model, scorer, test_size), "sets": {}}
            found = [find_set(name, trained, layers, world) for name in sets]
            plan = partial(plan_set, head=trained.head, restrict=trained.config.restrict_classes)
            plans = world.from_main(lambda: list(map(plan, found)))
        page = _Page(outputs, scorer, len(sets)) if world.is_main else None
        rows: list[Any] = []
        evaluate = _evaluate_tags if trained.thresholds else _evaluate_classes
        try:
            for test_set, splits in zip(found, plans, strict=True):
                outcome = evaluate(scorer, test_set, splits, layers.given.crop_mode)
                with world.share_errors():
                    if page and outcome:
                        _add(results, test_set.name, outcome.entry)
                        with outputs.writing() as scratch:
                            write_atomic(scratch / RESULTS, report.as_json(results))
                        if layers.given.predictions:
                            rows += outcome.rows
                            with table.writing() as path:
                                _write_predictions(path, trained, rows)
                        page.add(test_set.name, results, outcome)
        finally:
            if results["sets"]:
                print(f"\n{report.as_text(results['sets'])}\n", flush=True)
                if rows:
                    log.info("Predictions: %s", table.path)
                if page and page.is_written:
                    who = "" if page.readers.everyone else " (as private as the images in it)"
                    log.info("Report: %s%s", outputs.path(REPORT), who)
                log.info("Results: %s", outputs.path(RESULTS))


def _evaluate_classes(
    scorer: Scorer, test_set: TestSet, splits: list[PlannedSplit], crop_mode: str | None
) -> _Outcome | None:
    """`crop_mode` is the user's. None on all ranks but 0."""
    scored = [own for split in splits if (own := _score(scorer, test_set, split, crop_mode))]
    if not scored:
        return None
    columns = zip(*(own.split.predictions for own in scored), strict=True)
    pooled = Predictions(*map(np.concatenate, columns))
    entry = _entry(splits, scored, pooled)
    return _Outcome(
        entry,
        shared([own.readers for own in scored]),
        [row for own in scored for row in own.rows],
        partial(set_report, test_set.name, entry, pooled, [own.split for own in scored], scorer),
    )


def _evaluate_tags(
    scorer: Scorer, test_set: TestSet, splits: list[PlannedSplit], crop_mode: str | None
) -> _Outcome | None:
    """The same for a model of tags."""
    (split,), crop_mode = splits, crop_mode or scorer.trained.preprocessing.crop_mode
    title, index = _open(scorer, test_set, split)
    _, scored = score_tagged_split(scorer, index, title, crop_mode)
    if scored is None:
        return None
    bad_files = len(index.bad_files) + len(index) - len(scored.predictions.ids)
    entry = scored.results | _protocol(splits, index, bad_files)
    return _Outcome(
        entry,
        readers_of_split(index, find_split(test_set.path / split.below, test_set.options.reading)),
        scored.answers(title) if scorer.config.predictions else [],
        partial(tag_set_report, test_set.name, entry, scored, crop_mode, scorer),
    )


def _write_predictions(path: Path, trained: TrainedModel, rows: list[Any]) -> None:
    if trained.thresholds:
        write_tag_answers(path, ["set", "path"], trained.classes, trained.thresholds, rows)
    else:
        write_csv(path, ["set", *PREDICTION_COLUMNS], rows)


def _open(scorer: Scorer, test_set: TestSet, split: PlannedSplit) -> tuple[str, DatasetIndex]:
    """The split's title, and the images to score, with the model's labels."""
    world, name = scorer.world, test_set.name
    title = "/".join([name, *split.below.parts]) if is_url(name) else str(Path(name, split.below))
    with world.share_errors():
        options = replace(test_set.options, comm=world)
        index = split.labelling.apply(open_split(test_set.path / split.below, options), options)
        if split.part is None:
            index = without_trained_images(index, scorer.trained.source, options, test_set.is_divided)
    return title, index


def _score(scorer: Scorer, test_set: TestSet, split: PlannedSplit, crop_mode: str | None) -> _Scored | None:
    config, options = scorer.config, test_set.options
    title, index = _open(scorer, test_set, split)
    is_published = split.part is not None and is_imagenet_c(index)
    crop_mode = crop_mode or ("unscaled" if is_published else scorer.trained.preprocessing.crop_mode)
    metrics, predictions = scorer.score(index, split.restriction, title, crop_mode)
    if predictions is None:
        return None
    rows = prediction_rows(predictions, index.path) if config.predictions else ()
    return _Scored(
        metrics,
        ScoredSplit(index, predictions, crop_mode, "".join(f"{part}/" for part in split.below.parts)),
        readers_of_split(index, find_split(test_set.path / split.below, options.reading)),
        bad_files=len(index.bad_files) + len(index) - len(predictions.ids),
        real=None if split.part else real_accuracy(predictions, index.path, index.classes),
        is_imagenet_c=is_published,
        rows=[(title, *row) for row in rows],
    )


def _check_outputs(folder: Path, predictions: str | None) -> None:
    taken = [(folder / name).resolve() for name in (RESULTS, REPORT)]
    if predictions and Path(predictions).expanduser().resolve() in taken:
        raise UserError(f"--predictions would overwrite {predictions}. Give a file such as predictions.csv.")


def _describe(trained: TrainedModel, name: str, scorer: Scorer, test_size: bool) -> dict[str, Any]:
    """Say what is evaluated and how, and return the same for results.json."""
    config, source, chosen = trained.config, trained.source, trained.preprocessing
    scorer.describe()
    if not test_size and (tested := for_testing(trained.architecture, source)):
        log.info(
            "These weights have a published test size, which --test-size takes: resize to %d, crop of %d.",
            tested.val_size,
            tested.crop_size,
        )
    return {
        "model": scorer.model_record(name),
        "preprocessing": {
            **chosen.settings(),
            "crop_size": trained.input_size,
            "val_flip": config.val_flip,
            "pixel_range": config.pixel_range,
        },
    }


def _entry(splits: list[PlannedSplit], scored: list[_Scored], pooled: Predictions) -> dict[str, Any]:
    counts = [own.metrics["samples"] for own in scored]
    means = {
        name: np.average([own.metrics[name] for own in scored], weights=counts).item() for name in _MEANS
    }
    first = splits[0]
    entry: dict[str, Any] = {
        **(means if len(scored) > 1 else {name: scored[0].metrics[name] for name in _MEANS}),
        "samples": sum(counts),
        "ece": calibration_error(pooled),
        **balanced_results(pooled),
        **_protocol(splits, scored[0].split.index, sum(own.bad_files for own in scored)),
    }
    if scored[0].real:
        entry["real"] = scored[0].real
    if first.part:
        top1 = {
            split.part: own.metrics["top1"] for split, own in zip(splits, scored, strict=True) if split.part
        }
        is_published = all(own.is_imagenet_c for own in scored)
        is_comparable = is_published and set(imagenet_wordnet_ids()) <= set(first.labelling.classes)
        entry |= {
            "is_imagenet_c": is_published,
            "crop_mode": "; ".join(dict.fromkeys(own.split.crop_mode for own in scored)),
            **corruption_errors(top1, is_comparable),
        }
    return entry


def _protocol(splits: list[PlannedSplit], first_index: DatasetIndex, bad_files: int) -> dict[str, Any]:
    """How a set was read."""
    first = splits[0]
    return {
        "labels": "; ".join(dict.fromkeys(split.labelling.how for split in splits)),
        "restricted_to": first.restriction.reason if first.restriction else None,
        "exif_rotate": first_index.is_upright,
        "bad_files": bad_files,
        **({"packed_size": first.packed_size} if first.packed_size else {}),
    }


def _add(results: dict[str, Any], name: str, entry: dict[str, Any]) -> None:
    results["sets"][name] = entry
    results["preprocessing"]["exif_rotate"] = any(own["exif_rotate"] for own in results["sets"].values())
