"""The tags among the labels that shards store: tuples stand for lists, and text may have separators."""

from collections.abc import Sequence
from typing import Any

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.labels import Classify
from dali_imagenet.pipelines.sources.tag_rules import (
    TagRules,
    are_several,
    index_of_tags,
    items_of_lists,
    tags_of_texts,
)
from dali_imagenet.utils.errors import UserError


def classify_values(
    values: Sequence[Any], rules: TagRules, source: object, classify: Classify
) -> DatasetIndex:
    """An index with a row for each of these distinct values, with one class or with tags."""
    if any(isinstance(value, tuple) for value in values):
        lists = [value if isinstance(value, tuple) else (value,) for value in values]
        if any(not isinstance(item, str | int | float) for items in lists for item in items):
            raise UserError(f"{source} has a label that is not a list of names or numbers.")
        rows, places = items_of_lists(lists, rules, source)
        if are_several(rows, rules, source):
            return index_of_tags(rows, classify, source, places)
        return classify([row[0] for row in rows])
    if all(isinstance(value, str) for value in values):
        tags_of = tags_of_texts(values, rules, source)
        if tags_of is not None:
            return index_of_tags([tags_of[value] for value in values], classify, source)
    return classify(list(values))
