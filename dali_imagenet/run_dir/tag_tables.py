"""Tables for a model of tags: each class's scores, and each image's tags and probabilities."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.engine.tag_metrics import tag_probabilities
from dali_imagenet.run_dir.tables import csv_line, table, write_csv, write_lines
from dali_imagenet.utils.errors import first_few

ClassRows = Sequence[Mapping[str, Any]]
"""As from `ClassScores.rows`."""

_SCORES = {"ap": "AP", "precision": "precision", "recall": "recall", "f1": "F1"}
_MAX_PRINTED_CLASSES = 20


def write_class_scores(
    path: Path, classes: Sequence[str], rows: ClassRows, thresholds: Mapping[str, Sequence[float]]
) -> None:
    """`thresholds` are the last columns, by their headings."""
    lines = (
        (label, name, row["images"], *map(row.get, _SCORES), *(own[label] for own in thresholds.values()))
        for label, (name, row) in enumerate(zip(classes, rows, strict=True))
    )
    write_csv(path, ["label", "class", "samples", *_SCORES, *thresholds], lines)


def class_scores_text(classes: Sequence[str], rows: ClassRows) -> str:
    """The classes with the lowest AP, and a sentence on those that have none."""
    scored = [(name, row) for name, row in zip(classes, rows, strict=True) if row["ap"] is not None]
    scored.sort(key=lambda pair: pair[1]["ap"])
    cells = [
        [name, str(row["images"]), *(f"{row[score]:.2f}" for score in _SCORES)]
        for name, row in scored[:_MAX_PRINTED_CLASSES]
    ]
    lines = [table([["class", "images", *_SCORES.values()], *cells])]
    if len(scored) > len(cells):
        lines.append(f"{len(scored) - len(cells)} more class(es) have a higher AP.")
    if empty := [name for name, row in zip(classes, rows, strict=True) if not row["images"]]:
        lines.append(left_out_sentence(empty))
    return "\n".join(lines)


def left_out_sentence(classes: Sequence[str]) -> str:
    return (
        f"{len(classes)} class(es) have no positive image, and are left out of mAP and macro F1: "
        f"{first_few(classes)}."
    )


def write_tag_answers(
    path: Path,
    columns: Sequence[str],
    classes: Sequence[str],
    thresholds: Sequence[float],
    images: Iterable[tuple[Sequence[str], NDArray[np.float32]]],
) -> None:
    """A line for each of `images`: its cells for `columns`, its tags, and from its logits, the probabilities.

    Those keep all their digits, since rounding would make ties that change the AP.
    """
    own = [*columns, "labels"]
    header = [*own, *(f"{name} (class)" if name in own else name for name in classes)]
    separator = next((mark for mark in ";|" if not any(mark in name for name in classes)), None)
    limits = np.array(thresholds)

    def line(cells: Sequence[str], logits: NDArray[np.float32]) -> str:
        probabilities = tag_probabilities(logits)
        tags = [classes[label] for label in np.flatnonzero(probabilities > limits).tolist()]
        joined = separator.join(tags) if separator else json.dumps(tags, ensure_ascii=False)
        start = csv_line([*cells, joined]).removesuffix("\n")
        return f"{start},{','.join(map(repr, probabilities.tolist()))}\n"

    write_lines(path, csv_line(header), (line(*image) for image in images))
