"""Which columns of a table could hold the labels."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dali_imagenet.pipelines.sources.label_table import (
    LABEL_HEADINGS,
    NotALabelFileError,
    Table,
    normalized_heading,
    unclosed_quote,
)
from dali_imagenet.pipelines.sources.labels import WHOLE_NUMBER
from dali_imagenet.pipelines.sources.names import words_of
from dali_imagenet.pipelines.sources.split_columns import MARKS, MINUS_ONE, ONE, ZERO, split_columns
from dali_imagenet.pipelines.sources.tag_rules import cleaned_name, looks_like_tags, only_item, parsed_list
from dali_imagenet.utils.errors import UserError, first_few, shortened

# A column with one of these words in its heading describes an image, and does not classify it.
_NEVER_LABELS = {
    "width", "height", "weight", "xmin", "xmax", "ymin", "ymax", "bbox", "box", "roi", "bytes", "filesize",
    "md5", "sha", "hash", "checksum", "url", "link", "caption", "date", "time", "timestamp", "created",
    "updated", "unnamed", "row", "fold", "kfold", "confidence", "probability",
}  # fmt: skip
# Nor does one with these, unless the images have no other label.
_OTHER_WORDS = _NEVER_LABELS | {
    "format", "extension", "source", "license", "licence", "author", "photographer", "credit", "attribution",
    "copyright", "annotator", "annotation", "text", "description", "title", "note", "notes", "comment",
    "year", "camera", "patient", "subject",
}  # fmt: skip
_LABEL_WORDS = re.compile(
    r"\b(label\w*|class(es)?|categor\w+|targets?|annotations?|truth|gt|diagnos\w+|dx|disease|findings?|grade"
    r"|species|breed|emotion|tags)\b"
)
_ROW_HEADINGS = ("id", "index", "idx", "imageid", "number", "no")
_NEVER_TAGS = {*_ROW_HEADINGS, "fold", "kfold", "weight", "confidence"}  # though they hold only 0 and 1
UNKNOWN_WORDS = {"", "#n/a", "n/a", "na", "nan", "null", "?"}
_LABEL_WITH_BOXES = re.compile(r"n\d{8}(\s+(n\d{8}|-?\d+))+")  # Kaggle's and Tiny ImageNet's
_STRUCTURE = re.compile(r"\[.*\]|\{.*\}")


class NoSuchColumnError(NotALabelFileError):
    """A table lists images, but lacks the column that the user has named."""


@dataclass(frozen=True)
class LabelColumn:
    """One way to take labels from a table: a column, or a run of columns with a 0 or 1 for each class."""

    name: str  # as --label-column takes it
    cells: list[str]  # by row
    is_marked: bool = False  # its heading or the user says that it has the labels
    marks: tuple[int, ...] = ()  # the 0/1 columns, if it is a run of those
    has_several: bool = False  # some row marks several of them

    @property
    def may_have_tags(self) -> bool:
        return self.has_several or (not self.marks and self._has_tag_text)

    @cached_property
    def _has_tag_text(self) -> bool:
        texts = set(map(without_boxes, set(self.cells)))
        return any(len(parsed_list(text) or ()) > 1 for text in texts) or looks_like_tags(texts)

    @property
    def flag(self) -> str:
        return f"--label-column {shlex.quote(self.name)}"


def label_columns(table: Table, wanted: str | None) -> list[LabelColumn]:
    """The columns that could be the labels, and sort the images in different ways. `wanted` is the user's."""
    if wanted and (column := _named_column(table, wanted)):
        return [column]
    splits = split_columns(table)
    others = [
        column
        for column, cells in enumerate(table.columns)
        if column not in (table.file_column, *splits) and (table.heading(column) or not table.headings)
        if table.headings or any(cells)
    ]
    found = _marked_columns(table, others) or _unmarked_columns(table, others)
    if not table.headings:  # nothing says what its columns are, and another split's may differ more
        return found
    distinct: list[LabelColumn] = []
    for column in found:
        if not any(same_grouping(column.cells, earlier.cells) for earlier in distinct):
            distinct.append(column)
    return distinct


def only_column(table: Table) -> LabelColumn | None:
    """The second of two columns, for images that have no other label. Its heading may be an unlikely one."""
    if len(table.columns) != 2 or split_columns(table):
        return None
    column = 1 - table.file_column
    cells = table.columns[column]
    if len(set(cells)) == len(cells) or not _NEVER_LABELS.isdisjoint(words_of(table.heading(column))):
        return None
    return LabelColumn(table.name_of(column), cells)


def speaks_of_labels(table: Table, column: LabelColumn) -> bool:
    """Whether a column may be meant as labels, as opposed to a fact such as a patient's age."""
    words = " ".join(words_of(f"{table.path.stem} {column.name}"))
    return column.is_marked or not table.headings or bool(_LABEL_WORDS.search(words))


def same_grouping(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two labellings differ only in the names of their classes."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def check_files(table: Table, column: LabelColumn) -> None:
    if "" in table.files:
        row = table.files.index("")
        raise UserError(
            f"{table.path}, line {table.line_numbers[row]}: it has the label {column.cells[row]!r}, but no "
            "file."
        )


def checked_labels(table: Table, column: LabelColumn) -> list[str]:
    """Each row's label. A row that has none, or several, is an error."""
    cleaned: dict[str, str] = {}
    check_files(table, column)
    for line, file, label in zip(table.line_numbers, table.files, column.cells, strict=True):
        if label not in cleaned:
            cleaned[label] = _cleaned(table, line, file, label)
    if set(cleaned.values()) == {"-1", "1"}:  # no and yes, as in CelebA
        cleaned = {cell: label.replace("-1", "0") for cell, label in cleaned.items()}
    labels = [cleaned[label] for label in column.cells]
    # One typo among numbered labels would make all of them count as class names.
    words = Counter({label: n for label, n in Counter(labels).items() if not WHOLE_NUMBER.fullmatch(label)})
    if 0 < words.total() <= len(labels) / 5 and max(words.values()) == 1 and not column.may_have_tags:
        row = labels.index(next(iter(words)))
        raise UserError(
            f"{table.path}, line {table.line_numbers[row]}: the label is {labels[row]!r}, but the others are "
            "whole numbers."
        )
    return labels


def _named_column(table: Table, wanted: str) -> LabelColumn | None:
    """None for a table that has no header and no choice, as one split's may."""
    if (column := table.find_column(wanted)) not in (None, table.file_column):
        assert column is not None
        return LabelColumn(table.name_of(column), table.columns[column], is_marked=True)
    first, last = (table.find_column(name) for name in wanted.partition(":")[::2])
    if first is not None and last is not None and first < last:
        taken = (table.file_column, *split_columns(table))
        # A column of text may stand between those of the classes.
        run = [
            c for c in range(first, last + 1) if c in (first, last) or _is_meant_as_marks(table.columns[c])
        ]
        return _marks(table, [column for column in run if column not in taken])
    if not table.headings and len(table.columns) <= 2:
        return None
    names = [table.name_of(column) for column in range(len(table.columns)) if column != table.file_column]
    raise NoSuchColumnError(
        f"--label-column: {table.path} has no column {wanted!r} beside its files. It has "
        f"{first_few(names, 12)}."
    )


def _marked_columns(table: Table, others: list[int]) -> list[LabelColumn]:
    if table.path.name == "_classes.csv":  # Roboflow's
        return [_marks(table, others)]
    if table.path.stem.lower().endswith("_annotations") and not table.headings:  # Tiny ImageNet's has boxes
        known = others[:1]
    else:
        headings = {column: normalized_heading(table.heading(column)) for column in others}
        known = [column for name in LABEL_HEADINGS for column in others if headings[column] == name]
        # Beside x, y is a coordinate. ChestX-ray14's heading PixelSpacing[x,y] is two cells.
        if "x" in headings.values() or any(heading.endswith("[x") for heading in table.headings):
            known = [column for column in known if headings[column] != "y"]
        if known and headings[known[0]] == "label":
            known = known[:1]
    return [LabelColumn(table.name_of(column), table.columns[column], is_marked=True) for column in known]


def _unmarked_columns(table: Table, others: list[int]) -> list[LabelColumn]:
    binary = [column for column in others if set(table.columns[column]) <= MARKS]
    if len(binary) == len(others) > 1 and table.headings and _has_one_mark_a_row(table, binary):
        return [_marks(table, binary)]
    likely = [
        column
        for column in others
        if _OTHER_WORDS.isdisjoint(words_of(table.heading(column)))
        and normalized_heading(table.heading(column)) not in _ROW_HEADINGS
    ]
    found = []
    classes = [column for column in binary if column in likely]
    tags = [c for c in others if may_name_a_tag(table.heading(c)) and _is_meant_as_marks(table.columns[c])]
    if len(classes) > 1 and table.headings and _has_one_mark_a_row(table, classes):
        found.append(_marks(table, classes, is_marked=classes == likely))
        likely = [column for column in likely if column not in classes]
    elif len(set(tags) & set(likely)) > 1 and (table.headings or tags == others):
        # A column in which no value repeats, such as a study's number, is no rival.
        rivals = [c for c in likely if c not in tags and 1 < len(set(table.columns[c])) < len(table.files)]
        run = _marks(table, tags, is_marked=not rivals)
        if (run.has_several and not rivals) or (table.headings and len(classes) > 1 and classes == likely):
            return [run]
        if run.has_several:
            found.append(run)
    varied = [column for column in likely if len(set(table.columns[column])) > 1]
    columns = varied if table.headings and (varied or found) else likely
    return found + [LabelColumn(table.name_of(column), table.columns[column]) for column in columns]


def may_name_a_tag(heading: str) -> bool:
    return normalized_heading(heading) not in _NEVER_TAGS


def _has_one_mark_a_row(table: Table, columns: list[int]) -> bool:
    rows = zip(*(table.columns[column] for column in columns), strict=True)
    return all(sum(cell in ONE for cell in row) == 1 for row in rows)


def _is_meant_as_marks(cells: list[str]) -> bool:
    """A few slips, such as NaN, must not make a class drop out unnoticed. Other whole numbers are counts."""
    counts = Counter(filter(None, cells))
    odd = {cell: count for cell, count in counts.items() if cell not in MARKS}
    share = 0.02 if any(map(WHOLE_NUMBER.fullmatch, odd)) else 0.5
    return sum(odd.values()) <= share * counts.total()


def check_marks(table: Table, column: LabelColumn) -> None:
    for place in column.marks:
        name, cells = table.name_of(place), table.columns[place]
        if not MARKS.issuperset(cells):
            row = next(row for row, cell in enumerate(cells) if cell not in MARKS)
            raise NotALabelFileError(
                f"{table.path}, line {table.line_numbers[row]}: {shortened(name)} is "
                f"{shortened(cells[row])}, not 0 or 1. Correct the cell. To learn only that column, give "
                f"--label-column {shlex.quote(name)}."
            )


def _marks(table: Table, columns: Sequence[int], is_marked: bool = True) -> LabelColumn:
    """A run of 0/1 columns. A row's cell has the names of those that it marks."""
    names: list[list[str]] = [[] for _ in table.files]
    values: set[str] = set()
    for column in columns:
        name, cells = table.name_of(column), table.columns[column]
        values.update(cells)
        for row in [row for row, cell in enumerate(cells) if cell in ONE]:
            names[row].append(name)
    has_uncertain = not values.isdisjoint(MINUS_ONE) and not values.isdisjoint(ZERO)
    return LabelColumn(
        f"{table.name_of(columns[0])}:{table.name_of(columns[-1])}",
        ["|".join(row) for row in names],
        is_marked,
        marks=tuple(columns),
        has_several=has_uncertain or any(len(row) > 1 for row in names),
    )


def without_boxes(label: str) -> str:
    if not _LABEL_WITH_BOXES.fullmatch(label):
        return label
    return " ".join(dict.fromkeys(word for word in label.split() if word.startswith("n")))


def _cleaned(table: Table, line: int, file: str, label: str) -> str:
    if "\n" in label:
        raise unclosed_quote(table.path, line)
    if label.lower() in UNKNOWN_WORDS:
        advice = "" if label else " If images have any number of tags, give --multi-label."
        raise UserError(
            f"{table.path}, line {line}: {shortened(file)} has no label. Give it one, or remove the line."
            + advice
        )
    if item := only_item(label):
        return item
    if _STRUCTURE.fullmatch(label):
        raise UserError(
            f"{table.path}, line {line}: the label of {shortened(file)} is {shortened(label)}. Give every "
            "image a class name, or every image a list of names."
        )
    return cleaned_name(without_boxes(label))
