"""Parquet files with a column of images, as Hugging Face's `datasets`, pandas, Spark and Hive write them.

A folder such as label=cat/ gives that column to every row below it. The label is the column that
--label-column names, or else one of the type ClassLabel or with a name like `label`. Without such a column,
tags come from a list, or from a 0/1 column for each class. If a column gives each row's split, only this
split's rows are read, and one set of files can hold the whole dataset.

Only the images are read from a shard's plain copy. Every other column comes from the shard itself.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from xxhash import xxh3_128_digest

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.label_columns import may_name_a_tag
from dali_imagenet.pipelines.sources.labels import LABEL_KEYS, TAG_KEYS, by_text, index_by_names
from dali_imagenet.pipelines.sources.shard_columns import (
    SPLIT_COLUMNS,
    check_one_label,
    find_column,
    matching_column,
    split_of_value,
)
from dali_imagenet.pipelines.sources.shard_search import find_shared_shards
from dali_imagenet.pipelines.sources.shard_tags import classify_values
from dali_imagenet.pipelines.sources.shards import (
    DamagedShardError,
    NoImagesError,
    RecordNames,
    Records,
    Shards,
)
from dali_imagenet.pipelines.sources.split import SPLIT_NAMES, Split, split_in_name
from dali_imagenet.pipelines.sources.split_columns import MARKS
from dali_imagenet.utils.errors import UserError, first_few, first_line, shortened
from dali_imagenet.utils.files import utf8_name
from dali_imagenet.utils.limits import MIB
from dali_imagenet.utils.plugins import require

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes", "bytes")
_ROWS_AT_ONCE = 32
_LENGTH_BYTES = 4  # in a page, each value follows its length
_IMAGENET_CLASSES = 1000
_HIVE_FILE = re.compile(r"\d{6}_\d+(_copy_\d+)?")  # Hive gives its files no extension
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class _Columns(NamedTuple):
    image: str
    others: tuple[str, ...]  # with those that the folders give
    class_names: dict[str, tuple[str, ...]]  # by column, for those of the type ClassLabel
    headings: tuple[str, ...]  # all, in the file's order
    lists: tuple[str, ...]  # those whose cells are lists


class Parquet(Shards):
    @staticmethod
    def is_shard(name: str) -> bool:
        return (name.endswith(".parquet") and name != "metadata.parquet") or bool(_HIVE_FILE.fullmatch(name))

    def class_names(self) -> list[str]:
        return _as_wordnet_ids(self._columns.class_names.get(self._label_column or "", ()))

    def column(self, name: str) -> dict[str, str]:
        """Each image's value in a column, by its path in the index. An empty cell gives an empty text."""
        heading = find_column(name, self._columns.headings, self.files[0], "--group-by")
        if heading == self._columns.image:
            raise UserError(f"The column {heading!r} of {self.files[0]} holds the images. Name another.")
        return {
            f"{self.name_of(path)}/{image}": "" if value is None else str(value)
            for path in self.files
            for image, value, is_ours in zip(
                self._image_names(path), self._values(path, heading), self._are_ours(path), strict=True
            )
            if is_ours
        }

    def has_rows_of_split(self) -> bool:
        """Whether a column gives some rows to this split."""
        return any(split_of_value(value) in self._split_names for value in self._split_values)

    def unpacked_size(self, path: Path) -> int | None:
        with self._opened(path) as shard:
            chunks = [self._image_chunk(shard, group) for group in range(shard.num_row_groups)]
        # That encoding leaves out the bytes with which a value starts like the one before.
        if all(c.compression == "UNCOMPRESSED" and "DELTA_BYTE_ARRAY" not in c.encodings for c in chunks):
            return None
        return sum(chunk.total_uncompressed_size for chunk in chunks)

    def unpack_shard(self, path: Path, target: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with self._opened(path) as shard:
            whole = shard.schema_arrow
            schema = pa.schema([whole.field(self._columns.image)])
            plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
            with pq.ParquetWriter(target, schema, **plain) as writer:
                for group in range(shard.num_row_groups):
                    for batch in self._batches(shard, group):
                        writer.write_batch(batch)

    def list_shard(self, path: Path, file: IO[bytes]) -> Records:
        records, are_ours = Records(self.name_of(path)), self._are_ours(path)
        if not any(are_ours):
            return records
        rows = zip(self._image_names(path), self._labels(path), are_ours, strict=True)
        for (name, label, is_ours), place in zip(rows, self._places(self.plain(path), file), strict=True):
            if not is_ours:
                continue
            if isinstance(place, str):
                records.skip(name, place)
            else:
                records.add(name, *place, label)
        return records

    def classify(self, labels: list[Any]) -> DatasetIndex:
        marks, first = self._mark_columns, self.files[0]
        names = marks or self.class_names()
        classify = partial(index_by_names, self.root, names=names, source=first)
        column = f"{marks[0]}:{marks[-1]}" if marks else self._label_column
        source = f"Column {shortened(column)} of {first}"
        index = classify_values(
            labels, self.split.options.tags, source, classify if names else by_text(self.root, first)
        )
        origin = f"the column {column!r} of {self.described('Parquet')}"
        if self._own_values is not None:
            values = " or ".join(sorted(map(repr, self._own_values)))
            origin += f", in the rows where {self._split_column!r} is {values}"
        return replace(index, label_origin=origin)

    def why_unlabelled(self, index: DatasetIndex) -> str:
        others = [name for name in self._columns.others if name != self._split_column]
        if self._label_column is not None or self._mark_columns or not others or not len(index):
            return super().why_unlabelled(index)
        return (
            f"The images in {self.files[0]} have no labels in a column with a name like `label`. If one of "
            f"{first_few(others, 10)} has them, name it, as in --label-column {shlex.quote(others[0])}."
        )

    @cached_property
    def _columns(self) -> _Columns:
        with _open(self.files[0]) as shard:
            return _find_columns(self.files[0], shard.schema_arrow)

    @cached_property
    def _label_column(self) -> str | None:
        columns, chosen = self._columns, self.split.options.label_column
        if chosen is not None and self._named_run:
            return None
        if chosen is not None:
            heading = find_column(chosen, columns.headings, self.files[0], "--label-column")
            if heading == columns.image:
                raise UserError(
                    f"--label-column names {heading!r}, which holds the images of {self.files[0]}."
                )
            return heading
        named = [name for key in LABEL_KEYS for name in columns.others if name.lower() == key]
        typed = [name for name in columns.class_names if name != self._split_column]
        tags = [name for key in TAG_KEYS for name in columns.others if name.lower() == key]
        tags += [name for name in typed if name in columns.lists and name not in tags]
        typed = [name for name in typed if name not in columns.lists]
        if tags and (self.split.options.tags.multi_label or not (named or typed)):
            named, typed = tags, []
        # Both a type and a name make it certain, as for CIFAR-100's fine_label beside its coarse_label.
        candidates = [name for name in named if name in typed] or [*typed, *named]
        if len(candidates) > 1:
            rows: set[tuple[str, ...]] = set()
            for path in self.files:
                rows.update(zip(*(map(str, self._values(path, name)) for name in candidates), strict=True))
            check_one_label(candidates, list(rows), self.files[0])
        return next(iter(candidates), None)

    @cached_property
    def _named_run(self) -> list[str]:
        """The columns that --label-column FIRST:LAST names."""
        chosen, columns = self.split.options.label_column or "", self._columns
        first, last = (matching_column(name, columns.headings) for name in chosen.partition(":")[::2])
        if first is None or last is None or matching_column(chosen, columns.headings):
            return []
        run = columns.headings[columns.headings.index(first) : columns.headings.index(last) + 1]
        return [name for name in run if name in columns.others and name != self._split_column]

    @cached_property
    def _mark_columns(self) -> list[str]:
        """Those with a 0 or 1 for each class, if no single column has the labels."""
        if self._label_column is not None:
            return []
        others = self._named_run or [name for name in self._columns.others if may_name_a_tag(name)]
        marks = [name for name in others if self._has_only_marks(name)]
        if self._named_run and (marks != others or len(marks) < 2):
            wrong = first_few([name for name in others if name not in marks] or others)
            raise UserError(
                f"--label-column names a run of 0/1 columns, but {self.files[0]} has {wrong} there."
            )
        return marks if len(marks) > 1 else []

    def _has_only_marks(self, column: str) -> bool:
        if column in self._columns.lists:
            return False
        found: set[str] = set()
        for path in self.files:
            found.update(map(_as_mark, self._values(path, column)))
            if not found <= MARKS:
                return False
        return found != {""}

    @cached_property
    def _split_column(self) -> str | None:
        for name in self._columns.others:
            if name.lower() == "split":
                return name
        for name in self._columns.others:  # these names have other uses too
            if name.lower() in SPLIT_COLUMNS and any(
                split_of_value(value) in SPLIT_NAMES for value in self._distinct(name)
            ):
                return name
        return None

    @cached_property
    def _split_values(self) -> set[str]:
        return set() if self._split_column is None else self._distinct(self._split_column)

    @property
    def _split_names(self) -> set[str]:
        return set(map(split_of_value, self.split.names))

    @cached_property
    def _own_values(self) -> set[str] | None:
        """The values of the split column that mark this split's rows. None if all rows are its own."""
        values, name = self._split_values, self.split.names[0]
        if own := {value for value in values if split_of_value(value) in self._split_names}:
            return None if own == values else own
        role = split_in_name(name)  # as in train_mini, or in the name of one file
        if not values or not self.with_labels:
            return None
        if own := {value for value in values if role and split_of_value(value) == split_of_value(role)}:
            return None if own == values else own
        # Rows that were set apart for scoring may still tell where they came from.
        if role not in (None, "train"):
            return None
        if len(values) == 1 and (role is None or split_of_value(min(values)) not in ("val", "test")):
            return None
        example = max(values)
        advice = f"Name one split, such as {self.split.folder or self.split.dataset}/{example}."
        if role == "train":
            advice = f"Name the rows to train on, as in --train-split {shlex.quote(example)}."
        raise UserError(
            f"The column {self._split_column!r} of {self.files[0]} gives its rows to "
            f"{first_few(sorted(values), 10)}. {advice}"
        )

    def _are_ours(self, path: Path) -> list[bool]:
        if self._own_values is None or self._split_column is None:
            with self._opened(path) as shard:
                return [True] * shard.metadata.num_rows
        return [value in self._own_values for value in self._texts(path, self._split_column)]

    def _distinct(self, column: str) -> set[str]:
        return {value for path in self.files for value in self._texts(path, column)}

    def _texts(self, path: Path, column: str) -> list[str]:
        names = dict(enumerate(self._columns.class_names.get(column, ())))
        values = self._values(path, column)
        return [names.get(value, str(value)) if isinstance(value, int) else str(value) for value in values]

    def _values(self, path: Path, column: str) -> list[Any]:
        with self._opened(path) as shard:
            if column not in shard.schema_arrow.names:
                return [_partition_values(path).get(column)] * shard.metadata.num_rows
            return shard.read([column], use_threads=False).column(0).to_pylist()

    def _image_names(self, path: Path) -> list[str]:
        names, column = RecordNames(), f"{self._columns.image}.path"
        with self._opened(path) as shard:
            stored = [None] * shard.metadata.num_rows
            if any(leaf.path == column for leaf in shard.schema):
                cells = shard.read([column], use_threads=False).column(0).to_pylist()
                stored = [cell and cell["path"] for cell in cells]
        return [names.of(row, name) for row, name in enumerate(stored)]

    def _labels(self, path: Path) -> list[Any]:
        if self.with_labels and self._mark_columns:
            marks = (map(sys.intern, map(_as_mark, self._values(path, name))) for name in self._mark_columns)
            return list(zip(*marks, strict=True))
        if not self.with_labels or self._label_column is None:
            with self._opened(path) as shard:
                return [None] * shard.metadata.num_rows
        labels = self._values(path, self._label_column)
        items = (item for label in labels for item in (label if isinstance(label, list) else [label]))
        if any(isinstance(item, list | dict) for item in items):
            raise UserError(
                f"The column {self._label_column!r} of {path} holds nested values. A label is a name or a "
                "number, or a list of those. Name another column with --label-column."
            )
        unknown = (-1, "-1") if self.split.options.tags.multi_label else (-1, "-1", "")
        labels = [tuple(label) if isinstance(label, list) else label for label in labels]
        # Only NaN differs from itself.
        return [None if label in unknown or label != label else label for label in labels]

    def _places(self, plain: Path, file: IO[bytes]) -> Iterator[tuple[int, int] | str]:
        """Each row's start and end in the plain shard, or the reason why it has no image."""
        with _open(plain) as shard:
            for group in range(shard.num_row_groups):
                locator = _Locator(plain, file, self._image_chunk(shard, group))
                for batch in self._batches(shard, group):
                    for cell in batch.column(0).to_pylist():
                        image = cell if isinstance(cell, dict) else {"bytes": cell}
                        if content := image["bytes"]:
                            start = locator.find(content)
                            yield start, start + len(content)
                        else:
                            yield "only a path is stored" if image.get("path") else "empty"

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        expected = self._columns
        with _open(path) as shard:
            found = _find_columns(path, shard.schema_arrow)
            if _meaning(found) != _meaning(expected):
                raise UserError(f"{path} has other columns or classes than {self.files[0].name}.")
            yield shard

    def _batches(self, shard: Any, group: int) -> Iterator[Any]:
        return shard.iter_batches(_ROWS_AT_ONCE, [group], [self._columns.image], use_threads=False)

    def _image_chunk(self, shard: Any, group: int) -> Any:
        row_group, image = shard.metadata.row_group(group), self._columns.image
        chunks = map(row_group.column, range(row_group.num_columns))
        return next(chunk for chunk in chunks if chunk.path_in_schema in (image, f"{image}.bytes"))


def _as_mark(value: Any) -> str:
    return "" if value is None or value != value else str(value)


def holds_images(path: Path) -> bool:
    """It raises no error, since a dataset of another format may have any Parquet file beside it."""
    try:
        with _open(path) as shard:
            _find_columns(path, shard.schema_arrow)
    except (UserError, OSError):
        return False
    return True


def find_rows_of_split(split: Split) -> Parquet | None:
    """A split that has no shards of its own, but rows in those of the whole dataset."""
    sets = find_shared_shards(split, Parquet.is_shard)
    candidates = (Parquet(files, split) for files in sets if holds_images(files[0]))
    found = [source for source in candidates if source.has_rows_of_split()]
    if len(found) > 1:
        raise UserError(
            f"{found[0].files[0]} and {found[1].files[0]} both have rows for {split.names[0]}. Keep one, or "
            "if they belong together, give them one name and a number each."
        )
    return found[0] if found else None


def _partition_values(path: Path) -> dict[str, str | None]:
    """The columns that the folders directly above a shard give, as split=train/label=cat/ does."""
    values: dict[str, str | None] = {}
    for folder in path.parents:
        name, equals, value = folder.name.partition("=")
        if not equals:
            break
        values[unquote(name)] = None if value == _HIVE_NULL else unquote(value)
    return values


def _meaning(columns: _Columns) -> object:
    """What must be the same in all shards of a split."""
    telling = {name for name in columns.others if name.lower() in (*LABEL_KEYS, *SPLIT_COLUMNS)}
    return columns.image, columns.class_names, telling


class _Locator:
    """Finds where a column chunk stores each of its values, which pyarrow does not tell."""

    def __init__(self, path: Path, file: IO[bytes], chunk: Any) -> None:
        self._path, self._descriptor = path, file.fileno()
        has_dictionary = chunk.has_dictionary_page and chunk.dictionary_page_offset
        self._position = chunk.dictionary_page_offset if has_dictionary else chunk.data_page_offset
        self._end = self._position + chunk.total_compressed_size
        self._seen: dict[bytes, int] = {}  # a dictionary page holds a repeated value once

    def find(self, value: bytes) -> int:
        digest = xxh3_128_digest(value)
        if digest not in self._seen:
            self._seen[digest] = self._search(value)
            self._position = self._seen[digest] + len(value)
        return self._seen[digest]

    def _search(self, value: bytes) -> int:
        if os.pread(self._descriptor, len(value), self._position + _LENGTH_BYTES) == value:
            return self._position + _LENGTH_BYTES
        for start in range(self._position, self._end, MIB // 16):  # past a page's header
            if (found := os.pread(self._descriptor, MIB // 16 + len(value), start).find(value)) >= 0:
                return start + found
        raise DamagedShardError(self._path, "an image is not where its column lies")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    require("pyarrow", f"Reading {path.name}", "parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with (
            utf8_name(path) as name,
            pq.ParquetFile(name, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True) as shard,
        ):
            yield shard
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        with path.open("rb") as file:
            if file.read(24).startswith(b"version https://git-lfs"):
                raise UserError(
                    f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull`."
                ) from None
        raise DamagedShardError(path, first_line(error).rstrip(".")) from None


def _find_columns(path: Path, schema: Any) -> _Columns:
    import pyarrow as pa

    def holds_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)

    images = [field.name for field in schema if holds_bytes(field.type)]
    if not images:
        raise NoImagesError(f"{path} has no column of images. Its columns are {first_few(schema.names, 10)}.")
    usual = [column for name in _IMAGE_COLUMNS for column in images if column.lower() == name]
    if len(images) > 1 and not usual:
        raise UserError(f"In {path}, {first_few(images)} could each be the image. Name one `image`.")
    image = (usual or images)[0]
    headings = tuple(dict.fromkeys([*schema.names, *reversed(_partition_values(path))]))
    others = tuple(name for name in headings if name not in images)
    lists = tuple(field.name for field in schema if hasattr(field.type, "value_field"))
    return _Columns(image, others, _class_names(path, schema), headings, lists)


def _class_names(path: Path, schema: Any) -> dict[str, tuple[str, ...]]:
    """By column, for those of the type ClassLabel or a list of it."""
    try:
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        features = {column: _item_type(feature) for column, feature in features.items()}
        return {
            column: tuple(map(str, feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("names") and column in schema.names
        }
    except (ValueError, AttributeError, TypeError):
        raise DamagedShardError(path, "its class names cannot be read") from None


def _item_type(feature: Any) -> Any:
    """Releases of `datasets` describe a list in two ways."""
    if isinstance(feature, list) and len(feature) == 1:
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature


def _as_wordnet_ids(names: Sequence[str]) -> list[str]:
    """Hugging Face names ImageNet's classes in words, such as "tench, Tinca tinca". Weights use ids."""
    if not any(", " in name for name in names) and len(names) != _IMAGENET_CLASSES:
        return list(names)
    from timm.data import ImageNetInfo

    words = ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)
    if len(names) == len(words):  # a few are spelt differently, such as the second "crane"
        pairs = zip(names, words.values(), strict=True)
        if sum(ours.split(",")[0].lower() == theirs.split(",")[0].lower() for ours, theirs in pairs) > 950:
            return list(words)
    ids = [[key for key, text in words.items() if text == name] for name in names]
    return [found[0] for found in ids] if all(len(found) == 1 for found in ids) else list(names)
