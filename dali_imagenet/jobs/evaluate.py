"""The tables of --evaluate."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from dali_imagenet.hooks.predictions import Prediction
from dali_imagenet.models.architectures import readable_names
from dali_imagenet.run_dir.paths import CONFUSIONS, PER_CLASS
from dali_imagenet.utils.spreadsheets import write_csv

_CONFUSED_PAIRS = 100


def write_predictions(path: Path, rows: Sequence[Prediction], path_of: Callable[[int], str]) -> None:
    table = ((path_of(row.image_id), row.label, row.prediction, row.confidence) for row in rows)
    write_csv(path, ["path", "label", "prediction", "confidence"], table)


def write_class_reports(folder: Path, rows: Sequence[Prediction], classes: Sequence[str]) -> None:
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
    worst = sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))[:_CONFUSED_PAIRS]
    write_csv(
        folder / CONFUSIONS,
        ["label", "class", "name", "prediction", "predicted_class", "predicted_name", "count"],
        (
            (label, *names[label], wrong, *names.get(wrong, ("", "")), count)
            for (label, wrong), count in worst
        ),
    )
