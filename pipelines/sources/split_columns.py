"""Which columns of a table divide its rows into splits, and which split each row is in.

A split column has the splits' names, and is known by its heading or by those names. Or it is true or false,
as is_valid is, and then a table may have several.
"""

import difflib

from dali_imagenet.pipelines.sources.label_table import LABEL_HEADINGS, Table, normalized_heading
from dali_imagenet.pipelines.sources.names import TEST, TRAIN, VAL, role_in_name, words_of
from dali_imagenet.pipelines.sources.shard_columns import SPLIT_COLUMNS, split_of_value
from dali_imagenet.utils.errors import UserError, first_few, shortened

ONE = ("1", "1.0", "1,0", "True", "TRUE", "true")
ZERO = ("0", "0.0", "0,0", "False", "FALSE", "false", "")
MINUS_ONE = ("-1", "-1.0", "-1,0")
MARKS = frozenset({*ONE, *ZERO, *MINUS_ONE})  # what a column for one class may hold
_TRUE, _FALSE = {*ONE, "t", "yes", "y"}, {*ZERO, "f", "no", "n"}
_SPELLINGS = ("train", "training", "val", "valid", "validation", "test", "testing")
_MAX_SPLITS = 12  # a column with more values has paths or classes


class SplitColumnError(UserError):
    """A table divides its rows into splits, but those of one split cannot be taken from it."""


def split_columns(table: Table) -> list[int]:
    """The column with the splits' names, or else those that are true or false."""
    columns = [
        column
        for column in range(len(table.columns))
        if column != table.file_column and normalized_heading(table.heading(column)) not in LABEL_HEADINGS
    ]
    if named := [column for column in columns if _names_splits(table, column)]:
        return [max(named, key=lambda column: is_split_heading(table.heading(column)))]
    return [column for column in columns if _is_flag(table, column)]


def splits_of_rows(table: Table) -> list[str]:
    """Each row's split; empty if the table has no such column."""
    if not (columns := split_columns(table)):
        return []
    if _names_splits(table, columns[0]):
        return table.columns[columns[0]]
    flags = {_flagged_role(table.heading(column)) or "": table.columns[column] for column in columns}
    otherwise = next((role for role in (TRAIN, TEST, VAL) if role not in flags), "")
    return [
        next((role for role, cells in flags.items() if cells[row].lower() in _TRUE), otherwise)
        for row in range(len(table.files))
    ]


def check_splits_of_rows(table: Table, splits: list[str]) -> None:
    """A row with no split, or with a misspelt one, would be in none."""
    values = dict.fromkeys(splits)
    known = sorted(filter(role_in_name, values))
    for value in values:
        is_typo = value not in known and difflib.get_close_matches(value.lower(), _SPELLINGS, cutoff=0.75)
        if not value or (known and is_typo):
            row = splits.index(value)
            problem = f"is in the split {value!r}, beside {first_few(known)}" if value else "has no split"
            raise SplitColumnError(
                f"{table.path}, line {table.line_numbers[row]}: {shortened(table.files[row])} {problem}. "
                "Correct the line, or remove it."
            )


def matching_splits(splits: list[str], names: tuple[str, ...], role: str | None) -> set[str]:
    """The values of a split column that stand for a split with these names, or else for its role."""
    values, spellings = set(splits), set(map(split_of_value, names))
    named = {value for value in values if split_of_value(value) in spellings}
    return named or {value for value in values if role and role_in_name(value) == role}


def is_split_heading(heading: str) -> bool:
    """Whether a column with this heading could divide the rows."""
    words = words_of(heading)
    return " ".join(words) in SPLIT_COLUMNS or "split" in words or bool(_flagged_role(heading))


def _names_splits(table: Table, column: int) -> bool:
    heading, values = normalized_heading(table.heading(column)), set(table.columns[column]) - {""}
    has_others = len(table.columns) > 2  # otherwise this column may be the label
    if heading in ("split", "partition") or (heading == "subset" and has_others):
        return True
    if len(values) > _MAX_SPLITS or not (named := set(filter(role_in_name, values))):
        return False
    if is_split_heading(table.heading(column)):
        return True
    plain = {value for value in named if value.isalpha()}
    if plain == values:
        return len(values) > 1 or has_others
    roles = set(map(role_in_name, named if has_others else plain))
    return len(roles) > 1 and 2 * len(named) >= len(values)


def _flagged_role(heading: str) -> str | None:
    """The split of the rows that are true in a column such as is_training_image or test."""
    word = normalized_heading(heading).removeprefix("is")
    return role_in_name(word) if word.isalpha() else None


def _is_flag(table: Table, column: int) -> bool:
    heading = table.heading(column)
    role = _flagged_role(heading)
    if not role or not {cell.lower() for cell in set(table.columns[column])} <= _TRUE | _FALSE:
        return False
    if heading.lower().startswith("is"):
        return True
    # A bare `test` or `train` may be the label, or one class among the columns bus, car and train.
    classes = [
        cells
        for other, cells in enumerate(table.columns)
        if other != table.file_column and set(cells) <= {*ONE, *ZERO}
        if normalized_heading(table.heading(other)) not in LABEL_HEADINGS
        if not _flagged_role(table.heading(other))
    ]
    rows = zip(table.columns[column], *classes, strict=True)
    is_one_hot = bool(classes) and all(sum(cell in ONE for cell in row) == 1 for row in rows)
    return len(table.columns) > 2 and not is_one_hot and not (role == TRAIN and len(classes) > 1)
