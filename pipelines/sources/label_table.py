"""Reading a table of files and labels, however it was saved."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from dali_imagenet.pipelines.decode.formats import IMAGE_SUFFIXES
from dali_imagenet.pipelines.sources.labels import WHOLE_NUMBER
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import read_text

_DELIMITERS = ("\t", ";", ",", "|", " ")
_LINES_SAMPLED = 200
_FILE_HEADINGS = (
    "path",
    "filepath",
    "imagepath",
    "file",
    "filename",
    "image",
    "imagename",
    "imageid",
    "img",
    "id",
)
_LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target", "wnid", "synset"),
    *("predictionstring", "classid", "classindex", "labelid", "labelindex", "categoryid", "y"),
)
_NO_LABEL = {"", "#n/a", "n/a", "na", "nan", "null", "?"}
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_NAME_THEN_LABEL = re.compile(rf"(.*?(?:{_SUFFIX})\"?)\s+(.*)", re.IGNORECASE)
_SWALLOWED_ROW = re.compile(rf"\n.*(?:{_SUFFIX})", re.IGNORECASE)
_LABEL_WITH_BOXES = re.compile(r"(n\d{8})(\s+(\1|-?\d+))+")  # Kaggle's and Tiny ImageNet's
_SEVERAL_LABELS = re.compile(r"n?\d+(\s+n?\d+)+")

_Line = tuple[int, list[str]]
NamesImage = Callable[[str], int]
"""How surely a cell names an image; 0 if it does not."""


class Row(NamedTuple):
    line: int
    file: str
    label: str


class NotALabelFileError(UserError):
    """It is some other kind of file, and not a label file with a slip in it."""


def read_label_table(path: Path, names_image: NamesImage) -> list[Row]:
    """The delimiter and the file column are those that make cells name images."""
    text = read_text(path, "label file", fallback="cp1252")
    samples = {mark: list(islice(_lines(path, text, mark), _LINES_SAMPLED)) for mark in _DELIMITERS}
    hits = {mark: _image_columns(lines, names_image) for mark, lines in samples.items()}
    delimiter = max(_DELIMITERS, key=lambda mark: max(hits[mark].values(), default=0))
    if not hits[delimiter]:
        raise NotALabelFileError(
            f"No line of {path} gives an image and a label. A line should look like `photo.jpg,cat` or "
            "`photo.jpg 3`, and a name without an extension must be that of an image that is there."
        )
    sample, columns = samples[delimiter], hits[delimiter]
    start, headings = _find_start(
        sample, max(columns, key=lambda column: (columns[column], -column)), names_image
    )
    file_column = _file_column(headings, columns)
    label_column, *rivals = _label_columns(path, headings, file_column, sample[start][1])
    width = len(headings) or (0 if _is_annotations(path) else max(file_column, label_column) + 1)

    rows, pairs = [], set()
    for number, cells in islice(_lines(path, text, delimiter), start, None):
        is_comment = cells[0].startswith("#") and not any(map(names_image, cells))
        if is_comment or (headings and cells == sample[start - 1][1]):
            continue
        if width and len(cells) > width and any(cells[width:]) and (not headings or delimiter != " "):
            raise UserError(
                f"{path}, line {number}: it has more than {width} cells. Quote any that holds {delimiter!r}."
            )
        cells += [""] * (max(file_column, label_column, *rivals) + 1 - len(cells))
        if "\n" in cells[label_column] + cells[file_column] or _SWALLOWED_ROW.search("".join(cells)):
            raise _unclosed_quote(path, number)
        rows.append(_row(path, number, cells[file_column], cells[label_column]))
        pairs |= {(rival, rows[-1].label, cells[rival]) for rival in rivals}
    for rival in rivals:
        found = [pair[1:] for pair in pairs if pair[0] == rival]
        if not len(found) == len(dict(found)) == len({other for _, other in found}):
            raise UserError(
                f"{path} has the columns {headings[label_column]!r} and {headings[rival]!r}, which sort the "
                "images differently. Name the one to use `label`."
            )
    _refuse_stray_words(path, rows)
    return rows


def _refuse_stray_words(path: Path, rows: list[Row]) -> None:
    """One slip among numbers would turn them all into names."""
    words = Counter(label for label in (row.label for row in rows) if not WHOLE_NUMBER.fullmatch(label))
    if 0 < words.total() <= len(rows) / 5 and max(words.values()) == 1:
        row = next(row for row in rows if row.label in words)
        raise UserError(
            f"{path}, line {row.line}: the label is {row.label!r}, but the others are whole numbers."
        )


def _lines(path: Path, text: str, delimiter: str) -> Iterator[_Line]:
    """The lines that hold anything, as stripped cells without the empty ones at the end."""
    if delimiter == " ":
        numbered = ((number, _split_at_space(line)) for number, line in enumerate(io.StringIO(text), start=1))
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        numbered = ((reader.line_num, cells) for cells in reader)
    try:
        for number, cells in numbered:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells
    except csv.Error:
        raise _unclosed_quote(path, reader.line_num) from None


def _unclosed_quote(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: a quotation mark before it is never closed.")


def _split_at_space(line: str) -> list[str]:
    line = line.strip()
    match = _NAME_THEN_LABEL.fullmatch(line)
    return [cell.strip('"') for cell in (match.groups() if match else line.rsplit(None, 1))]


def _image_columns(lines: list[_Line], names_image: NamesImage) -> Counter[int]:
    scores: Counter[int] = Counter()
    for _, cells in lines:
        if sum(map(bool, cells)) > 1:
            scores += Counter({column: names_image(cell) for column, cell in enumerate(cells) if cell})
    return scores


def _find_start(lines: list[_Line], column: int, names_image: NamesImage) -> tuple[int, list[str]]:
    """The place of the first row of data, and the headings above it, if there are any."""

    def is_heading(cells: list[str]) -> bool:
        return (
            any(_plain(cell) in _FILE_HEADINGS for cell in cells) or _plain(cells[column]) in _LABEL_HEADINGS
        )

    def is_data(cells: list[str]) -> bool:
        return column < len(cells) and names_image(cells[column]) > 0

    start = next(place for place, (_, cells) in enumerate(lines) if is_data(cells))
    above = [
        place
        for place in range(start)
        if sum(map(bool, lines[place][1])) > 1 and column < len(lines[place][1])
    ]
    if headers := [place for place in above if is_heading(lines[place][1])]:
        return headers[-1] + 1, lines[headers[-1]][1]
    while start - 1 in above:
        cells = lines[start - 1][1]
        if len(cells) != len(lines[start][1]) or not re.search(r"\d", cells[column]):
            return start, cells
        start -= 1  # an id whose image is missing, to be reported as such
    return start, []


def _file_column(headings: list[str], columns: Counter[int]) -> int:
    """Ids such as 7 may name images in more than one column. Then the heading decides."""
    named = {_plain(heading): column for column, heading in enumerate(headings) if column in columns}
    likely = (named[name] for name in _FILE_HEADINGS if name in named)
    return max(chain(likely, sorted(columns)), key=lambda column: 2 * columns[column] > max(columns.values()))


def _label_columns(path: Path, headings: list[str], file_column: int, first_row: list[str]) -> list[int]:
    """The one to use, then any others that might be meant as well."""
    others = [column for column, cell in enumerate(headings or first_row) if cell and column != file_column]
    known = [
        column
        for name in _LABEL_HEADINGS
        for column in others
        if headings and _plain(headings[column]) == name
    ]
    if known:
        return known[:1] if _plain(headings[known[0]]) == "label" else known
    if len(others) == 1 or (others and _is_annotations(path)):
        return others[:1]
    if len(first_row) == 1:
        return [1]
    raise NotALabelFileError(
        f"{path} has the columns {', '.join(map(repr, headings or first_row))}, and it is not clear "
        "which holds the label. Give it a header that names that column `label`."
    )


def _row(path: Path, line: int, file: str, label: str) -> Row:
    if not file:
        raise UserError(f"{path}, line {line}: it has the label {label!r}, but no file.")
    if label.lower() in _NO_LABEL:
        raise UserError(f"{path}, line {line}: {file} has no label. Give it one, or remove the line.")
    if boxes := _LABEL_WITH_BOXES.fullmatch(label):
        label = boxes[1]
    elif _SEVERAL_LABELS.fullmatch(label):
        raise NotALabelFileError(
            f"{path}, line {line}: {file} has several labels ({label}). An image takes one."
        )
    return Row(line, file, unicodedata.normalize("NFC", label).replace("\xa0", " "))


def _is_annotations(path: Path) -> bool:
    """Tiny ImageNet's file has no header, and a box after each label."""
    return path.stem.lower().endswith("_annotations")


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
