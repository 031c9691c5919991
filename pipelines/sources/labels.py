"""Turning the labels of a file or a shard into classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.limits import MAX_CLASSES

# As typed, or as a spreadsheet or NumPy writes it: 3, 3.0, 3,0 or 3.0e+00.
WHOLE_NUMBER = re.compile(r"-?\d{1,18}([.,]0{1,2}|\.0+)?|-?\d(\.\d+)?[eE]\+\d\d")

# The names of a label's field in a sample, most likely first.
LABEL_KEYS = (
    "label", "cls", "class", "class_id", "class_name", "category", "target", "wnid", "synset",
    "labels", "fine_label",
)  # fmt: skip
TAG_KEYS = ("labels", "tags", "classes", "categories")  # of a field that lists them

Classify = Callable[[list[Any]], DatasetIndex]
"""Gives an index with a row for each of some single labels."""


def as_numbers(labels: Sequence[str]) -> dict[str, int] | None:
    """Each label's value, if all are whole numbers."""
    numbers = {}
    for label in set(labels):
        if not WHOLE_NUMBER.fullmatch(label):
            return None
        value = Decimal(label.replace(",", "."))
        if value != int(value):
            return None
        numbers[label] = int(value)
    return numbers


def labelled_index(
    root: Path,
    paths: Sequence[str],
    labels: Sequence[str],
    source: object,
    names: Mapping[str, str] | None = None,
) -> DatasetIndex:
    """Index the images in the given order. `names` maps each label to its class name, if that is known."""
    distinct, numbers = sorted(set(labels)), as_numbers(labels)
    if numbers and min(numbers.values()) < 0:
        raise UserError(f"{source} has the label {min(numbers.values())}. Numbered labels count from 0.")
    if numbers:
        distinct.sort(key=numbers.__getitem__)
    name_of = names or {label: str(numbers[label]) if numbers else label for label in distinct}
    classes = list(dict.fromkeys(name_of[label] for label in distinct))
    # Large, sparse numbers are class names, such as product codes, and not class indices.
    is_numbered = bool(numbers and not names and max(numbers.values()) <= max(1000, 4 * len(distinct)))
    if numbers and is_numbered:
        classes = [str(number) for number in range(max(numbers.values()) + 1)]
    if numbers and names:
        classes = _with_gaps({numbers[label]: names[label] for label in distinct})
    label_of = {name: number for number, name in enumerate(classes)}
    return replace(
        DatasetIndex.of(root, classes, paths, None, [label_of[name_of[label]] for label in labels]),
        is_numbered=is_numbered,
        numbers={numbers[label]: name_of[label] for label in distinct} if numbers and names else {},
    )


def by_text(root: Path, source: object) -> Classify:
    """For labels that are the classes' names or numbers."""
    return lambda labels: labelled_index(root, [""] * len(labels), list(map(str, labels)), source)


def _with_gaps(names: dict[int, str]) -> list[str]:
    """The classes by number. A list that counts from 0 or 1 keeps a place for each number that it skips."""
    first, last = min(names), max(names)
    if first > 1 or last - first >= 2 * len(names):
        return [names[number] for number in sorted(names)]
    return [names.get(number, f"number {number}") for number in range(first, last + 1)]


def with_gap_names(index: DatasetIndex, classes: Sequence[str]) -> DatasetIndex:
    """A class that the training list skipped is known to the model only by its number."""
    gaps = set(classes) - set(index.classes)
    renamed = {name: f"number {n}" for n, name in index.numbers.items() if f"number {n}" in gaps}
    if not renamed:
        return index
    return replace(index, classes=tuple(renamed.get(name, name) for name in index.classes))


def index_by_names(root: Path, labels: Sequence[int], names: Sequence[str], source: Path) -> DatasetIndex:
    """An index with a row for each label, which is a position in `names`."""
    if unknown := [label for label in labels if type(label) is not int or not 0 <= label < len(names)]:
        raise UserError(f"{source} names {len(names)} classes, but there is the label {first_few(unknown)}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{source} gives several labels the name {first_few(repeated)}.")
    return replace(
        DatasetIndex.of(root, names, [""] * len(labels), None, labels),
        is_numbered=list(names) == list(map(str, range(len(names)))),
        numbers=dict(enumerate(names)),
    )


def class_folders_of(paths: list[str]) -> list[str]:
    """Each path's first folder below the paths' common parent; empty unless every path has one."""
    first, last = min(paths), max(paths)  # the common prefix of these two is that of all paths
    shared = max(
        end for end in range(len(first) + 1) if first[:end] == last[:end] and first[:end][-1:] in "/"
    )
    parts = [path[shared:].partition("/") for path in paths]
    return [folder for folder, _, _ in parts] if all(slash for _, slash, _ in parts) else []


def check_class_count(count: int, source: object) -> None:
    if count > MAX_CLASSES:
        raise UserError(f"{source} has {count:,} classes, which is above the limit of {MAX_CLASSES:,}.")


def check_spellings(index: DatasetIndex) -> None:
    """Refuse classes such as `cat` beside `Cat`, unless the dataset has its own list of their names."""
    spellings = defaultdict(list)
    for name in [] if index.numbers else index.classes:
        spellings[
            re.sub(r"(?<=\D)[\s._-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
        ].append(name)
    # Letters may be told apart by their case, and ImageNet has both a dog and a garment of this name.
    similar = [
        " and ".join(names)
        for key, names in spellings.items()
        if len(names) > 1 < len(key) and key != "cardigan"
    ]
    if similar:
        raise UserError(
            f"{index.root} has classes that are nearly the same: {first_few(similar)}. Spell each class in "
            "one way. If they do differ, list all classes in a file, and give it to --class-map."
        )
