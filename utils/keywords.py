"""Keyword arguments that are given as words, such as `drop_rate=0.1`."""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

from dali_imagenet.utils.errors import UserError, shortened

_SET_BY_FLAGS = re.compile(
    r"^pretrained(_cfg|_strict|$)|^weights|checkpoint_path|cache_dir|^num_classes|model_name"
)


def read_keywords(words: Iterable[str], flag: str) -> dict[str, Any]:
    """A value is a Python literal, or else text. A later word replaces an earlier one."""
    keywords = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier()):
            raise UserError(f"{flag} takes words such as name=value, not {shortened(repr(word))}.")
        try:
            keywords[name] = ast.literal_eval(text)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            keywords[name] = text
    return keywords


def read_model_keywords(words: Iterable[str]) -> dict[str, Any]:
    """A checkpoint stores these, and must not be able to make a model read or download a file."""
    keywords = read_keywords(words, "--model-kwargs")
    if reserved := next(filter(is_set_by_flags, keywords), None):
        raise UserError(
            f"--model-kwargs cannot set {reserved}. Use --pretrained, --weights or --train-class-num."
        )
    return keywords


def is_set_by_flags(name: str) -> bool:
    return bool(_SET_BY_FLAGS.search(name))


def as_words(keywords: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in keywords.items()]


def merged_words(first: Iterable[str], second: Iterable[str]) -> list[str]:
    """Each keyword once, with its last value."""
    return list({word.partition("=")[0]: word for word in (*first, *second)}.values())
