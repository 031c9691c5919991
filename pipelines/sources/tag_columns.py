"""The tags in a table: a column of text or of lists, a 0/1 column for each class, or repeated rows."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dali_imagenet.pipelines.sources.label_columns import (
    UNKNOWN_WORDS,
    LabelColumn,
    check_marks,
    without_boxes,
)
from dali_imagenet.pipelines.sources.label_table import Table, normalized_heading, unclosed_quote
from dali_imagenet.pipelines.sources.split_columns import ONE, ZERO
from dali_imagenet.pipelines.sources.tag_rules import (
    TagNames,
    TagRules,
    are_several,
    cleaned_name,
    counts_uncertain,
    items_of_lists,
    parsed_list,
    present_marks,
    single_label_error,
    tags_of_texts,
)
from dali_imagenet.utils.errors import UserError, shortened


class TableTags(NamedTuple):
    rows: list[TagNames]
    classes: Collection[str]  # with those that no row has


def table_tags(table: Table, column: LabelColumn, rules: TagRules) -> TableTags | None:
    """None if the column has one class for each image."""
    if column.marks:
        check_marks(table, column)
        return _marked_tags(table, column, rules)
    source, cells = f"Column {shortened(column.name)} of {table.path}", set(column.cells)
    lists = {cell: items for cell in cells if (items := parsed_list(cell)) is not None}
    tags_of: dict[str, TagNames] | None = None
    places = range(0)
    if lists and lists.keys() == cells - {""}:
        rows, places = items_of_lists(list(lists.values()), rules, source)
        if are_several(rows, rules, source):
            _refuse_cells(table, column, {""}, "has no label. Write [] if it has no tag, or remove the line")
            tags_of = {cell: tuple(map(str, row)) for cell, row in zip(lists, rows, strict=True)}
    elif others := {cell for cell in cells if cell[:1] + cell[-1:] in ("[]", "{}")}:
        if rules.multi_label:
            wrong = cells - lists.keys() if lists else others
            _refuse_cells(table, column, wrong, "has a label that is not a list of names")
    else:
        tags_of = _split_cells(table, column, rules, source)
    if tags_of is None:
        return None
    classes = {tag for tags in tags_of.values() for tag in tags}.union(map(str, places))
    return TableTags(_confirmed(table, [tags_of[cell] for cell in column.cells], rules), classes)


def _split_cells(
    table: Table, column: LabelColumn, rules: TagRules, source: str
) -> dict[str, TagNames] | None:
    texts = {cell: without_boxes(cell) for cell in set(column.cells)}
    has_repeats = bool(rules.multi_label) and len(set(table.files)) < len(table.files)
    if (tags_of := tags_of_texts(set(texts.values()), rules, source, has_repeats)) is None:
        return None
    unknown = {cell for cell in texts if cell and cell.lower() in UNKNOWN_WORDS}
    _refuse_cells(table, column, unknown, "has no label. Empty the cell if it has no tag, or remove the line")
    if broken := [cell for cell in texts if "\n" in cell]:
        raise unclosed_quote(table.path, table.line_numbers[column.cells.index(broken[0])])
    return {cell: tags_of[text] for cell, text in texts.items()}


def _classes_of_columns(table: Table, column: LabelColumn) -> list[str]:
    """The class of each 0/1 column. Those without a heading are numbered from 0."""
    names = [cleaned_name(table.heading(place)) or str(number) for number, place in enumerate(column.marks)]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{table.path} has several columns with the heading {shortened(repeated)}.")
    return names


def _marked_tags(table: Table, column: LabelColumn, rules: TagRules) -> TableTags | None:
    if not column.has_several and not rules.multi_label:
        return None
    if rules.multi_label is False:
        raise single_label_error(f"{table.path} marks several of the columns {column.name} for one image.")
    values = set().union(*(table.columns[place] for place in column.marks))
    present, classes = present_marks(values, rules, table.path), _classes_of_columns(table, column)
    rows: list[list[str]] = [[] for _ in table.files]
    for name, place in zip(classes, column.marks, strict=True):
        for row in [row for row, cell in enumerate(table.columns[place]) if cell in present]:
            rows[row].append(name)
    return TableTags(list(map(tuple, rows)), classes)


def _confirmed(table: Table, rows: list[TagNames], rules: TagRules) -> list[TagNames]:
    """In Open Images, a row with the confidence 0 says that the image does not have the tag."""
    headings = list(map(normalized_heading, table.headings))
    if "confidence" not in headings:
        return rows
    cells, present = table.columns[headings.index("confidence")], {*ONE, ""}
    if between := sorted(set(cells) - present - set(ZERO)):
        doubt = f"{table.path} has tags whose confidence is not 0 or 1, such as {shortened(between[0])}."
        if counts_uncertain(rules, doubt):
            present.update(between)
    return [tags if cell in present else () for tags, cell in zip(rows, cells, strict=True)]


def _refuse_cells(table: Table, column: LabelColumn, cells: set[str], problem: str) -> None:
    row = next((row for row, cell in enumerate(column.cells) if cell in cells), None) if cells else None
    if row is not None:
        raise UserError(
            f"{table.path}, line {table.line_numbers[row]}: {shortened(table.files[row])} {problem}."
        )


def tags_by_image(paths: Sequence[str], rows: Sequence[TagNames]) -> dict[str, TagNames]:
    """An image has the tags of all its rows. The path of a missing image is empty."""
    tags: dict[str, TagNames] = {}
    for path, row in zip(paths, rows, strict=True):
        if path:
            tags[path] = tags[path] + row if path in tags else row
    return tags
