"""Finding a split in a dataset's folder, and which layout it has."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.folders import ClassFolders, Tree, class_folders, is_hidden
from dali_imagenet.pipelines.sources.label_file import LabelFile
from dali_imagenet.pipelines.sources.packs import is_pack
from dali_imagenet.pipelines.sources.tar_shards import TarShards
from dali_imagenet.utils.errors import UserError, did_you_mean, first_few
from dali_imagenet.utils.files import explain_os_errors

_VALIDATION_NAMES = ("val", "valid", "validation")
_KAGGLES_TREES = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class Layout(Protocol):
    root: Path

    def fingerprint(self) -> str:
        """Cheap to take, the same wherever the files lie, and different once they have changed."""
        ...

    def listing(self) -> DatasetIndex:
        """Paths and labels. No image is read, so the sizes are zero."""
        ...


@dataclass(frozen=True)
class SplitFiles:
    """What a dataset has of one split."""

    dataset: Path
    folder: Path | None
    label_files: list[Path]
    shards: list[Path]  # in the dataset's own folder
    is_training: bool

    @property
    def is_pack(self) -> bool:
        return self.folder is not None and is_pack(self.folder)

    def layout(self) -> Layout:
        if self.folder is None:
            if self.shards:
                return TarShards(self.shards)
            return LabelFile(
                self.label_files,
                Tree(self.dataset, images_only=True),
                is_own_folder=False,
                folders_suffice=False,
            )
        tree = Tree(self.folder)
        if not tree.top_folders() and (
            shards := [name for name in tree.files() if name.endswith(_ARCHIVE_SUFFIXES)]
        ):
            return TarShards([self.folder / name for name in shards])
        if self.label_files:
            return LabelFile(
                self.label_files, tree, True, _are_classes(tree.top_folders()) and self._val_needs_no_file()
            )
        return ClassFolders(tree)

    def _val_needs_no_file(self) -> bool:
        """If it does, its numbers or its share of the images follow the training set's file."""
        val = find_split(self.dataset / "val") if self.is_training else None
        return (
            val is None or not val.label_files or bool(val.folder and _are_classes(class_folders(val.folder)))
        )


def find_split(split: Path) -> SplitFiles | None:
    """`split` is DATASET/NAME. No split's folder is listed, so this is quick."""
    dataset, name = split.parent, split.name
    names = _VALIDATION_NAMES if name.lower() in _VALIDATION_NAMES else (name.lower(),)
    beside = _files_by_name(dataset)
    folder = split if split.is_dir() else _other_folder(dataset, names, beside)

    # LOC_train_solution.csv lists only the images that have boxes, so it is never used.
    homes = [dataset, *(folder.parents[:4] if folder and folder.parent.name == "CLS-LOC" else ())]
    special = [home / "LOC_val_solution.csv" for home in homes if "val" in names]
    special += [home / f"{stem}_annotations.txt" for stem in names for home in (folder, dataset) if home]
    stems = [*names, *(f"{stem}_labels" for stem in names)]
    usual = [beside[stem + suffix] for stem in stems for suffix in _LABEL_SUFFIXES if stem + suffix in beside]
    usual += [folder / (stem + suffix) for stem in (*names, "labels") for suffix in _LABEL_SUFFIXES if folder]
    label_files = [file for file in special if file.is_file()][:1] or [
        file for file in usual if file.is_file()
    ]

    in_name = re.compile(rf"(^|[^a-z])({'|'.join(map(re.escape, names))})[^a-z]")
    shards = [
        path
        for lower, path in sorted(beside.items())
        if lower.endswith(_ARCHIVE_SUFFIXES) and in_name.search(lower) and not lower.startswith("ilsvrc2012_")
    ]
    return (
        SplitFiles(dataset, folder, label_files, shards, names == ("train",))
        if folder or label_files or shards
        else None
    )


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


def _files_by_name(dataset: Path) -> dict[str, Path]:
    """By lower-case name. A folder that may be entered but not listed has none."""
    try:
        return {path.name.lower(): path for path in dataset.iterdir() if not is_hidden(path.name)}
    except OSError:
        return {}


def _other_folder(dataset: Path, names: tuple[str, ...], beside: dict[str, Path]) -> Path | None:
    with explain_os_errors(f"look into {dataset}"):
        found = [beside[name] for name in names if name in beside and beside[name].is_dir()]
        found = found or [
            path for tree in _KAGGLES_TREES for name in names if (path := dataset / tree / name).is_dir()
        ]
    if len(found) > 1:
        raise UserError(
            f"{dataset} has both {found[0].name}/ and {found[1].name}/. Name the one to use with -v."
        )
    return found[0] if found else None


def _are_classes(folders: list[str]) -> bool:
    return bool(folders) and [name.lower() for name in folders] != ["images"]
