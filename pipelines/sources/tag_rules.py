"""Whether labels are one class or several tags for each image, and which tags they stand for.

Every format asks here. Lists are tags, unless each has exactly one item. Lists of one length that hold only 0
and 1 have a place for each class. Text looks like tags if it holds `;`
or `|`, or if splitting it at commas or spaces gives fewer tags than it has distinct values. Such text could
also be class names, so the user must say which it is.
"""

import ast
import json
import re
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.labels import Classify
from dali_imagenet.pipelines.sources.split_columns import MARKS, MINUS_ONE, ONE, ZERO
from dali_imagenet.pipelines.tags import Tags
from dali_imagenet.utils.errors import UserError, shortened

TagNames = tuple[str, ...]

_CERTAIN_SEPARATOR, _LIKELY_SEPARATORS = "[;|]", (",", r"\s+")  # as patterns
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,'"][^,]*""")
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
        return (
            tuple(map(str, items)) if all(type(item) in (str, int, float, bool) for item in items) else None
        )
    inside = text[1:-1]
    if _NUMBERS.fullmatch(inside):
        return tuple(number.removesuffix(".") for number in inside.replace(",", " ").split())
    if inside.lstrip().startswith(("[", "(")):
        return None
    try:
        return tuple(map(_unquoted, _LIST_ITEM.findall(inside)))
    except (ValueError, SyntaxError):
        return None


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return item.strip()
    return ast.literal_eval(item) if "\\" in item else item[1:-1]


def only_item(text: str) -> str | None:
    """The one label that a list has, or that it marks."""
    items = parsed_list(text) or ()
    if len(items) > 1 and MARKS.issuperset(items):
        items = tuple(str(place) for place, item in enumerate(items) if item in ONE)
    return cleaned_name(items[0]) if len(items) == 1 else None


def looks_like_tags(texts: Collection[str]) -> bool:
    """`texts` are a column's distinct values."""
    return _evident_separator(texts) is not None


def items_of_lists(
    lists: Sequence[Sequence[Any]], rules: TagRules, source: object
) -> tuple[list[tuple[Any, ...]], range]:
    """Each list's labels. If the lists have a place for each class, those places are returned too."""
    length = len(lists[0])
    if length > 1 and all(len(items) == length for items in lists):
        values = {str(item) for items in lists for item in items}
        if values <= MARKS:
            present = present_marks(values, rules, source)
            rows = [tuple(i for i, item in enumerate(items) if str(item) in present) for items in lists]
            return rows, range(length)
    cleaned = ([cleaned_name(item) if isinstance(item, str) else item for item in items] for items in lists)
    # A list of numbers may be filled up with -1.
    return [tuple(item for item in items if item not in ("", -1, "-1")) for items in cleaned], range(0)


def present_marks(values: set[str], rules: TagRules, source: object) -> set[str]:
    """Which of the `values` in 0/1 columns say that an image has the class."""
    # In CelebA, -1 is the only way to say no. Beside 0 or blanks, as in CheXpert, it says "perhaps".
    if values.isdisjoint(MINUS_ONE) or values.isdisjoint(ZERO):
        return set(ONE)
    doubt = f"{source} has -1 beside 0 or empty cells, so -1 marks an uncertain tag."
    return {*ONE, *MINUS_ONE} if counts_uncertain(rules, doubt) else set(ONE)


def counts_uncertain(rules: TagRules, doubt: str) -> bool:
    if rules.uncertain is None:
        raise UserError(
            f"{doubt} Choose one:\n"
            "  --uncertain-tags present  the image has such a tag\n"
            "  --uncertain-tags absent   it does not"
        )
    return rules.uncertain == "present"


def are_several(lists: Collection[Sequence[object]], rules: TagRules, source: object) -> bool:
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
        separator = _fallback_separator(texts)
    if rules.known:
        known, candidates = set(rules.known), (separator, None, *_LIKELY_SEPARATORS)
        separator = next((s for s in candidates if _all_tags(texts, s) <= known), separator)
    return {text: _split(text, separator) for text in texts}


def _evident_separator(texts: Collection[str]) -> str | None:
    values = set(texts) - {""}
    if any(re.search(_CERTAIN_SEPARATOR, text) for text in values):
        return _CERTAIN_SEPARATOR
    for separator in _LIKELY_SEPARATORS:
        if len(_all_tags(values, separator)) < len(values):
            # The words of `sea, tiger shark` may be few too, but its commas say more.
            return "," if any("," in text for text in values) else separator
    return r"\s+" if any(map(_NUMBER_LIST.fullmatch, values)) else None


def _fallback_separator(texts: Collection[str]) -> str | None:
    """For labels that are said to be tags, and are too few to show how they are separated."""
    if any("," in text for text in texts):
        return ","
    words = [word for text in texts for word in text.split()]
    # With empty cells, each text may well be one tag, unless two of them have a word in common.
    return None if "" in texts and len(set(words)) == len(words) else r"\s+"


def _split(text: str, separator: str | None) -> TagNames:
    parts = [text] if separator is None else re.split(separator, text)
    return tuple(filter(None, map(cleaned_name, parts)))


def _all_tags(texts: Collection[str], separator: str | None) -> set[str]:
    return {tag for text in texts for tag in _split(text, separator)}


def cleaned_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def index_of_tags(
    rows: Sequence[Sequence[Hashable]],
    classify: Classify,
    source: object,
    classes: Collection[Hashable] = (),
) -> DatasetIndex:
    """An index with the tags of `rows`, and no paths. It has `classes` even if no row has them."""
    distinct = list(dict.fromkeys(chain(classes, chain.from_iterable(rows))))
    if not distinct:
        raise UserError(f"{source} gives no image a tag.")
    by_tag = classify(distinct)
    label_of = dict(zip(distinct, by_tag.labels.tolist(), strict=True))
    tags = Tags.of([tuple(map(label_of.__getitem__, row)) for row in rows])
    return by_tag.subset(np.zeros(len(rows), np.int64)).with_tags(tags)
