"""Tables as plain text, Markdown, LaTeX and CSV. A name stays text in each: it is never run or converted."""

import calendar
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dali_imagenet.utils.files import atomic_write
from dali_imagenet.utils.terminal import escaped

_MONTH = "|".join(f"{month[:3]}|{month}" for month in [*calendar.month_name[1:], "Sept"])
_FORMULA = re.compile(r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_NUMBER_DATE_OR_BOOLEAN = re.compile(
    r"true|false|(?=.*\d)[\d\s.,:/$%()-]+(e[+-]?\d+|[ap]m)?"
    rf"|({_MONTH})[ ./-]?\d+|\d+[ ./-]?({_MONTH})",
    re.IGNORECASE,
)
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&$!#@]|:(?! )")
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # Braces keep these from joining the line break or the character before them.
        **{character: f"{{{character}}}" for character in "[]*!?"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
    }
)


def table(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(escaped, row)) for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def markdown_table(rows: Sequence[Sequence[str]], caption: str) -> str:
    """The first row is the header."""
    header, *body = ([_as_markdown(cell) for cell in row] for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    return "\n".join([*lines, "", _as_markdown(caption), ""])


def latex_table(rows: Sequence[Sequence[str]], caption: str) -> str:
    """The first row is the header."""
    header, *body = (" & ".join(map(_as_latex, row)) + r" \\" for row in rows)
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_as_latex(caption)}}}",
        rf"\begin{{tabular}}{{l{'c' * (len(rows[0]) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _as_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escaped(text))


def _as_latex(text: str) -> str:
    latex = re.sub(r"-(?=-)", "-{}", escaped(text).translate(_LATEX))  # or two hyphens become a dash
    latex = re.sub(r"^\(", "{(}", latex)  # after a rule, booktabs would read it as an option
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", latex)  # a number's minus sign


def as_text(name: str) -> str:
    """Prefix an apostrophe if a spreadsheet would run or convert `name`.

    A name that starts with an apostrophe gets one too, so that the escaping can be undone.
    """
    is_converted = _NUMBER_DATE_OR_BOOLEAN.fullmatch(name) and not _PLAIN_INTEGER.fullmatch(name)
    return f"'{name}" if is_converted or _FORMULA.match(name) else name


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(header)
    write_lines(path, text.getvalue(), map(csv_line, rows))


def write_lines(path: Path, header: str, lines: Iterable[str]) -> None:
    """One at a time, since a table may be large. File names in it need not be valid UTF-8."""
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.write(header)
        file.writelines(lines)


def csv_line(row: Sequence[object]) -> str:
    # Some locales split cells at semicolons, which could start a formula in the middle of a name.
    may_split = any(isinstance(cell, str) and re.search(r"[;\t\r]", cell) for cell in row)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL if may_split else csv.QUOTE_MINIMAL)
    writer.writerow(map(_cell, row))
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str):
        return as_text(value)
    return f"{value:.6f}" if isinstance(value, float) else value
