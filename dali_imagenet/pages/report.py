"""What report.html shows. This is plain data: `evaluation` computes it, and the template only lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Interval(NamedTuple):
    """A value, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


class Score(NamedTuple):
    name: str
    interval: Interval
    digits: int
    unit: str = ""


class Picture(NamedTuple):
    url: str
    heat_url: str | None
    path: str
    label: str
    answer: str
    confidence: float
    is_right: bool


class Strip(NamedTuple):
    """Some of a set's pictures, by their numbers in `SetReport.pictures`."""

    title: str
    pictures: list[int]


class Gallery(NamedTuple):
    """What a click shows."""

    title: str
    summary: str
    strips: list[Strip]


class ClassRow(NamedTuple):
    name: str
    other_name: str  # the WordNet id of a class that is named in words
    images: int
    accuracy: Interval  # as fractions
    precision: float | None  # None if the model never gave this answer
    usual_mistake: str
    gallery: Gallery


class Pair(NamedTuple):
    label: str
    answer: str
    images: int
    share: float  # of the label's images
    gallery: Gallery


class Cell(NamedTuple):
    images: int
    share: float  # of its row
    is_right: bool
    gallery: Gallery | None


class Matrix(NamedTuple):
    """A row for each label, and a column for each answer."""

    labels: list[str]
    answers: list[str]
    cells: list[list[Cell]]


class CalibrationBin(NamedTuple):
    confidence: float
    accuracy: Interval
    images: int


class Threshold(NamedTuple):
    confidence: float
    kept: float  # the share of the images that have at least this confidence
    accuracy: float  # on those


@dataclass(frozen=True)
class SetReport:
    name: str
    images: int
    mistakes: int
    notes: list[str]
    scores: list[Score]
    classes: list[ClassRow]  # the worst first
    pairs: list[Pair]  # the most common first
    matrix: Matrix | None
    calibration: list[CalibrationBin]
    thresholds: list[Threshold]  # the lowest first
    worst: list[int]  # numbers of pictures
    pictures: dict[int, Picture]


@dataclass(frozen=True)
class Report:
    model: str
    facts: dict[str, str]
    sets: Sequence[object]  # each a SetReport, or for images with tags a TagSetReport
