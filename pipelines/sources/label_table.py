"""Parsing a label file into columns. Its delimiter, header and file column are found by image names."""

import csv
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Self

from dali_imagenet.pipelines.decode.formats import IMAGE_SUFFIXES
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import read_labels_text

LABEL_HEADINGS = (
    "label", "labels", "class", "classname", "labelname", "category", "target", "wnid", "synset",
    "predictionstring", "classid", "classindex", "labelid", "labelindex", "categoryid", "y", "cls",
    "finelabel",
)  # fmt: skip
AUDIT_COLUMNS = ("path", "class", "suggested", "suspicion", "group", "issues")
_FILE_HEADINGS = (
    "path", "filepath", "imagepath", "file", "filename", "image", "imagename", "imageid", "img", "id",
)  # fmt: skip
_SPACES = "  "  # columns between spaces, as opposed to one space between a file and its label
_DELIMITERS = ("\t", ";", ",", "|", _SPACES, " ")
_LINES_SAMPLED = 200
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_NAME_THEN_LABEL = re.compile(rf"(.*?(?:{_SUFFIX})\"?)\s+(.*)", re.IGNORECASE)
_ROW_INSIDE_QUOTES = re.compile(rf"\n.*(?:{_SUFFIX})", re.IGNORECASE)
_BARE_PATH = re.compile(r"[^\s,;|/\\]*[/\\][^\t,;|]+|[^\s,;|]+")
_NUMBER = re.compile(r"-?[\d.]+")
_EXISTS = 2  # the score of a cell that names an image which is there

_Line = tuple[int, list[str]]
NamesImage = Callable[[str], int]
"""Scores how likely a cell is to name an image; 0 if it does not."""


class NotALabelFileError(UserError):
    """The file is of another kind, as opposed to a label file with a mistake in it."""


@dataclass(frozen=True)
class Table:
    path: Path
    headings: list[str]  # empty if it has no header
    line_numbers: list[int]
    columns: list[list[str]]
    file_column: int

    @property
    def files(self) -> list[str]:
        return self.columns[self.file_column]

    def name_of(self, column: int) -> str:
        """As --label-column takes it."""
        return self.heading(column) or str(column + 1)

    def heading(self, column: int) -> str:
        return self.headings[column] if self.headings else ""

    def find_column(self, name: str) -> int | None:
        """By its heading, in any case, or else by its number from 1."""
        for spelling in (str, normalized_heading):
            if spelling(name) and spelling(name) in (headings := list(map(spelling, self.headings))):
                return headings.index(spelling(name))
        return next((column for column in range(len(self.columns)) if str(column + 1) == name), None)

    def with_rows(self, rows: list[int]) -> Self:
        columns = [[column[row] for row in rows] for column in self.columns]
        return replace(self, line_numbers=[self.line_numbers[row] for row in rows], columns=columns)


def read_table(path: Path, names_image: NamesImage, encoding: str | None = None) -> Table:
    text = read_labels_text(path, "label file", encoding)
    if path.suffix == ".jsonl":
        return _json_table(path, text)
    return _list_of_paths(path, text, names_image) or _delimited_table(path, text, names_image)


def normalized_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _table_of(path: Path, headings: list[str], lines: Iterable[_Line], file_column: int) -> Table:
    numbers: list[int] = []
    columns: list[list[str]] = [[] for _ in range(max(len(headings), file_column + 1))]
    for number, cells in lines:
        while len(columns) < len(cells):
            columns.append([""] * len(numbers))
        numbers.append(number)
        for place, column in enumerate(columns):
            cell = cells[place] if place < len(cells) else ""
            column.append(cell if place == file_column else sys.intern(cell))  # a million rows repeat labels
    padding = [""] * (len(columns) - len(headings)) if headings else []
    return Table(path, headings + padding, numbers, columns, file_column)


def _json_table(path: Path, text: str) -> Table:
    """Hugging Face's metadata.jsonl. A cell that is a list or an object is kept as JSON."""
    column_of, lines = {"file_name": 0}, []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            fields = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            raise UserError(f"{path}, line {number}: it is not valid JSON.") from None
        if fields is None:
            continue
        if not isinstance(fields, dict) or "file_name" not in fields:
            raise NotALabelFileError(f"{path}, line {number}: it has no `file_name`.")
        for key in fields:
            column_of.setdefault(key, len(column_of))
        values = (fields.get(key) for key in column_of)
        lines.append((number, ["" if value is None else str(value) for value in values]))
    if not lines:
        raise NotALabelFileError(f"{path} is empty.")
    return _table_of(path, list(column_of), lines, 0)


def _list_of_paths(path: Path, text: str, names_image: NamesImage) -> Table | None:
    """Food-101's lists have only paths."""

    def lines() -> Iterator[_Line]:
        for number, line in enumerate(io.StringIO(text), start=1):
            if (cell := line.strip()) and (names_image(cell) or not _is_comment_or_heading(cell)):
                yield number, [cell]

    sample = [cells[0] for _, cells in islice(lines(), _LINES_SAMPLED)]
    # In a table whose last cell is a path, a whole line may name an image too.
    paths = [cell for cell in sample if _BARE_PATH.fullmatch(cell) and names_image(cell) == _EXISTS]
    return _table_of(path, [], lines(), 0) if 2 * len(paths) > len(sample) else None


def _is_comment_or_heading(cell: str) -> bool:
    return cell.startswith("#") or normalized_heading(cell) in _FILE_HEADINGS


def _delimited_table(path: Path, text: str, names_image: NamesImage) -> Table:
    """The delimiter and the file column are chosen so that most cells name images."""
    samples = {
        candidate: list(islice(_lines(path, text, candidate, names_image), _LINES_SAMPLED))
        for candidate in _DELIMITERS
    }
    if not _has_columns(samples[_SPACES], names_image):
        samples[_SPACES] = []
    hits = {candidate: _image_columns(lines, names_image) for candidate, lines in samples.items()}
    delimiter = max(_DELIMITERS, key=lambda candidate: max(hits[candidate].values(), default=0))
    if not hits[delimiter]:
        raise NotALabelFileError(
            f"No line of {path} gives an image and a label. A line should look like `photo.jpg,cat` or "
            "`photo.jpg 3`, and a name without an extension must be that of an image that is there."
        )
    sample, columns = samples[delimiter], hits[delimiter]
    best_column = max(columns, key=lambda column: (columns[column], -column))
    start, headings = _find_start(sample, best_column, names_image)
    if delimiter == _SPACES and best_column == 0 and len(sample[start][1]) == len(headings) + 1:
        headings = ["", *headings]  # CelebA and R give the files' column no heading
    width = len(headings) or max(len(sample[start][1]), 2)

    def rows() -> Iterator[_Line]:
        for number, cells in islice(_lines(path, text, delimiter, names_image), start, None):
            is_comment = cells[0].startswith("#") and not any(map(names_image, cells))
            if is_comment or (headings and cells == sample[start - 1][1]):
                continue
            if len(cells) > width:
                raise UserError(
                    f"{path}, line {number}: it has more than {width} cells. Quote any that holds "
                    f"{delimiter!r}."
                )
            if "\n" in cells[min(best_column, len(cells) - 1)] or _ROW_INSIDE_QUOTES.search("".join(cells)):
                raise unclosed_quote(path, number)
            yield number, cells

    table = _table_of(path, headings, rows(), _file_column(headings, columns))
    if {"suggested", "suspicion"} <= set(map(normalized_heading, headings)):  # two of AUDIT_COLUMNS
        # `data audit` put an apostrophe before each name that a spreadsheet would run or convert.
        return replace(table, columns=[[cell.removeprefix("'") for cell in cells] for cells in table.columns])
    return table


def _has_columns(lines: list[_Line], names_image: NamesImage) -> bool:
    """Whether spaces divide more than two columns. Otherwise they are part of a file's name or of a label."""
    rows = [cells for _, cells in lines if any(map(names_image, cells))]
    if len({len(cells) for cells in rows}) != 1 or len(rows[0]) < 3:
        return False
    headers = (cells for _, cells in lines if len(cells) == len(rows[0]) and cells not in rows)
    if any(normalized_heading(cell) in _FILE_HEADINGS for cells in headers for cell in cells):
        return True
    return all(sum(not _NUMBER.fullmatch(cell) for cell in cells) <= 1 for cells in rows)


def _lines(path: Path, text: str, delimiter: str, names_image: NamesImage) -> Iterator[_Line]:
    """Yield each non-empty line's number and stripped cells, without trailing empty cells."""
    numbered: Iterator[_Line]
    if delimiter == _SPACES:
        numbered = enumerate(map(str.split, io.StringIO(text)), start=1)
    elif delimiter == " ":
        numbered = enumerate((_split_at_space(line, names_image) for line in io.StringIO(text)), start=1)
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
        raise unclosed_quote(path, reader.line_num) from None


def unclosed_quote(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: a quotation mark before it is never closed.")


def _split_at_space(line: str, names_image: NamesImage) -> list[str]:
    """Both a file's name and a label may have spaces in them."""
    line = line.strip()
    if match := _NAME_THEN_LABEL.fullmatch(line):
        cells = list(match.groups())
    else:
        cells = line.rsplit(None, 1)
        if len(cells) > 1 and not any(map(names_image, cells)):
            cells = line.split(None, 1)
    return [cell.strip('"') for cell in cells]


def _image_columns(lines: list[_Line], names_image: NamesImage) -> Counter[int]:
    scores: Counter[int] = Counter()
    for _, cells in lines:
        if sum(map(bool, cells)) > 1:
            scores += Counter({column: names_image(cell) for column, cell in enumerate(cells) if cell})
    return scores


def _find_start(lines: list[_Line], column: int, names_image: NamesImage) -> tuple[int, list[str]]:
    """Return the position of the first data row, and the headings above it, if there are any."""

    def is_heading(cells: list[str]) -> bool:
        return (
            any(normalized_heading(cell) in _FILE_HEADINGS for cell in cells)
            or normalized_heading(cells[column]) in LABEL_HEADINGS
        )

    def is_data(cells: list[str]) -> bool:
        return column < len(cells) and names_image(cells[column]) > 0

    start = next(position for position, (_, cells) in enumerate(lines) if is_data(cells))
    above = [
        position
        for position in range(start)
        if sum(map(bool, lines[position][1])) > 1 and column < len(lines[position][1])
    ]
    if headers := [position for position in above if is_heading(lines[position][1])]:
        return headers[-1] + 1, lines[headers[-1]][1]
    while start - 1 in above:
        cells = lines[start - 1][1]
        if len(cells) != len(lines[start][1]) or not re.search(r"\d", cells[column]):
            return start, cells
        start -= 1  # an id whose image is missing, to be reported as such
    return start, []


def _file_column(headings: list[str], columns: Counter[int]) -> int:
    """Ids such as 7 may name images in more than one column. Then the heading decides."""
    named = {
        normalized_heading(heading): column for column, heading in enumerate(headings) if column in columns
    }
    likely = (named[name] for name in _FILE_HEADINGS if name in named)
    return max(chain(likely, sorted(columns)), key=lambda column: 2 * columns[column] > max(columns.values()))
