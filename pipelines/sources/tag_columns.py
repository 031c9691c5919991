"""The tags in a table: a column of text or of lists, a 0/1 column for each class, or repeated rows."""

from collections.abc import Sequence

from dali_imagenet.pipelines.sources.label_columns import (
    MINUS_ONE,
    UNKNOWN_WORDS,
    LabelColumn,
    without_boxes,
)
from dali_imagenet.pipelines.sources.label_table import Table, normalized_heading, unclosed_quote
from dali_imagenet.pipelines.sources.split_columns import ONE, ZERO
from dali_imagenet.pipelines.sources.tag_rules import (
    TagNames,
    TagRules,
    cleaned_name,
    parsed_list,
    single_label_error,
    tags_of_lists,
    tags_of_texts,
)
from dali_imagenet.utils.errors import UserError, shortened


def tags_of_rows(
    table: Table, column: LabelColumn, rules: TagRules, has_repeats: bool
) -> list[TagNames] | None:
    """Each row's tags. None if the column has one class for each image."""
    source = f"Column {shortened(column.name)} of {table.path}"
    if column.marks:
        return _marked_tags(table, column, rules)
    texts = {cell: without_boxes(cell) for cell in set(column.cells)}
    lists = {cell: parsed_list(cell) for cell in texts if cell}
    tags_of: dict[str, TagNames] | None
    if lists and None not in lists.values():
        tags_of = {cell: tuple(filter(None, map(cleaned_name, items or ()))) for cell, items in lists.items()}
        if not tags_of_lists(tags_of.values(), rules, source):
            return None
        _refuse_cells(table, column, {""}, "has no label. Write [] if it has no tag, or remove the line")
    elif structured := {cell for cell in texts if cell[:1] + cell[-1:] in ("[]", "{}")}:
        if rules.multi_label:
            _refuse_cells(
                table, column, structured, "has a label that is not a list of names, as all must be"
            )
        return None
    else:
        if (by_text := tags_of_texts(set(texts.values()), rules, source, has_repeats)) is None:
            return None
        tags_of = {cell: by_text[text] for cell, text in texts.items()}
        unknown = {cell for cell in texts if cell and cell.lower() in UNKNOWN_WORDS}
        _refuse_cells(
            table, column, unknown, "has no label. Empty the cell if it has no tag, or remove the line"
        )
        if broken := [cell for cell in texts if "\n" in cell]:
            raise unclosed_quote(table.path, table.line_numbers[column.cells.index(broken[0])])
    rows = [tags_of[cell] for cell in column.cells]
    return _confirmed(table, rows, rules)


def classes_of_columns(table: Table, column: LabelColumn) -> list[str]:
    """The class of each 0/1 column. Those without a heading are numbered from 0."""
    names = [cleaned_name(table.heading(place)) or str(number) for number, place in enumerate(column.marks)]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{table.path} has several columns with the heading {shortened(repeated)}.")
    return names


def _marked_tags(table: Table, column: LabelColumn, rules: TagRules) -> list[TagNames] | None:
    if not column.has_several and not rules.multi_label:
        return None
    if rules.multi_label is False:
        raise single_label_error(f"{table.path} marks several of the columns {column.name} for one image.")
    values = set().union(*(table.columns[place] for place in column.marks))
    present = set(ONE)
    # In CelebA, -1 is the only way to say no. Beside 0 or blanks, as in CheXpert, it says "perhaps".
    if values & set(MINUS_ONE) and values & set(ZERO):
        meaning = (
            f"{table.path} has -1 beside 0 or empty cells in the columns {column.name}, so -1 is uncertain."
        )
        if _counts_uncertain(rules, meaning):
            present.update(MINUS_ONE)
    rows: list[list[str]] = [[] for _ in table.files]
    for name, place in zip(classes_of_columns(table, column), column.marks, strict=True):
        for row in [row for row, cell in enumerate(table.columns[place]) if cell in present]:
            rows[row].append(name)
    return list(map(tuple, rows))


def _confirmed(table: Table, rows: list[TagNames], rules: TagRules) -> list[TagNames]:
    """In Open Images, a row with the confidence 0 says that the image does not have the tag."""
    headings = list(map(normalized_heading, table.headings))
    if "confidence" not in headings:
        return rows
    cells, present = table.columns[headings.index("confidence")], {*ONE, ""}
    if between := sorted(set(cells) - present - set(ZERO)):
        meaning = (
            f"{table.path} has tags with a confidence other than 0 or 1, such as {shortened(between[0])}."
        )
        if _counts_uncertain(rules, meaning):
            present.update(between)
    return [tags if cell in present else () for tags, cell in zip(rows, cells, strict=True)]


def _counts_uncertain(rules: TagRules, meaning: str) -> bool:
    if rules.uncertain is None:
        raise UserError(
            f"{meaning} Choose one:\n"
            "  --uncertain-tags present  the image has such a tag\n"
            "  --uncertain-tags absent   it does not"
        )
    return rules.uncertain == "present"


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
