"""Tar files: WebDataset shards, where KEY.jpg has its label in KEY.cls or KEY.json, and tars of folders.

A sample's key is its path up to the first dot of the file's name, so KEY.seg.png is a part of KEY. The key
itself may have a dot too: photo.v2.jpg and photo.v2.cls are a sample, since they are an image and its label.
"""

import json
import tarfile
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from dali_imagenet.pipelines.decode.formats import IMAGE_SUFFIXES, is_image_name, is_unreadable_picture_name
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.compression import decompress, decompressed_size
from dali_imagenet.pipelines.sources.devkit import find_devkit
from dali_imagenet.pipelines.sources.folders import is_hidden
from dali_imagenet.pipelines.sources.labels import LABEL_KEYS, TAG_KEYS, by_text
from dali_imagenet.pipelines.sources.shard_columns import check_one_label, find_column, matching_column
from dali_imagenet.pipelines.sources.shard_tags import classify_values
from dali_imagenet.pipelines.sources.shards import NO_CLASS, Records, Shards
from dali_imagenet.pipelines.sources.table_search import label_files
from dali_imagenet.pipelines.sources.tag_rules import parsed_list
from dali_imagenet.pipelines.sources.tar_folders import (
    TarTree,
    class_tar_names,
    list_tar,
    list_tar_folders,
    span_of,
)
from dali_imagenet.pipelines.sources.tar_members import iterate_members, read_members
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explain_os_errors
from dali_imagenet.utils.limits import MAX_TAR_LABEL_BYTES, over_limit
from dali_imagenet.utils.terminal import escaped

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# What WebDataset decodes as a number, and `output.cls` beside `input.jpg`, as in its own examples.
_LABEL_SUFFIXES = (".cls", ".json", ".cls2", ".class", ".index", ".inx", ".output.cls", ".label.cls")
_MEMBERS_SAMPLED = 1000
_NO_LABEL = "no label in a .cls or .json"

_Sample = dict[str, tarfile.TarInfo]
"""By suffix."""
_Value = str | tuple[str, ...]
"""A tuple stands for a list."""
_Fields = tuple[tuple[str, _Value], ...]
"""What may be a sample's label, most likely first: where each value is from, and the value."""


class TarShards(Shards):
    @staticmethod
    def is_shard(name: str) -> bool:
        return name.endswith(_SUFFIXES)

    def companions(self) -> list[Path]:
        devkit = find_devkit(self.folder)
        return [*label_files(self.split), *([devkit] if devkit else [])]

    def class_names(self) -> list[str]:
        """Those of a tar of class tars, which has few members. Otherwise none."""
        return [] if self.root != self.folder or label_files(self.split) else class_tar_names(self.files)

    def unpacked_size(self, path: Path) -> int | None:
        with path.open("rb") as file:  # a member's name can look like the start of a compressed file
            is_plain = file.read(tarfile.BLOCKSIZE)[257:262] == b"ustar"
        return None if is_plain else decompressed_size(path)

    def unpack_shard(self, path: Path, target: Path) -> None:
        decompress(path, target)

    def images(self) -> DatasetIndex:
        paths, spans = [], []
        for number, file in enumerate(self.files):
            for name, location in list_tar(self.plain(file)).items():
                if is_image_name(name) or is_unreadable_picture_name(name):
                    paths.append(f"{self.name_of(file)}/{name}")
                    spans.append((number, *span_of(location)))
        index = DatasetIndex.of(self.root, [NO_CLASS], paths, None, [0] * len(paths))
        return replace(index, extents=self.extents(np.array(spans, np.int64).reshape(-1, 3)))

    def listing(self) -> DatasetIndex:
        wanted = self.split.options.labels_from
        may_be_samples = wanted != "folders" and not (wanted == "file" and label_files(self.split))
        if may_be_samples and self._starts_with_samples():
            return super().listing()
        tree = TarTree(list(map(self.plain, self.files)), self.split)
        if may_be_samples and any(name.endswith(".cls") for name in tree.files()):
            return super().listing()
        index = list_tar_folders(tree, self.split, self.files)
        spans = np.fromiter(map(tree.span, map(index.path, range(len(index)))), (np.int64, 3), len(index))
        notes = (*self.missing_notes(), *index.notes)
        return replace(index, root=self.root, extents=self.extents(spans), notes=notes)

    def list_shard(self, path: Path, file: IO[bytes]) -> Records:
        records = Records(self.name_of(path))
        for key, sample in _samples(path, read_members(file, path)).items():
            images = _images_of(sample)
            name = _name_of(images[0]) if images else key
            if images and _has_huge_label(sample):
                records.skip(name, f"its label file is {over_limit(MAX_TAR_LABEL_BYTES)}")
                continue
            fields = self._fields(file, sample)
            if len(images) == 1 and fields:
                start = images[0].offset_data
                records.add(name, start, start + images[0].size, None if fields[0][1] == "-1" else fields)
            elif fields or ".cls" in sample:
                records.skip(name, f"{len(images)} images for one label" if len(images) != 1 else _NO_LABEL)
            else:
                for image in images:
                    records.skip(_name_of(image), _NO_LABEL)
        return records

    def classify(self, labels: list[Any]) -> DatasetIndex:
        by_keys = defaultdict(list)
        for fields in labels:
            keys, values = zip(*fields, strict=True)
            by_keys[keys].append(values)
        for keys, rows in by_keys.items():
            check_one_label(keys, rows, self.files[0])
        rules, classify = self.split.options.tags, by_text(self.root, "A tar shard")
        index = classify_values(
            [row[0][1] for row in labels], rules, f"The label in {self.files[0]}", classify
        )
        key = labels[0][0][0]
        where = f"the {key} files" if key.startswith(".") else f"the key {key!r} of the .json files"
        return replace(index, label_origin=f"{where} in {self.described('tar')}")

    def why_unlabelled(self, index: DatasetIndex) -> str:
        if len(index) or (column := self.split.options.label_column) is None:
            return super().why_unlabelled(index)
        return f"No sample in {self.files[0]} has {column!r} in its .json, which --label-column names."

    def column(self, name: str) -> dict[str, str]:
        """Each image's value for a key of its .json, by its path in the index. Empty if it has none."""
        self.unpack()
        values: dict[str, str] = {}
        keys: dict[str, None] = {}
        for path in self.files:
            with explain_os_errors(f"read {path}"), self.plain(path).open("rb") as file:
                for sample in _samples(path, read_members(file, path)).values():
                    content = _json_object(file, sample)
                    keys |= dict.fromkeys(content)
                    key = matching_column(name, list(content))
                    for image in _images_of(sample):
                        value = None if key is None else content[key]
                        values[f"{self.name_of(path)}/{_name_of(image)}"] = (
                            "" if value is None else str(value)
                        )
        find_column(name, list(keys), f"The .json of the samples in {self.files[0]}", "--group-by")
        return values

    def _fields(self, file: IO[bytes], sample: _Sample) -> _Fields:
        """Empty if the sample has no label."""
        chosen, has_tags = self.split.options.label_column, bool(self.split.options.tags.multi_label)
        suffix = next((suffix for suffix in _LABEL_SUFFIXES if suffix in sample), "")
        if chosen is not None:
            content = _json_object(file, sample)
            if (key := matching_column(chosen, list(content))) is not None:
                found = [(key, content[key])]
            else:  # WebDataset calls each file of a sample a column
                suffix = "." + chosen.lower().removeprefix(".")
                found = [(suffix, _content(file, sample.get(suffix)))]
        elif isinstance(content := _content(file, sample.get(suffix)), dict):
            found = _usual_fields(content, has_tags)
        else:
            found = [(suffix, content)]
        fields = [(key, _as_label(value)) for key, value in found]
        unknown = (None,) if has_tags else (None, "")  # empty text is an image with no tag
        if not fields or fields[0][1] in unknown:
            return ()
        return tuple((key, value) for key, value in fields if value is not None and value not in unknown)

    def _starts_with_samples(self) -> bool:
        for path in self.files:
            with explain_os_errors(f"read {path}"), self.plain(path).open("rb") as file:
                samples = _samples(path, list(islice(iterate_members(file, path), _MEMBERS_SAMPLED)))
                for sample in filter(_images_of, samples.values()):
                    if _has_huge_label(sample) or self._fields(file, sample):
                        return True
            if len(samples) * len(self.files) > _MEMBERS_SAMPLED:
                break
        return False


def _samples(path: Path, members: list[tarfile.TarInfo]) -> dict[str, _Sample]:
    by_name = {member.name: member for member in members}
    files = [m for m in members if not m.isdir() and not any(map(is_hidden, _name_of(m).split("/")))]
    dotted_keys = _dotted_keys(list(map(_name_of, files)))
    samples: dict[str, _Sample] = defaultdict(dict)
    for member in files:
        name = _name_of(member)
        key = name.rpartition(".")[0]
        if key not in dotted_keys:
            key = _up_to_first_dot(name)
        suffix = name[len(key) :].lower()
        if suffix in samples[key]:
            raise UserError(f"{path} holds {escaped(name)} twice, so its label is in doubt.")
        if member.islnk() and member.linkname in by_name:  # tar stores a repeated file as a hard link
            original = by_name[member.linkname]
            member.offset_data, member.size = original.offset_data, original.size
        samples[key][suffix] = member
    return samples


def _dotted_keys(names: list[str]) -> set[str]:
    suffixes: dict[str, set[str]] = defaultdict(set)
    for name in names:
        stem, dot, suffix = name.rpartition(".")
        suffixes[stem].add(dot + suffix.lower())

    def is_sample(stem: str) -> bool:
        found = suffixes.get(stem, set())
        return not found.isdisjoint(IMAGE_SUFFIXES) and not found.isdisjoint(_LABEL_SUFFIXES)

    keys = set()
    for stem in filter(is_sample, suffixes):
        # KEY.seg.png and KEY.seg.json are parts of a sample KEY, unless they are just like its own files.
        short = _up_to_first_dot(stem)
        if stem != short and (not is_sample(short) or suffixes[short] == suffixes[stem]):
            keys.add(stem)
    return keys


def _up_to_first_dot(name: str) -> str:
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def _name_of(member: tarfile.TarInfo) -> str:
    return member.name.removeprefix("./")


def _images_of(sample: _Sample) -> list[tarfile.TarInfo]:
    images = [member for suffix, member in sample.items() if suffix in IMAGE_SUFFIXES]
    return images or [member for suffix, member in sample.items() if is_image_name(suffix)]


def _has_huge_label(sample: _Sample) -> bool:
    member = next((sample[suffix] for suffix in _LABEL_SUFFIXES if suffix in sample), None)
    return member is not None and member.size > MAX_TAR_LABEL_BYTES


def _content(file: IO[bytes], member: tarfile.TarInfo | None) -> Any:
    """The text, or a .json's value. None if it cannot be read."""
    if member is None or member.size > MAX_TAR_LABEL_BYTES:
        return None
    file.seek(member.offset_data)
    try:
        text = file.read(member.size).decode("utf-8-sig")
        return json.loads(text) if member.name.lower().endswith(".json") else text
    except (ValueError, RecursionError):
        return None


def _json_object(file: IO[bytes], sample: _Sample) -> dict[str, Any]:
    content = _content(file, sample.get(".json"))
    return content if isinstance(content, dict) else {}


def _usual_fields(content: dict[str, Any], has_tags: bool) -> list[tuple[str, Any]]:
    """A single label goes before tags, unless the user has asked for tags."""
    labels = [(key, content[key]) for key in LABEL_KEYS if key in content]
    singles = [(key, value) for key, value in labels if not isinstance(value, list)]
    tags = [(key, content[key]) for key in TAG_KEYS if key in content]
    return (tags or labels) if has_tags else (singles or labels or tags)


def _as_label(value: object) -> _Value | None:
    if isinstance(value, list):
        return tuple(map(str, value)) if all(isinstance(item, str | int | float) for item in value) else None
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return None
    text = str(value).strip()
    items = parsed_list(text)
    return text if items is None else items
