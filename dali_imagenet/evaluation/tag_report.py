"""What report.html says about images with tags: each class's scores, and its missed and false tags."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_imagenet.evaluation.report import protocol_notes, tag_sentences
from dali_imagenet.evaluation.report_data import picture_budget
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.evaluation.tag_scoring import ScoredTags
from dali_imagenet.models.imagenet import readable_names
from dali_imagenet.pages.pictures import Pixels, data_urls, largest_side, pixels_of
from dali_imagenet.pages.report import Gallery, Strip
from dali_imagenet.pages.tag_report import TagMistake, TagRow, TagSetReport

_MAX_PER_STRIP = 8
_WORST = 7  # one row of the page
_MAX_NAMED_LABELS = 6  # under a picture


class _Mistake(NamedTuple):
    row: int
    label: int
    probability: float
    is_missed: bool


def tag_set_report(
    name: str, entry: Mapping[str, Any], scored: ScoredTags, crop_mode: str, scorer: Scorer, set_count: int
) -> TagSetReport:
    """`entry` is the set's part of results.json."""
    scores, (count, budget) = scored.scores, picture_budget(set_count)
    worst_first: list[int] = np.argsort(scores.ap, kind="stable").tolist()
    pictured = set(worst_first[: count // 2])
    mistakes = _worst_mistakes(scored, pictured, min(count // 2 // len(pictured), _MAX_PER_STRIP))
    names = readable_names(scored.index.classes)
    pictures = _pictures(scored, mistakes, names, crop_mode, scorer, budget)

    strips: dict[tuple[int, bool], list[int]] = {}
    for number in pictures:
        strips.setdefault((mistakes[number].label, mistakes[number].is_missed), []).append(number)
    rows = scores.rows()

    def class_row(label: int) -> TagRow:
        images, given, right = (own.item(label) for own in (scores.images, scores.given, scores.right))
        missed, false, row = images - right, given - right, rows[label]
        titles = {True: "Missed: they have this tag, and did not get it", False: "False: they got it wrongly"}
        own = [Strip(title, strips[label, kind]) for kind, title in titles.items() if (label, kind) in strips]
        gallery = Gallery(names[label], f"{missed:,} of {images:,} missed, and {false:,} false", own)
        precision, threshold = row["precision"] if given else None, scores.thresholds.item(label)
        return TagRow(
            names[label], images, row["ap"], precision, row["recall"], threshold, missed, false, gallery
        )

    rising = sorted(pictures, key=lambda number: pictures[number].probability)
    return TagSetReport(
        name=name,
        images=len(scored.predictions.ids),
        notes=[f"labels: {entry['labels']}", *protocol_notes(entry)],
        scores={score: entry[score] for score in ("map", "micro_f1", "macro_f1", "loss")},
        sentences=tag_sentences(entry),
        classes=list(map(class_row, worst_first)),
        worst_missed=[number for number in rising if pictures[number].is_missed][:_WORST],
        worst_false=[number for number in rising[::-1] if not pictures[number].is_missed][:_WORST],
        pictures=pictures,
    )


def _worst_mistakes(scored: ScoredTags, labels: set[int], count: int) -> list[_Mistake]:
    """For each of `labels`, its `count` least likely missed tags, and its likeliest false ones."""
    mistakes = []
    for label, (probabilities, positives) in enumerate(scored.predictions.by_class()):
        if label not in labels:
            continue
        is_given = probabilities > scored.scores.thresholds[label]
        missed = positives[~is_given[positives]]
        false = np.setdiff1d(np.flatnonzero(is_given), positives, assume_unique=True)
        for rows, is_missed in ((missed, True), (false, False)):
            order = np.argsort(probabilities[rows] if is_missed else -probabilities[rows])
            worst = rows[order[:count]].tolist()
            mistakes += [_Mistake(row, label, probabilities.item(row), is_missed) for row in worst]
    return mistakes


def _pictures(
    scored: ScoredTags,
    mistakes: Sequence[_Mistake],
    names: Sequence[str],
    crop_mode: str,
    scorer: Scorer,
    budget: int,
) -> dict[int, TagMistake]:
    """By their places in `mistakes`, for the images that can still be read."""
    if not mistakes:
        return {}
    index, ids, chosen = scored.index, scored.predictions.ids, scorer.trained.preprocessing
    rows, side = np.unique([mistake.row for mistake in mistakes]), largest_side(len(mistakes), budget)
    pixels: dict[int, Pixels] = {}
    for images, _, places in scorer.local_loader(index.subset(ids[rows]), crop_mode):
        small = pixels_of(images, chosen.mean, chosen.std, side)
        pixels |= zip(rows[places.numpy()].tolist(), small, strict=True)
    readable = {number: mistake for number, mistake in enumerate(mistakes) if mistake.row in pixels}
    urls = data_urls([pixels[mistake.row] for mistake in readable.values()], budget)
    name_of = dict(zip(index.classes, names, strict=True))

    def picture(mistake: _Mistake, url: str) -> TagMistake:
        image_id = ids.item(mistake.row)
        own = [name_of[name] for name in index.classes_of(image_id)]
        more = [f"and {len(own) - _MAX_NAMED_LABELS} more"] if len(own) > _MAX_NAMED_LABELS else []
        labels = ", ".join([*own[:_MAX_NAMED_LABELS], *more]) or "(none)"
        return TagMistake(
            url, index.path(image_id), labels, names[mistake.label], mistake.probability, mistake.is_missed
        )

    return dict(zip(readable, map(picture, readable.values(), urls), strict=True))
