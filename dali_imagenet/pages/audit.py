"""What audit.html shows. This is plain data: `audit` computes it, and the template only lays it out."""

from dataclasses import dataclass
from typing import NamedTuple


class Suspect(NamedTuple):
    url: str
    path: str
    label: str
    suggested: str  # empty if the label stands
    suspicion: float
    line: str  # its row of audit.csv in base64, since a path need not be UTF-8


class Group(NamedTuple):
    """Copies of one picture. The first is the one to keep."""

    members: list[Suspect]
    size: int  # it may have more members than are shown
    splits: list[str]
    has_several_labels: bool


@dataclass(frozen=True)
class Audit:
    """Each list has the most suspect first, and only the first part of a long list is here."""

    dataset: str
    facts: dict[str, str]
    notes: list[str]
    counts: dict[str, int]  # of the images with each issue that could be looked for
    wrong_labels: list[Suspect]
    strangers: list[Suspect]  # pictures of no class
    duplicates: list[Group]
    leaks: list[Group] | None  # None for a dataset of one split
    table: str  # the name of audit.csv
    command: str  # the one that trains on kept.csv; empty if the images are in shards
