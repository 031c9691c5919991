"""What report.html shows of a set of images with tags. As in `report`, this is plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from dali_imagenet.pages.report import Gallery


class TagMistake(NamedTuple):
    """An image, with one tag that it should have got and did not, or the reverse."""

    url: str
    path: str
    labels: str
    tag: str
    probability: float
    is_missed: bool


class TagRow(NamedTuple):
    """Scores are in percent, and None for a class that has no image."""

    name: str
    images: int
    ap: float | None
    precision: float | None  # None if the tag was never given
    recall: float | None
    threshold: float
    missed: int
    false: int
    gallery: Gallery


@dataclass(frozen=True)
class TagSetReport:
    name: str
    images: int
    notes: list[str]
    scores: dict[str, float]  # `map`, `micro_f1`, `macro_f1` and `loss`
    sentences: list[str]  # how to read them
    classes: list[TagRow]  # the worst first
    worst_missed: list[int]  # numbers of pictures
    worst_false: list[int]
    pictures: dict[int, TagMistake]
