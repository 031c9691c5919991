"""Finding a split in a dataset's folder, and the registry of the formats that it can have."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.folders import ClassFolders, Tree, class_folders, is_hidden
from dali_imagenet.pipelines.sources.label_file import LabelFile
from dali_imagenet.pipelines.sources.packs import Pack, is_pack
from dali_imagenet.pipelines.sources.tar_shards import TarShards
from dali_imagenet.utils.errors import UserError, did_you_mean, first_few
from dali_imagenet.utils.files import explain_os_errors
from dali_imagenet.utils.plugins import Factory, Registry

SOURCES = Registry("source")

_VALIDATION_NAMES = ("val", "valid", "validation")
_KAGGLE_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class Source(Protocol):
    """One split in one format.

    A source that knows its classes without listing its images may also have `class_names()`. An evaluation
    then takes the label order from the training split without listing it.
    """

    root: Path  # image paths are relative to this: the dataset's folder, or a folder inside it

    def fingerprint(self) -> str:
        """The key of the index cache: quick to compute, the same in a copy, and different after a change."""
        ...

    def listing(self) -> DatasetIndex:
        """The images' paths and labels. Sizes that are left at zero are read from the images later."""
        ...


@dataclass(frozen=True)
class Split:
    """Where to look for one split of a dataset. The functions of `register_source` are given one.

    Args:
        dataset: The dataset's folder.
        names: The names that the split may have, in lower case. Validation has several.
        folder: The split's own folder, or None if it has none.
        files: The files and folders in `dataset`, by lower-case name.
    """

    dataset: Path
    names: tuple[str, ...]
    folder: Path | None
    files: dict[str, Path]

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


def register_source(name: str) -> Callable[[Factory], Factory]:
    """Return a decorator that adds a dataset format, for every command and loader in this process.

    The decorated function takes a `Split`. It returns a `Source` if the split has its format, and else None.
    It should be quick, and leave listing to the source. It is asked before all earlier entries.

    Args:
        name: The format's name. An earlier entry with this name is replaced.
    """
    return SOURCES.register(name)


def find_split(path: Path) -> Split | None:
    """`path` is DATASET/NAME, which need not exist. None if the dataset has no such split. This is quick."""
    dataset, name = path.parent, path.name.lower()
    names = _VALIDATION_NAMES if name in _VALIDATION_NAMES else (name,)
    files = _files_by_name(dataset)
    folder = path if path.is_dir() else _other_folder(dataset, names, files)
    split = Split(dataset, names, folder, files)
    return split if split.folder or split.source else None


@register_source("class folders")
def _find_class_folders(split: Split) -> Source | None:
    return None if split.tree is None else ClassFolders(split.tree)


@register_source("label file")
def _find_label_file(split: Split) -> Source | None:
    files = _label_files(split)
    if not files:
        return None
    if split.tree is None:
        tree = Tree(split.dataset, images_only=True)
        return LabelFile(files, tree, is_own_folder=False, folders_suffice=False)
    folders_suffice = _are_classes(split.tree.top_folders()) and not _val_depends_on_label_file(split)
    return LabelFile(files, split.tree, is_own_folder=True, folders_suffice=folders_suffice)


@register_source("tar shards")
def _find_tar_shards(split: Split) -> Source | None:
    shards = []
    if split.tree is None:
        has_split_name = re.compile(rf"(^|[^a-z])({'|'.join(map(re.escape, split.names))})[^a-z]").search
        shards = [
            path
            for name, path in sorted(split.files.items())
            if name.endswith(_ARCHIVE_SUFFIXES)
            and has_split_name(name)
            and not name.startswith("ilsvrc2012_")
        ]
    elif not split.tree.top_folders():
        shards = [split.tree.root / name for name in split.tree.files() if name.endswith(_ARCHIVE_SUFFIXES)]
    return TarShards(shards) if shards else None


@register_source("pack")
def _find_pack(split: Split) -> Source | None:
    return Pack(split.folder) if split.folder and is_pack(split.folder) else None


def explain_missing_split(dataset: Path, name: str) -> str:
    if any(lower.startswith("ilsvrc2012_img") for lower in _files_by_name(dataset)):
        return f"{dataset} has ImageNet's archives, but no {name}/. Run `dali-imagenet data prepare`."
    if any(re.search(r"idx\d-ubyte|^cifar|^data_batch", lower) for lower in _files_by_name(dataset)):
        return (
            f"{dataset} has MNIST's or CIFAR's files. Turn them into a pack with `dali-imagenet data import`."
        )
    folders = class_folders(dataset)
    return (
        f"{dataset} has no folder {name}/; it has {first_few(folders) or 'no folders'}, and no label file "
        f"or tar shard of that name.{did_you_mean(name, folders)}"
    )


def _label_files(split: Split) -> list[Path]:
    """The label file of Kaggle's ImageNet or Tiny ImageNet, or else all files with a conventional name."""
    dataset, folder, names = split.dataset, split.folder, split.names
    published = []
    if "val" in names:  # LOC_train_solution.csv lists only the images that have boxes, so it is never used
        ancestors = folder.parents[:4] if folder and folder.parent.name == "CLS-LOC" else ()
        published += [parent / "LOC_val_solution.csv" for parent in (dataset, *ancestors)]
    published += [
        parent / f"{name}_annotations.txt" for name in names for parent in (folder, dataset) if parent
    ]
    if found := next(filter(Path.is_file, published), None):
        return [found]
    stems = [*names, *(f"{name}_labels" for name in names)]
    common = [split.files.get(stem + suffix) for stem in stems for suffix in _LABEL_SUFFIXES]
    if folder:
        common += [folder / (stem + suffix) for stem in (*names, "labels") for suffix in _LABEL_SUFFIXES]
    return [file for file in common if file and file.is_file()]


def _val_depends_on_label_file(split: Split) -> bool:
    """If so, training must use its label file too, which defines the numbers or divides the images."""
    val = find_split(split.dataset / "val") if split.names == ("train",) else None
    if val is None or not _label_files(val):
        return False
    return not (val.folder and _are_classes(class_folders(val.folder)))


def _files_by_name(dataset: Path) -> dict[str, Path]:
    """The dataset's entries by lower-case name. Empty for a folder that cannot be listed."""
    try:
        return {path.name.lower(): path for path in dataset.iterdir() if not is_hidden(path.name)}
    except OSError:
        return {}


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


def _are_classes(folders: list[str]) -> bool:
    return bool(folders) and [name.lower() for name in folders] != ["images"]
