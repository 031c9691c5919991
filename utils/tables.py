"""Tables, as plain text and as CSV files whose names stay text in a spreadsheet."""

import calendar
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dali_imagenet.utils.files import write_atomic

_MONTH = "|".join(f"{month[:3]}|{month}" for month in [*calendar.month_name[1:], "Sept"])
_FORMULA = re.compile(r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_OTHER_THAN_TEXT = re.compile(
    r"true|false|(?=.*\d)[\d\s.,:/$%()-]+(e[+-]?\d+|[ap]m)?"
    rf"|({_MONTH})[ ./-]?\d+|\d+[ ./-]?({_MONTH})",
    re.IGNORECASE,
)
_SHOWN_AS_WRITTEN = re.compile(r"0|[1-9]\d{0,10}")


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_text(name: str) -> str:
    """An apostrophe goes before what would be run or converted; and before an apostrophe, to be undone."""
    is_converted = _OTHER_THAN_TEXT.fullmatch(name) and not _SHOWN_AS_WRITTEN.fullmatch(name)
    return f"'{name}" if is_converted or _FORMULA.match(name) else name


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    plain, quoted = (
        csv.writer(text, lineterminator="\n", quoting=q) for q in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    )
    plain.writerow(header)
    for row in rows:
        # Some locales split cells at semicolons, which could start a formula in mid-name.
        may_split = any(isinstance(cell, str) and re.search(r"[;\t\r]", cell) for cell in row)
        (quoted if may_split else plain).writerow(map(_cell, row))
    write_atomic(path, text.getvalue())


def _cell(value: object) -> object:
    return as_text(value) if isinstance(value, str) else f"{value:.6f}" if isinstance(value, float) else value
