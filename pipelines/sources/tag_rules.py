"""Whether labels are one class or several tags for each image, and which tags they stand for.

Every format asks here. Lists are tags, unless each has exactly one item. Text looks like tags if it holds `;`
or `|`, or if splitting it at commas or spaces gives fewer tags than it has distinct values. Such text could
also be class names, so the user must say which it is.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.labels import labelled_index
from dali_imagenet.pipelines.tags import Tags
from dali_imagenet.utils.errors import UserError, shortened

TagNames = tuple[str, ...]

_ALWAYS_SEPARATORS, _LIKELY_SEPARATORS = (r"[;|]",), (",", r"\s+")
_LIST_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,'"][^,'"]*)""")
_NUMBERS = re.compile(r"[\d\s,.-]*")
_NUMBER_LIST = re.compile(r"n?\d+(\s+n?\d+)+")  # Human Protein Atlas has 16 0


@dataclass(frozen=True)
class TagRules:
    """What the user, or the model, says of a split's labels."""

    multi_label: bool | None = None  # None leaves it to the labels
    uncertain: str | None = None  # "present" or "absent"
    known: TagNames = ()  # the model's classes, which tell how to split a small set's text

    @property
    def cache_key(self) -> str:
        return "" if self == TagRules() else f"-{xxh3_64_hexdigest(ascii(self).encode())}"


def parsed_list(text: str) -> TagNames | None:
    """The items of a list as JSON, Python or NumPy prints it. None for other text."""
    if not (text.startswith("[") and text.endswith("]")) or "{" in text:
        return None
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        return tuple(map(str, items)) if all(type(item) in (str, int, float) for item in items) else None
    inside = text[1:-1]
    if _NUMBERS.fullmatch(inside):
        return tuple(inside.replace(",", " ").split())
    if inside.lstrip().startswith(("[", "(")):
        return None
    matches = _LIST_ITEM.finditer(inside)
    return tuple(re.sub(r"\\(['\"\\])", r"\1", match[match.lastindex or 0]) for match in matches)


def looks_like_tags(texts: Collection[str]) -> bool:
    """`texts` are a column's distinct values."""
    return _evident_separator(texts) is not None


def tags_of_lists(lists: Collection[Sequence[object]], rules: TagRules, source: object) -> bool:
    """Whether these lists make the split multi-label."""
    several = next((items for items in lists if len(items) != 1), None)
    if several is not None and rules.multi_label is False:
        raise single_label_error(f"{source} gives an image {len(several)} labels.")
    return several is not None or bool(rules.multi_label)


def single_label_error(problem: str) -> UserError:
    return UserError(
        f"{problem} That does not go with --no-multi-label, nor with a model or a training split that has "
        "one label for each image. To train on tags, give --multi-label."
    )


def tags_of_texts(
    texts: Collection[str], rules: TagRules, source: object, has_repeats: bool = False
) -> dict[str, TagNames] | None:
    """The tags of each distinct text. None if each text is one class.

    With `has_repeats`, an image has a text for each tag, so a text is split only if it plainly has several.
    """
    if rules.multi_label is False:
        return None
    separator = _evident_separator(texts)
    if rules.multi_label is None:
        if separator is None:
            return None
        example = max(sorted(texts), key=lambda text: len(_split(text, separator)))
        raise UserError(
            f"{source} looks like several tags for an image, as in {shortened(example)!r}. Choose one:\n"
            f"  --multi-label     {len(_all_tags(texts, separator))} tags, of which an image has any number\n"
            f"  --no-multi-label  {len(set(texts) - {''})} classes, one for each distinct value"
        )
    if separator is None and not has_repeats:
        separator = next((s for s in _LIKELY_SEPARATORS if any(re.search(s, text) for text in texts)), None)
    if rules.known:
        known, candidates = set(rules.known), (separator, None, *_LIKELY_SEPARATORS)
        separator = next((s for s in candidates if _all_tags(texts, s) <= known), separator)
    return {text: _split(text, separator) for text in texts}


def _evident_separator(texts: Collection[str]) -> str | None:
    values = set(texts) - {""}
    for separator in _ALWAYS_SEPARATORS:
        if any(re.search(separator, text) for text in values):
            return separator
    for separator in _LIKELY_SEPARATORS:
        if len(_all_tags(values, separator)) < len(values):
            # The words of `sea, tiger shark` may be few too, but its commas say more.
            return "," if any("," in text for text in values) else separator
    return r"\s+" if any(map(_NUMBER_LIST.fullmatch, values)) else None


def _split(text: str, separator: str | None) -> TagNames:
    parts = [text] if separator is None else re.split(separator, text)
    return tuple(filter(None, map(cleaned_name, parts)))


def _all_tags(texts: Collection[str], separator: str | None) -> set[str]:
    return {tag for text in texts for tag in _split(text, separator)}


def cleaned_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def tagged_index(
    root: Path,
    paths: Sequence[str],
    rows: Sequence[Sequence[str]],
    source: object,
    classes: Collection[str] = (),
    names: Mapping[str, str] | None = None,
) -> DatasetIndex:
    """Like `labelled_index`, with each image's tags. It has `classes` even if no image has them."""
    distinct = sorted({tag for row in rows for tag in row}.union(classes))
    if not distinct:
        raise UserError(f"{source} gives no image a tag.")
    by_tag = labelled_index(root, [""] * len(distinct), distinct, source, names)
    label_of = dict(zip(distinct, by_tag.labels.tolist(), strict=True))
    labels = np.fromiter((label_of[tag] for row in rows for tag in row), np.int32)
    ids = np.repeat(np.arange(len(rows)), np.fromiter(map(len, rows), np.int64, len(rows)))
    index = DatasetIndex.of(root, by_tag.classes, paths, None, [0] * len(paths))
    index = replace(index, is_numbered=by_tag.is_numbered, numbers=by_tag.numbers)
    return index.with_tags(Tags.from_pairs(ids, labels, len(rows)))
