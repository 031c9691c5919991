"""What report.html says about a set: its scores, its classes and pairs, calibration and thresholds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_imagenet.evaluation.intervals import balanced_interval, mean_interval, proportion_interval
from dali_imagenet.evaluation.metrics import Predictions, calibration_bins
from dali_imagenet.evaluation.mistakes import LabelAndAnswer, Mistakes, Shown
from dali_imagenet.evaluation.report import protocol_notes
from dali_imagenet.evaluation.report_pictures import ScoredSplit, read_pictures
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.models.imagenet import readable_names
from dali_imagenet.pages import report as page

# These are shared by all the sets of a report. With the tables, ImageNet's page stays under 10 MB.
_PICTURES, _PICTURE_BYTES = 3000, 7_600_000
_MAX_SHARING_SETS = 3  # with more sets the page grows, so that each class of ImageNet keeps a picture

_MAX_PAIRS = 100
_MAX_MATRIX_CLASSES = 20
_THRESHOLDS = 100
_MAX_TAKEN_FOR = 8


def set_report(
    name: str,
    entry: Mapping[str, Any],
    pooled: Predictions,
    splits: Sequence[ScoredSplit],
    scorer: Scorer,
    set_count: int,
) -> page.SetReport:
    """`entry` is the set's part of results.json, and `pooled` has the predictions of all its `splits`."""
    classes = splits[0].index.classes
    classes = (*classes, *scorer.trained.classes[len(classes) :])
    names, mistakes = readable_names(classes), Mistakes(pooled)
    has_matrix = len(mistakes.classes) <= _MAX_MATRIX_CLASSES
    listed = list(mistakes.of_pair)[:_MAX_PAIRS]
    in_matrix = [pair for pair in mistakes.of_pair if mistakes.images[pair[1]]] if has_matrix else []

    count, budget = picture_budget(set_count)
    shown = mistakes.choose(list(dict.fromkeys([*listed, *in_matrix])), count)
    pictures = read_pictures(scorer, splits, shown.rows(), shown.heated, names, budget)
    # ImageNet-C has the same photographs in each part, so more parts do not narrow an interval.
    independent = max(len(split.predictions.ids) for split in splits) / len(pooled.ids)
    tables = _Tables(mistakes, shown, pictures, classes, names, independent)
    return page.SetReport(
        name=name,
        images=len(pooled.ids),
        mistakes=len(mistakes.rows),
        notes=[f"labels: {entry['labels']}", *protocol_notes(entry)],
        scores=_scores(entry, mistakes, independent, len(classes)),
        classes=list(map(tables.class_row, mistakes.classes)),
        pairs=list(map(tables.pair, listed)),
        matrix=tables.matrix() if has_matrix else None,
        calibration=_calibration(pooled, independent),
        thresholds=_thresholds(pooled),
        worst=[row for row in shown.worst if row in pictures],
        pictures=pictures,
    )


def picture_budget(set_count: int) -> tuple[int, int]:
    """How many pictures each set gets, and how many bytes for them."""
    sharing = min(set_count, _MAX_SHARING_SETS)
    return _PICTURES // sharing, _PICTURE_BYTES // sharing


def model_facts(results: Mapping[str, Any]) -> dict[str, str]:
    """The head of the page, from the same parts of results.json."""
    model, preprocessing = results["model"], results["preprocessing"]
    facts = {"Architecture": str(model["arch"])}
    if model["epoch"] is not None:
        facts["Weights"] = f"{'EMA, ' if model['ema'] else ''}epoch {model['epoch']}"
    facts["Precision"] = model["precision"]
    facts["Input"] = "resized to {val_size}, {crop_mode} crop of {crop_size}".format(**preprocessing)
    return facts


class _Tables:
    """The rows of the page's tables, each with the gallery that a click on it shows."""

    def __init__(
        self,
        mistakes: Mistakes,
        shown: Shown,
        pictures: Mapping[int, page.Picture],
        classes: Sequence[str],
        names: Sequence[str],
        independent: float,
    ) -> None:
        self._mistakes, self._shown, self._pictures = mistakes, shown, pictures
        self._classes, self._names, self._independent = classes, names, independent
        self._usual_answers = mistakes.usual_answers()
        self._taken_for: dict[int, list[int]] = defaultdict(list)
        for row in mistakes.rows[np.isin(mistakes.rows, list(pictures))].tolist():
            self._taken_for[mistakes.predictions.best.item(row, 0)].append(row)

    def class_row(self, label: int) -> page.ClassRow:
        mistakes, name = self._mistakes, self._names[label]
        images, right = mistakes.images.item(label), mistakes.right.item(label)
        answered, usual = mistakes.answered.item(label), self._usual_answers.get(label)
        return page.ClassRow(
            name=name,
            other_name="" if name == self._classes[label] else self._classes[label],
            images=images,
            accuracy=proportion_interval(right / images, images * self._independent),
            precision=right / answered if answered else None,
            usual_mistake="" if usual is None else self._names[usual],
            gallery=self._class_gallery(label),
        )

    def pair(self, pair: LabelAndAnswer) -> page.Pair:
        label, answer = (self._names[number] for number in pair)
        count, images = len(self._mistakes.of_pair[pair]), self._mistakes.images.item(pair[0])
        strips = self._strips({"The most confident": self._shown.of_pair[pair]})
        gallery = page.Gallery(f"{label}, taken for {answer}", f"{count:,} of {images:,} images", strips)
        return page.Pair(label, answer, count, count / images, gallery)

    def matrix(self) -> page.Matrix:
        mistakes, labels = self._mistakes, sorted(self._mistakes.classes)
        cells = [[self._cell(label, answer) for answer in labels] for label in labels]
        answers = [self._names[label] for label in labels]
        if mistakes.answered[labels].sum() < mistakes.images.sum():  # the model knows more classes
            answers.append("(another class)")
            for label, row in zip(labels, cells, strict=True):
                count = mistakes.images.item(label) - sum(cell.images for cell in row)
                gallery = self._class_gallery(label) if count else None
                row.append(page.Cell(count, count / mistakes.images.item(label), False, gallery))
        return page.Matrix(answers[: len(labels)], answers, cells)

    def _cell(self, label: int, answer: int) -> page.Cell:
        if label == answer:
            right = self._mistakes.right.item(label)
            return page.Cell(
                right, right / self._mistakes.images.item(label), True, self._class_gallery(label)
            )
        if (label, answer) not in self._mistakes.of_pair:
            return page.Cell(0, 0.0, False, None)
        pair = self.pair((label, answer))
        return page.Cell(pair.images, pair.share, False, pair.gallery)

    def _class_gallery(self, label: int) -> page.Gallery:
        images, right = self._mistakes.images.item(label), self._mistakes.right.item(label)
        title = "Its most confident mistakes" if right < images else "Its least confident right answers"
        strips = {
            title: self._shown.of_class.get(label, []),
            "Other classes that were taken for it": self._taken_for[label][:_MAX_TAKEN_FOR],
        }
        return page.Gallery(self._names[label], f"{right:,} of {images:,} images right", self._strips(strips))

    def _strips(self, rows_by_title: Mapping[str, list[int]]) -> list[page.Strip]:
        strips = [
            page.Strip(title, [row for row in rows if row in self._pictures])
            for title, rows in rows_by_title.items()
        ]
        return [strip for strip in strips if strip.pictures]


def _scores(
    entry: Mapping[str, Any], mistakes: Mistakes, independent: float, classes: int
) -> list[page.Score]:
    def percent(name: str, interval: page.Interval) -> page.Score:
        return page.Score(name, page.Interval(*(100 * value for value in interval)), 2, "%")

    def share(name: str, value: float, count: float) -> page.Score:
        return percent(name, proportion_interval(value / 100, count))

    predictions = mistakes.predictions
    count = len(predictions.ids) * independent
    scores = [share("Top-1", entry["top1"], count)]
    if classes > 5:
        scores.append(share("Top-5", entry["top5"], count))
    if "balanced_top1" in entry:
        images, right = mistakes.images[mistakes.classes], mistakes.right[mistakes.classes]
        scores.append(percent("Balanced top-1", balanced_interval(right / images, images * independent)))
    if "real" in entry:
        scores.append(share("ReaL top-1", entry["real"]["top1"], entry["real"]["samples"]))
    scores.append(page.Score("Loss", mean_interval(entry["loss"], predictions.loss, count), 3))

    # The calibration error is the mean of the images' gaps, each with the sign of its bin's whole gap.
    bins, gaps = calibration_bins(predictions), predictions.is_right - predictions.confidence
    signed = gaps * np.sign(np.bincount(bins, gaps))[bins]
    error = mean_interval(entry["ece"], signed, count)
    return [*scores, page.Score("Calibration error", error._replace(high=min(error.high, 1.0)), 3)]


def _calibration(predictions: Predictions, independent: float) -> list[page.CalibrationBin]:
    bins = calibration_bins(predictions)
    sums = (
        np.bincount(bins, values).tolist() for values in (None, predictions.is_right, predictions.confidence)
    )
    return [
        page.CalibrationBin(
            confidence / count, proportion_interval(right / count, count * independent), count
        )
        for count, right, confidence in zip(*sums, strict=True)
        if count
    ]


def _thresholds(predictions: Predictions) -> list[page.Threshold]:
    """One for each hundredth of the images. It is rounded first, so that it gives these figures as shown."""
    order = np.argsort(predictions.confidence)
    confidence, total = predictions.confidence[order].astype(np.float64), len(order)
    right_from = np.cumsum(predictions.is_right[order][::-1])[::-1]
    by_first_kept = {}
    for value in confidence[np.arange(_THRESHOLDS) * total // _THRESHOLDS].tolist():
        scale = 10 ** (3 if 0.01 < value < 0.99 else 6)
        threshold = math.floor(value * scale) / scale
        by_first_kept[int(np.searchsorted(confidence, threshold))] = threshold
    return [
        page.Threshold(threshold, (total - first) / total, right_from.item(first) / (total - first))
        for first, threshold in by_first_kept.items()
    ]
