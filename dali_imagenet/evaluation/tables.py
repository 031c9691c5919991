"""The CSV files of an evaluation: each image's prediction, each class's accuracy, and the confusions."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dali_imagenet.evaluation.metrics import Predictions
from dali_imagenet.models.imagenet import readable_names
from dali_imagenet.run_dir.tables import write_csv
from dali_imagenet.utils.run_files import CONFUSIONS, PER_CLASS

PREDICTION_COLUMNS = ("path", "label", "prediction", "confidence")


_MAX_CONFUSED_PAIRS = 100


def prediction_rows(predictions: Predictions, path_of: Callable[[int], str]) -> Iterator[Sequence[object]]:
    ids, labels, best, confidence, _ = predictions
    return zip(map(path_of, ids), labels.tolist(), best[:, 0].tolist(), confidence.tolist(), strict=True)


def write_class_reports(folder: Path, predictions: Predictions, classes: Sequence[str]) -> None:
    names = dict(enumerate(zip(classes, readable_names(classes), strict=True)))
    labels, best = predictions.labels, predictions.best
    samples = Counter(labels.tolist())
    top1 = Counter(labels[predictions.is_right].tolist())
    top5 = Counter(labels[(best == labels[:, None]).any(axis=1)].tolist())
    write_csv(
        folder / PER_CLASS,
        ["label", "class", "name", "samples", "top1", "top5"],
        (
            (label, *names[label], count, 100 * top1[label] / count, 100 * top5[label] / count)
            for label, count in sorted(samples.items())
        ),
    )
    pairs = zip(labels.tolist(), best[:, 0].tolist(), strict=True)
    mistakes = Counter((label, predicted) for label, predicted in pairs if predicted not in (label, -1))
    worst = sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))[:_MAX_CONFUSED_PAIRS]
    write_csv(
        folder / CONFUSIONS,
        ["label", "class", "name", "prediction", "predicted_class", "predicted_name", "count"],
        (
            (label, *names[label], wrong, *names.get(wrong, ("", "")), count)
            for (label, wrong), count in worst
        ),
    )
