"""TFRecord files of `tf.train.Example`, in the conventions of TensorFlow's ImageNet scripts and of TFDS.

The few fields are parsed here, since the protobuf library does not tell where a field's bytes lie.

TensorFlow's ImageNet scripts count image/class/label from 1, but TF-Slim's from 0. That does not matter if
the records name their classes too. Otherwise the first number must be certain: from a numbered labels.txt,
from a 0 in some split, from a last label that only counting from 1 gives, or from the training set, which
has every class. If it is not, the user must say.
"""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any, NamedTuple

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.class_map import read_class_map
from dali_imagenet.pipelines.sources.compression import decompress, decompressed_size
from dali_imagenet.pipelines.sources.labels import (
    LABEL_KEYS,
    TAG_KEYS,
    index_by_names,
    labelled_index,
)
from dali_imagenet.pipelines.sources.shard_search import shards_beside
from dali_imagenet.pipelines.sources.shard_tags import classify_values
from dali_imagenet.pipelines.sources.shards import (
    DamagedShardError,
    NoImagesError,
    RecordNames,
    Records,
    Shards,
)
from dali_imagenet.pipelines.sources.split import split_in_name
from dali_imagenet.pipelines.sources.tag_rules import are_several, index_of_tags, items_of_lists
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import read_labels_text
from dali_imagenet.utils.limits import MAX_FILE_BYTES, over_limit

_SHARD_NAME = re.compile(r"(.*\.(tfrecords?|tfrec|record)(-\d+-of-\d+)?|[^.]*-\d+-of-\d+)(\.gz|\.zlib)?")
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")

_IMAGE_KEYS = ("image/encoded", "image", "image_raw", "img", "image_bytes")
_CLASSIC_LABEL = "image/class/label"
_MINUS_ONE = "-1"  # after a feature's name in --label-column: its labels count from 1
_IMAGENET_CLASSES = 1000
_CLASS_NAME_KEYS = ("image/class/synset", "image/class/text")
_TFDS_LISTS = ("label.labels.txt", "labels.labels.txt")  # named for their feature
_FILE_NAME_KEYS = ("image/filename", "file_name", "filename", "image_name", "id")

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5  # protobuf's wire types
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # the fields of a Feature


class _Label(NamedTuple):
    number: int | None
    name: str | None
    feature: str


class _Labels(NamedTuple):
    """All that a record has."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]
    feature: str

    def each(self) -> list[_Label]:
        """Names go with numbers only if there are as many. One number may have several, as synonyms."""
        if len(self.numbers) > 1 and len(self.numbers) != len(self.names):
            return [_Label(number, None, self.feature) for number in self.numbers]
        pairs = zip_longest(self.numbers, self.names[: len(self.numbers) or None])
        return [_Label(number, name, self.feature) for number, name in pairs if number != -1]


class TFRecord(Shards):
    @staticmethod
    def is_shard(name: str) -> bool:
        return bool(_SHARD_NAME.fullmatch(name))

    def companions(self) -> list[Path]:
        """TFDS's list of classes, or TF-Slim's."""
        places = (self.folder / name for name in (*_TFDS_LISTS, "labels.txt"))
        return [path for path in places if path.is_file()][:1]

    def unpacked_size(self, path: Path) -> int | None:
        with path.open("rb") as file:  # a record's length can look like the start of a compressed file
            return None if _record_length(file.read(_HEADER.size)) is not None else decompressed_size(path)

    def unpack_shard(self, path: Path, target: Path) -> None:
        decompress(path, target)

    def list_shard(self, path: Path, file: IO[bytes]) -> Records:
        records, names = Records(self.name_of(path)), RecordNames()
        chosen = self._chosen_feature
        for row, (offset, record) in enumerate(_records(path, file)):
            try:
                example = _Example(record)
                image = example.span(_IMAGE_KEYS)
                label = example.label(path, chosen) if self.with_labels and image else None
                name = names.of(row, example.text(_FILE_NAME_KEYS))
            except (IndexError, ValueError) as error:
                if isinstance(error, UserError):
                    raise
                raise UserError(f"Record {row} of {path} is not a tf.train.Example.") from None
            if image is None and not row:
                raise NoImagesError(
                    f"{path} has no image under {' or '.join(_IMAGE_KEYS[:2])}. Its features are "
                    f"{first_few(list(example.features), 10)}."
                )
            if image is None:
                records.skip(name, "no image")
            else:
                records.add(name, offset + image[0], offset + image[1], label)
        return records

    def scan(self) -> tuple[DatasetIndex, list[Any]]:
        """Among single labels, an empty list or -1 stands for none."""
        index, labels = super().scan()
        if self.split.options.tags.multi_label or any(label and len(label.each()) > 1 for label in labels):
            return index, labels
        return index, [label if label and label.each() else None for label in labels]

    def classify(self, labels: list[Any]) -> DatasetIndex:
        rules, feature = self.split.options.tags, labels[0].feature
        source = f"The feature {feature!r} of {self.files[0]}"
        if not any(label.numbers for label in labels):
            are_lists = any(len(label.names) > 1 for label in labels)
            texts = [label.names if are_lists else "".join(label.names) for label in labels]
            return classify_values(texts, rules, source, self._by_texts)
        marked, places = items_of_lists([label.numbers for label in labels], rules, source)
        rows = [[_Label(place, None, "") for place in row] for row in marked] if places else None
        rows = rows or [[one for one in label.each() if one.number != -1] for label in labels]
        classify = partial(self._classify_each, feature=feature, first=0 if places else None)
        if are_several(rows, rules, source):
            return index_of_tags(rows, classify, source, [_Label(place, None, "") for place in places])
        return classify([row[0] for row in rows])

    def _by_texts(self, names: list[str]) -> DatasetIndex:
        classes = sorted(set(names))
        place = {name: number for number, name in enumerate(classes)}
        index = DatasetIndex.of(self.root, classes, [""] * len(names), None, [place[name] for name in names])
        return replace(index, label_origin=f"the class names in {self.described('TFRecord')}")

    def _classify_each(self, labels: list[Any], feature: str, first: int | None) -> DatasetIndex:
        """`first` is the first class's number, if the labels' form tells it."""
        shards = self.described("TFRecord")
        if all(label.name for label in labels):
            return replace(self._by_stored_names(labels), label_origin=f"the class names in {shards}")
        if any(label.number is None for label in labels):
            raise UserError(f"In the shards of {self.folder}, some labels are names and others numbers.")
        numbers = [label.number for label in labels]
        listed_first, names = self._listed_names(self.companions()[0]) if self.companions() else (None, [])
        first = listed_first if first is None else first
        if (column := self.split.options.label_column) is not None and first is None:
            first = 1 if column.endswith(_MINUS_ONE) else 0
        if first is None:
            first = self._first_number(numbers, len(names)) if feature == _CLASSIC_LABEL else 0
        numbers = [number - first for number in numbers]
        origin = f"the feature {feature!r} of {shards}, counted from {first}"
        if names:
            index = index_by_names(self.root, numbers, names, self.companions()[0])
            origin += f", with the names in {self.companions()[0].name}"
        else:
            index = labelled_index(self.root, [""] * len(labels), list(map(str, numbers)), self.files[0])
        return replace(index, label_origin=origin)

    @property
    def _chosen_feature(self) -> str | None:
        column = self.split.options.label_column
        return column and column.removesuffix(_MINUS_ONE)

    def _first_number(self, numbers: list[int], class_count: int) -> int:
        """The first class's number, if it is certain. `class_count` is 0 if there is no list of classes."""
        if 0 in numbers:
            return 0
        is_training = split_in_name(self.split.names[0]) == "train"
        trained = set(numbers) if is_training else self._numbers_in("train")
        seen = {*numbers, *trained, *self._numbers_in("val")}
        if 0 in seen:
            return 0
        if max(seen) == (class_count or _IMAGENET_CLASSES) or (1 in trained and not class_count):
            return 1
        raise UserError(
            f"No label in {self.files[0]} is 0, so it is not clear whether they count from 0 or from 1. Add "
            f"--label-column {_CLASSIC_LABEL} if from 0, or --label-column {_CLASSIC_LABEL}{_MINUS_ONE} if "
            "from 1, as in TensorFlow's ImageNet scripts."
        )

    def _numbers_in(self, split_name: str) -> set[int]:
        """The labels of another split, which count as these do. It need not be whole."""
        files = shards_beside(self.split, split_name, self.is_shard)
        if not files:
            return set()
        options = replace(self.split.options, allow_missing_shards=True)
        other = TFRecord(files, replace(self.split, options=options))
        other.unpack()
        return {number for label in other.scan()[1] if label for number in label.numbers}

    def _listed_names(self, path: Path) -> tuple[int | None, list[str]]:
        """The first label's number, if the list tells it, and the names."""
        encoding = self.split.options.text_encoding
        lines = read_labels_text(path, "list of classes", encoding).strip().split("\n")
        numbered = [re.fullmatch(r"(\d{1,9}):(.+)", line.strip()) for line in lines]
        if not all(numbered):
            return (0 if path.name in _TFDS_LISTS else None), read_class_map(path, encoding=encoding).names
        by_number = {int(match[1]): match[2] for match in numbered if match}
        if by_number.get(0) == "background":
            del by_number[0]
        first = min(by_number, default=0)
        if sorted(by_number) != list(range(first, first + len(by_number))):
            raise UserError(f"{path} skips some numbers. Give each label a line.")
        return first, [by_number[number] for number in sorted(by_number)]

    def _by_stored_names(self, labels: list[_Label]) -> DatasetIndex:
        """The numbers give only the order, so it does not matter where they start."""
        first_with: dict[object, _Label] = {}
        for label, key in ((one, key) for one in labels for key in (one.number, one.name)):
            if key is not None and (other := first_with.setdefault(key, label)) != label:
                clash = first_few([f"{one.number} is {one.name}" for one in (other, label)])
                raise UserError(f"The shards of {self.folder} number their classes in two ways: {clash}.")
        classes = [
            str(label.name)
            for label in sorted(set(labels), key=lambda label: (label.number or 0, label.name))
        ]
        place = {name: number for number, name in enumerate(classes)}
        return DatasetIndex.of(
            self.root, classes, [""] * len(labels), None, [place[str(label.name)] for label in labels]
        )


class _Example:
    def __init__(self, record: bytes) -> None:
        self._record = record
        self.features: dict[str, tuple[int, int]] = {}  # where each Feature lies
        for _, *features in self._messages(0, len(record)):
            for _, *entry in self._messages(*features):
                parts = {field: (start, end) for field, start, end in self._messages(*entry)}
                if 1 in parts and 2 in parts:
                    self.features[record[slice(*parts[1])].decode()] = parts[2]

    def span(self, keys: tuple[str, ...]) -> tuple[int, int] | None:
        """Where the first value of bytes lies, among the features `keys`."""
        found = (value for key in keys for value in self._values(key, _BYTES_LIST) if value[1] > value[0])
        return next(found, None)

    def text(self, keys: tuple[str, ...]) -> str | None:
        span = self.span(keys)
        return span and self._record[slice(*span)].decode(errors="surrogateescape")

    def label(self, path: Path, chosen: str | None) -> _Labels | None:
        if chosen is not None and chosen not in self.features:
            raise UserError(
                f"{path} has no feature {chosen!r}, which --label-column names. Its features are "
                f"{first_few(list(self.features), 20)}."
            )
        usual = (_CLASSIC_LABEL, *LABEL_KEYS, *TAG_KEYS)
        key = chosen or next((key for key in usual if key in self.features), "")
        numbers = []
        for position, end in self._values(key, _INT64_LIST):
            while position < end:
                number, position = self._varint(position)
                numbers.append(number - 2**64 * (number >= 2**63))
        for start, end in self._values(key, _FLOAT_LIST):
            floats = struct.unpack_from(f"<{(end - start) // 4}f", self._record, start)
            if not all(map(float.is_integer, floats)):
                raise UserError(f"{path} has a fraction in {key!r}, which is no class number.")
            numbers += map(int, floats)
        keys = (key,) if chosen not in (None, _CLASSIC_LABEL) else (*_CLASS_NAME_KEYS, key)
        names = next(filter(None, map(self._texts, keys)), ())
        return _Labels(tuple(numbers), names, key) if key or names else None

    def _texts(self, key: str) -> tuple[str, ...]:
        spans = self._values(key, _BYTES_LIST)
        return tuple(self._record[a:b].decode(errors="surrogateescape") for a, b in spans if b > a)

    def _values(self, key: str, kind: int) -> list[tuple[int, int]]:
        lists = self._messages(*self.features[key]) if key in self.features else ()
        return [
            (start, end) for field, *span in lists if field == kind for _, start, end in self._messages(*span)
        ]

    def _messages(self, position: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Each field's number, and where its value starts and ends."""
        while position < end:
            tag, start = self._varint(position)
            if tag & 7 == _DELIMITED:
                length, start = self._varint(start)
                position = start + length
            elif tag & 7 == _VARINT:
                position = self._varint(start)[1]
            elif tag & 7 in (_FIXED_32, _FIXED_64):
                position = start + (4 if tag & 7 == _FIXED_32 else 8)
            else:
                raise ValueError("an unknown wire type")
            if position > end:
                raise ValueError("a field is longer than its message")
            yield tag >> 3, start, position

    def _varint(self, position: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._record[position]
            value, position = value | (byte & 0x7F) << shift, position + 1
            if byte < 0x80:
                return value, position
        raise ValueError("a number is too long")


def _records(path: Path, file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each record's offset and bytes, with its checksum verified."""
    offset, size = 0, os.fstat(file.fileno()).st_size
    while offset < size:
        length = _record_length(file.read(_HEADER.size))
        if length is None or offset + _HEADER.size + length + _CHECKSUM.size > size:
            raise DamagedShardError(path, f"the record at byte {offset} is not whole")
        if length > MAX_FILE_BYTES:
            raise UserError(f"{path} has a record that is {over_limit(MAX_FILE_BYTES)}.")
        record = file.read(length)
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_masked_crc(record)):
            raise DamagedShardError(path, f"the record at byte {offset} fails its checksum")
        yield offset + _HEADER.size, record
        offset += _HEADER.size + length + _CHECKSUM.size


def _record_length(header: bytes) -> int | None:
    """None if the header is damaged."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _masked_crc(header[:8]) else None


def _masked_crc(content: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
