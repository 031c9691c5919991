"""Class maps: one class name a line, in label order."""

import re
from pathlib import Path

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import read_text

# LOC_synset_mapping.txt and synset_words.txt follow each WordNet id with a description.
_DESCRIBED_WORDNET_ID = re.compile(r"(n\d{8})[\s,;:].*")


def read_class_map(path: Path, folder_names: frozenset[str] = frozenset()) -> list[str]:
    """A line that is one of `folder_names` is taken as it stands."""
    lines = read_text(path, "class map").rstrip().split("\n")
    if lines == [""]:
        raise UserError(f"The class map {path} is empty.")
    line_of: dict[str, int] = {}
    for number, line in enumerate(lines, start=1):
        name = line if line in folder_names else _bare_name(line.strip(), folder_names)
        if not name:
            raise UserError(
                f"Line {number} of the class map {path} is empty, which leaves the labels after it in doubt. "
                "Give one class name a line."
            )
        if name in line_of:
            raise UserError(f"The class map {path} has {name!r} on lines {line_of[name]} and {number}.")
        line_of[name] = number
    return list(line_of)


def _bare_name(line: str, folder_names: frozenset[str]) -> str:
    if line in folder_names:
        return line
    if len(line) > 1 and line[0] == line[-1] == '"':
        line = line[1:-1].strip()
    described = _DESCRIBED_WORDNET_ID.fullmatch(line)
    return described[1] if described and line not in folder_names else line
