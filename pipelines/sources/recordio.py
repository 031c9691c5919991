"""MXNet's RecordIO files of images, as im2rec writes them.

A record may have several labels. If every record has a single 1 among zeros, its place is the class. Other
rows of 0 and 1 are tags. If the first label decides all others, as in face datasets, it is the class.
Otherwise the user must choose one, or say that they are the numbers of tags.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.labels import by_text, labelled_index
from dali_imagenet.pipelines.sources.shard_columns import decides
from dali_imagenet.pipelines.sources.shard_tags import classify_values
from dali_imagenet.pipelines.sources.shards import DamagedShardError, RecordNames, Records, Shards
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import read_labels_text, read_text

_MAGIC, _LENGTH_BITS = 0xCED7230A, 29
_FRAME = struct.Struct("<II")  # the magic number, and a part's kind and length
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)  # a record is split wherever it holds the magic number
_HEADER, _LABEL = struct.Struct("<IfQQ"), struct.Struct("<f")  # a count of labels that follow, a label, ids


class _Label(NamedTuple):
    values: tuple[float, ...]
    folder: str | None  # of the image's file, according to the .lst


class RecordIO(Shards):
    @staticmethod
    def is_shard(name: str) -> bool:
        return name.endswith(".rec")

    def companions(self) -> list[Path]:
        beside = (file.with_suffix(suffix) for file in self.files for suffix in (".idx", ".lst"))
        return list(filter(Path.is_file, beside))

    def list_shard(self, path: Path, file: IO[bytes]) -> Records:
        records, names = Records(self.name_of(path)), RecordNames()
        listed = self._listed_files(path.with_suffix(".lst"))
        last_start, row = -1, -1
        for row, record in enumerate(_records(path, file)):
            last_start = record.start - _FRAME.size
            if len(header := record.read(0, _HEADER.size)) < _HEADER.size:
                raise UserError(f"Record {row} of {path} has no header, so it was not packed as an image.")
            count, label, key, _ = _HEADER.unpack(header)
            start = record.offset(_HEADER.size + count * _LABEL.size)
            if start > record.end:
                raise DamagedShardError(path, f"record {row} is shorter than its labels")
            if start == record.end:  # face datasets keep their tables in such records
                continue
            values = (label,)
            if count:
                values = struct.unpack(f"<{count}f", record.read(_HEADER.size, count * _LABEL.size))
            original = listed.get(key, "")
            folder = original.rpartition("/")[0].rpartition("/")[2] or None
            found = self._label(path, values, folder)
            records.add(names.of(row, original), start, record.end, found)
            if gaps := [gap for gap in record.gaps if gap[0] >= start]:
                records.gaps[start] = gaps
        _check_against_idx(path, last_start)
        if row + 1 < len(listed):
            records.missing.append(
                f"{path} has {row + 1} records, but {path.stem}.lst lists {len(listed)}. It was cut short, "
                "or im2rec left out images."
            )
        return records

    def classify(self, labels: list[Any]) -> DatasetIndex:
        rows = [label.values for label in labels]
        origin = self.described("RecordIO")
        if self._are_tags(rows):
            self._check_are_whole([number for row in rows for number in row])
            values, first = [tuple(map(int, row)) for row in rows], self.files[0]
            index = classify_values(values, self.split.options.tags, first, by_text(self.root, first))
            return replace(index, label_origin=f"the labels of the records in {origin}")
        if all(len(row) > 1 and row.count(1) == 1 and row.count(0) == len(row) - 1 for row in rows):
            numbers, origin = [row.index(1) for row in rows], f"the one-hot labels of {origin}"
        elif decides([row[0] for row in rows], [row[1:] for row in rows]):
            numbers, origin = (
                [row[0] for row in rows],
                f"label {self._column or 1} of the records in {origin}",
            )
        else:
            raise UserError(
                f"The records of {self.files[0]} have several labels. If they are the numbers of an image's "
                "tags, give --multi-label. Otherwise choose one with --label-column 1, or another number up "
                f"to {max(map(len, rows))}."
            )
        self._check_are_whole(numbers)
        texts = [str(int(number)) for number in numbers]
        pairs = {(text, label.folder) for text, label in zip(texts, labels, strict=True)}
        folders = {folder for _, folder in pairs}
        are_named = None not in folders and 1 < len(pairs) == len(folders) == len(set(texts))
        names = dict(pairs) if are_named else None
        index = labelled_index(self.root, [""] * len(labels), texts, self.files[0], names)
        return replace(index, label_origin=origin)

    def _are_tags(self, rows: list[tuple[float, ...]]) -> bool:
        if (multi_label := self.split.options.tags.multi_label) is not None:
            return multi_label and any(len(row) > 1 for row in rows)
        are_marks = len(set(map(len, rows))) == 1 and all(set(row) <= {-1, 0, 1} for row in rows)
        return are_marks and any(row.count(1) > 1 for row in rows)

    def _check_are_whole(self, numbers: Sequence[float]) -> None:
        if fractions := [number for number in numbers if not float(number).is_integer()]:
            raise UserError(f"{self.files[0]} has the label {fractions[0]:g}, which is no class number.")

    def scan(self) -> tuple[DatasetIndex, list[Any]]:
        """Among single labels, -1 stands for none."""
        index, labels = super().scan()
        if self._are_tags([label.values for label in labels if label]):
            return index, labels
        return index, [None if label and label.values[0] == -1 else label for label in labels]

    @property
    def _column(self) -> str | None:
        return self.split.options.label_column

    def _label(self, path: Path, values: tuple[float, ...], folder: str | None) -> _Label | None:
        if not self.with_labels:
            return None
        if self._column is not None:
            if not self._column.isdecimal() or not 1 <= int(self._column) <= len(values):
                raise UserError(
                    f"A record of {path} has {len(values)} label(s), without names. --label-column must be a "
                    f"number from 1 to {len(values)}, not {self._column!r}."
                )
            values = (values[int(self._column) - 1],)
        return _Label(values, folder)

    def _listed_files(self, path: Path) -> dict[int, str]:
        """Each line of im2rec's list has a record's key, its labels and its file."""
        if not path.is_file():
            return {}
        lines = read_labels_text(path, "list", self.split.options.text_encoding).split("\n")
        rows = (line.strip().split("\t") for line in lines)
        return {
            int(row[0]): row[-1].replace("\\", "/") for row in rows if len(row) > 2 and row[0].isdecimal()
        }


class _Record(NamedTuple):
    file: IO[bytes]
    start: int
    end: int
    gaps: list[tuple[int, int]]  # each later part's length field; the magic number before it is content

    def offset(self, position: int) -> int:
        """Where in the file a byte of the joined record lies."""
        offset = self.start + position
        for first, last in self.gaps:
            offset += (last - first) * (first <= offset)
        return offset

    def read(self, position: int, count: int) -> bytes:
        first, descriptor = self.offset(position), self.file.fileno()
        if not self.gaps:
            return os.pread(descriptor, max(0, min(count, self.end - first)), first)
        offsets = map(self.offset, range(position, position + count))
        return b"".join(os.pread(descriptor, 1, offset) for offset in offsets if offset < self.end)


def _records(path: Path, file: IO[bytes]) -> Iterator[_Record]:
    offset, size, start = 0, os.fstat(file.fileno()).st_size, None
    gaps: list[tuple[int, int]] = []
    while offset < size or start is not None:
        magic, word = _FRAME.unpack(os.pread(file.fileno(), _FRAME.size, offset).ljust(_FRAME.size, b"\0"))
        kind, length = divmod(word, 2**_LENGTH_BITS)
        end = offset + _FRAME.size + length
        if (
            magic != _MAGIC
            or end > size
            or kind not in ((_WHOLE, _FIRST) if start is None else (_MIDDLE, _LAST))
        ):
            raise DamagedShardError(path, f"the record at byte {offset} is not whole")
        if start is None:
            start, gaps = offset + _FRAME.size, []
        else:
            gaps.append((offset + 4, offset + _FRAME.size))
        if kind in (_WHOLE, _LAST):
            yield _Record(file, start, end, gaps)
            start = None
        offset = end + -length % 4


def _check_against_idx(path: Path, last_start: int) -> None:
    """Only the .idx can tell that a file was cut between two records."""
    if not (idx := path.with_suffix(".idx")).is_file():
        return
    offsets = (line.rpartition("\t")[2].strip() for line in read_text(idx, "index").split("\n"))
    if max((int(offset) for offset in offsets if offset.isdecimal()), default=-1) > last_start:
        raise DamagedShardError(path, f"{idx.name} lists records after its last one")
