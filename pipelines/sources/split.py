"""Where a split may lie in a dataset's folder, and what a format must provide to read it."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.folders import Tree, is_hidden
from dali_imagenet.pipelines.sources.names import TRAIN, is_table_folder, role_in_name
from dali_imagenet.pipelines.sources.tag_rules import TagRules
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder, explain_os_errors
from dali_imagenet.utils.plugins import Registry

SOURCES = Registry("source")

_VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = ("train", *_VALIDATION_NAMES, "test")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
_KAGGLE_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")


class Source(Protocol):
    """One split in one format.

    A source that knows its classes without listing its images may also have `class_names()`. An evaluation
    then takes the label order from the training split without listing it.
    """

    @property
    def root(self) -> Path:
        """Image paths are relative to this: the dataset's folder, or a folder inside it."""
        ...

    def fingerprint(self) -> str:
        """The key of the index cache: quick to compute, the same in a copy, and different after a change."""
        ...

    def listing(self) -> DatasetIndex:
        """The images' paths and labels. Sizes that are left at zero are read from the images later."""
        ...


@dataclass(frozen=True)
class ReadOptions:
    unpack_to: Path = field(default_factory=cache_folder)  # for the plain copies of compressed shards
    text_encoding: str | None = None
    labels_from: str | None = None  # "folders" or "file"
    label_column: str | None = None  # a heading, or a number counted from 1
    allow_missing_shards: bool = False
    # For a split that --train-split or -v names: TRAIN or VAL, and the folder of -d.
    role: str | None = None
    dataset: Path | None = None
    tags: TagRules = field(default_factory=TagRules)


@dataclass(frozen=True)
class Split:
    """Where to look for one split of a dataset. The functions of `register_source` are given one.

    Args:
        dataset: The dataset's folder.
        names: The names that the split may have, in lower case. Validation has several.
        folder: The split's own folder, or None if it has none.
        files: The files and folders in `dataset`, by lower-case name.
        options: Has `text_encoding`, from the flag of that name.
        label_file: The file whose list is the split, if the user has named one.
    """

    dataset: Path
    names: tuple[str, ...]
    folder: Path | None
    files: dict[str, Path]
    options: ReadOptions = field(default_factory=ReadOptions)
    label_file: Path | None = None

    @classmethod
    def at(cls, path: Path, options: ReadOptions | None = None) -> Self:
        """Return the place of the split `path`, whether or not there is one.

        Args:
            path: DATASET/NAME, or a label file.
            options: How to read it.
        """
        options = options or ReadOptions()
        if is_label_file(path):
            above = path.parent.parent if is_table_folder(path.parent.name) else path.parent
            dataset, options = options.dataset or above, replace(options, labels_from="file")
            if path.stem.lower() in SPLIT_NAMES:  # its images may be in a folder or a tar of that name
                return replace(cls.at(dataset / path.stem, options), label_file=path)
            return cls(dataset, (path.name.lower(),), None, {}, options, path)
        dataset, names = path.parent, names_of_split(path.name)
        files = files_by_name(dataset)
        folder = path if path.is_dir() else _other_folder(dataset, names, files)
        return cls(dataset, names, folder, files, options)

    @property
    def named_role(self) -> str | None:
        """The split that its name stands for, as seg_train stands for TRAIN."""
        return role_in_name(
            self.label_file.name if self.label_file else self.folder.name if self.folder else self.names[0]
        )

    def flag_for(self, path: Path) -> str:
        """What the user types to read `path` in place of this split."""
        return flag_for_split(path, self.options)

    @cached_property
    def source(self) -> Source | None:
        """The first format that matches. Later entries go first, since class folders match any folder."""
        for find in reversed(SOURCES.values()):
            if source := find(self):
                return source
        return None

    @cached_property
    def tree(self) -> Tree | None:
        """The listing of `folder`. All formats share it, so that the folder is listed only once."""
        return None if self.folder is None else Tree(self.folder)


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def flag_for_split(path: Path, options: ReadOptions) -> str:
    """--train-split or -v with that split's name. For a command that takes a split's path, that path."""
    if options.role is None or options.dataset is None:
        return shlex.quote(str(path))
    name = shlex.quote(os.path.relpath(path, options.dataset))
    return f"--train-split {name}" if options.role == TRAIN else f"-v {name}"


def files_by_name(dataset: Path, suffixes: tuple[str, ...] = ("",)) -> dict[str, Path]:
    """The dataset's entries by lower-case name. Empty for a folder that cannot be listed."""
    try:
        names = os.listdir(dataset)  # noqa: PTH208  (a Path for each image of a flat folder would be slow)
    except OSError:
        return {}
    return {n.lower(): dataset / n for n in names if n.lower().endswith(suffixes) and not is_hidden(n)}


def names_of_split(name: str) -> tuple[str, ...]:
    return _VALIDATION_NAMES if name.lower() in _VALIDATION_NAMES else (name.lower(),)


def split_in_name(name: str) -> str | None:
    """The split in a name such as imagenet-train-0007.tar. An earlier one is part of the dataset's name."""
    return next((word for word in re.split("[^a-z]+", name.lower())[::-1] if word in SPLIT_NAMES), None)


def _other_folder(dataset: Path, names: tuple[str, ...], files: dict[str, Path]) -> Path | None:
    with explain_os_errors(f"look into {dataset}"):
        found = [files[name] for name in names if name in files and files[name].is_dir()]
        found = found or [
            path for tree in _KAGGLE_FOLDERS for name in names if (path := dataset / tree / name).is_dir()
        ]
    if len(found) > 1:
        raise UserError(
            f"{dataset} has both {found[0].name}/ and {found[1].name}/. Name the one to use with -v."
        )
    return found[0] if found else None
