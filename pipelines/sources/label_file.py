"""Matching a table's rows to the images that are there, and indexing those by one of its columns."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from dali_imagenet.pipelines.decode.formats import is_image_name
from dali_imagenet.pipelines.index import BadFile, DatasetIndex
from dali_imagenet.pipelines.sources.folder_rules import class_of_folders
from dali_imagenet.pipelines.sources.label_columns import (
    LabelColumn,
    check_files,
    checked_labels,
    same_grouping,
)
from dali_imagenet.pipelines.sources.label_table import Table
from dali_imagenet.pipelines.sources.labels import as_numbers, by_text, class_folders_of, labelled_index
from dali_imagenet.pipelines.sources.names import TEST, is_companion_folder, role_in_name
from dali_imagenet.pipelines.sources.tag_columns import TableTags, table_tags, tags_by_image
from dali_imagenet.pipelines.sources.tag_rules import TagRules, index_of_tags
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.terminal import escaped

_ELSEWHERE = re.compile(r"/|\w+:[/\\]")  # an absolute path or a URL


class FileFinder:
    """Finds the image that a row names.

    The row may give only the end of the path, or a longer path from another machine, or no extension.
    """

    def __init__(self, files: Iterable[str], folder: str) -> None:
        """`folder` is the path from the dataset to the files' root: empty, or ending in a slash."""
        self.images = {file for file in files if is_image_name(file)}
        self._folder = folder

    def names_image(self, cell: str) -> int:
        """Score a cell: 2 if it names an existing image, 1 if it only looks like an image name, else 0."""
        return 2 if self.find(cell) or self._in_folder(cell) else int(is_image_name(cell))

    def find(self, written: str) -> list[str]:
        """The best matches. More than one means that the row is ambiguous."""
        if written in self.images:
            return [written]
        path = "/".join(part for part in written.replace("\\", "/").split("/") if part not in ("", ".", ".."))
        if (within := path.removeprefix(self._folder)) in self.images:
            return [within]
        bare = _normalized(_without_suffix(path))
        found = []
        for file in self._by_stem.get(bare.rpartition("/")[2], ()):
            whole = _normalized(self._folder + _without_suffix(file))
            if f"/{whole}".endswith(f"/{bare}") or f"/{bare}".endswith(f"/{whole}"):
                found.append(file)
        *folders, name = path.split("/")
        if not found and _ELSEWHERE.match(written) and self._are_unknown(folders):
            found = self._by_stem.get(bare.rpartition("/")[2], [])
        if is_image_name(name):  # another extension would be another file
            found = [file for file in found if _normalized(file.rpartition("/")[2]) == _normalized(name)]
        exact = [file for file in found if path in (file[-len(path) :], _without_suffix(file)[-len(path) :])]
        found = exact or found
        # A mask or a thumbnail has the name of its image.
        return [file for file in found if not any(map(is_companion_folder, file.split("/")[:-1]))] or found

    def with_files(self, table: Table) -> Table:
        """A row that ends in a slash names a folder, such as a patient's study, and stands for its images."""
        if not any(file.endswith("/") for file in table.files):
            return table
        found = [
            (row, path) for row, file in enumerate(table.files) for path in self._in_folder(file) or [file]
        ]
        table = table.with_rows([row for row, _ in found])
        table.files[:] = [path for _, path in found]
        return table

    def _in_folder(self, written: str) -> list[str]:
        if not written.endswith("/"):
            return []
        parts = written.strip("/").split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self._by_folder[end] for end in ends if end in self._by_folder), [])

    @cached_property
    def _by_folder(self) -> dict[str, list[str]]:
        """By the folder's path from the dataset, so that no split's rows match another's folders."""
        by_folder = defaultdict(list)
        for file in sorted(self.images):
            by_folder[(self._folder + file).rpartition("/")[0]].append(file)
        return dict(by_folder)

    def _are_unknown(self, folders: list[str]) -> bool:
        """Whether a path's folders say nothing of its class or its split, as a labelling tool's do not."""
        return self._folder_names.isdisjoint(folders[-1:]) and not any(map(role_in_name, folders))

    @cached_property
    def _folder_names(self) -> set[str]:
        return {
            name for folder in {file.rpartition("/")[0] for file in self.images} for name in folder.split("/")
        }

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for file in sorted(self.images):
            by_stem[_normalized(_without_suffix(file.rpartition("/")[2]))].append(file)
        return by_stem


@dataclass(frozen=True)
class ImageList:
    """The rows of a table that belong to one split."""

    table: Table
    paths: list[str]  # each row's image; empty if it is missing
    is_of_split: bool  # the table's name, its place or its split column says that these rows are the split
    lost: tuple[BadFile, ...] = ()  # those of another list, for whose images this table has the labels

    @cached_property
    def found(self) -> dict[str, int]:
        """The first row of each image that is there."""
        rows: dict[str, int] = {}
        for row, path in enumerate(self.paths):
            rows.setdefault(path, row)
        rows.pop("", None)
        return rows

    def values(self, cells: list[str]) -> dict[str, str]:
        """A column's cell for each image."""
        return {path: cells[row] for path, row in self.found.items()}

    def bad_files(self) -> tuple[BadFile, ...]:
        rows = zip(self.paths, self.table.files, self.table.line_numbers, strict=True)
        name = self.table.path.name
        missing: dict[str, int] = {}  # an image with several rows counts once
        for path, file, line in rows:
            if not path:
                missing.setdefault(file, line)
        return self.lost + tuple(
            BadFile(file, f"missing; line {line} of {name}") for file, line in missing.items()
        )


def match_rows(
    table: Table, finder: FileFinder, roles: Collection[str] | None, is_of_split: bool
) -> list[str]:
    """Each row's image. `roles` are the split's, if `finder` has the images of all splits."""
    paths = []
    for line, written in zip(table.line_numbers, table.files, strict=True):
        found = finder.find(written)
        if roles is not None and found and found != [written]:
            found = _of_this_split(found, written, roles, is_of_split)
        if len(found) > 1:
            raise UserError(
                f"{table.path}, line {line}: {written} could be {first_few(found)}. Give its path."
            )
        paths.append(found[0] if found else "")
    return paths


def _of_this_split(found: list[str], written: str, roles: Collection[str], is_of_split: bool) -> list[str]:
    """The file names in one split's folder often repeat those of another, above all in test/."""
    role_of = {path: role_in_name(path.partition("/")[0]) if "/" in path else None for path in found}
    if TEST not in roles and "/" not in written.replace("\\", "/"):
        found = [path for path in found if role_of[path] != TEST]
    own = [path for path in found if role_of[path] in roles]
    return own if own and is_of_split else found


def folder_column(images: ImageList, root: Path) -> LabelColumn:
    """For a list that has no labels of its own, each image's class folder."""
    folders = [tuple(path.split("/")[:-1]) for path in images.paths]
    folders = [parts[1:] if len(parts) > 1 and role_in_name(parts[0]) else parts for parts in folders]
    class_of = class_of_folders(root, Counter(folders[row] for row in images.found.values()))
    some_class = next(iter(class_of.values()))  # for the rows whose images are missing
    return LabelColumn("", [class_of.get(folder, some_class) for folder in folders])


def labelled_images(images: ImageList, column: LabelColumn, root: Path, rules: TagRules) -> DatasetIndex:
    """The index, in the order that class folders would have. Images with tags go by their paths."""
    table, found = images.table, images.found
    if column.name and (tags := table_tags(table, column, rules)):
        return _tagged_images(images, column, tags, root)
    by_row = checked_labels(table, column)
    repeats = _repeated_images(images, by_row)
    # If no image exists, as when only evaluating, the rows still define the classes.
    labels = [by_row[row] for row in found.values()] or by_row
    folders = class_folders_of(list(found) or [file.replace("\\", "/") for file in table.files])
    names = None
    if folders and as_numbers(labels) and same_grouping(labels, folders):
        names = dict(zip(labels, folders, strict=True))
    index = labelled_index(root, list(found) or [""] * len(labels), labels, table.path, names)
    keys = list(zip(index.labels.tolist(), found, strict=False))
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    notes = (f"{len(repeats)} image(s) are listed again, and count once: {first_few(repeats)}.",)
    origin = f"the folders of the images in {table.path.name}"
    if column.name:
        origin = f"{table.path.name}, column {column.name}"
    return replace(
        index.subset(order), bad_files=images.bad_files(), notes=notes if repeats else (), label_origin=origin
    )


def _tagged_images(images: ImageList, column: LabelColumn, tags: TableTags, root: Path) -> DatasetIndex:
    table = images.table
    check_files(table, column)
    tags_of = tags_by_image(images.paths, tags.rows)
    paths = sorted(tags_of)
    # The rows of missing images name classes too, so that the classes do not change when a file is lost.
    index = index_of_tags(
        [tags_of[path] for path in paths], by_text(root, table.path), table.path, tags.classes
    )
    named = DatasetIndex.of(root, (), paths, None, [0] * len(paths))
    index = replace(index, path_bytes=named.path_bytes, path_spans=named.path_spans)
    origin = f"{table.path.name}, column {column.name}"
    return replace(index, bad_files=images.bad_files(), label_origin=origin)


def _repeated_images(images: ImageList, labels: list[str]) -> list[str]:
    repeats, lines = [], images.table.line_numbers
    for row, path in enumerate(images.paths):
        first = images.found.get(path, row)
        if labels[first] != labels[row]:
            raise UserError(
                f"{images.table.path} labels {escaped(path)} as {escaped(labels[first])} on line "
                f"{lines[first]}, and as {escaped(labels[row])} on line {lines[row]}. Correct one, "
                "or if an image has a row for each of its tags, give --multi-label."
            )
        if first != row:
            repeats.append(path)
    return repeats


def _without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image_name(path) else path


def _normalized(text: str) -> str:
    """Remove the differences that Windows, macOS and spreadsheets cause: case, accent encoding, spaces."""
    return unicodedata.normalize("NFKC", text).casefold()
