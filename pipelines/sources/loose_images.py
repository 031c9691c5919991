"""Reading a split of loose images: list its sensible readings, take the only one, and refuse several.

A reading says which images the split has, and the label of each. Its class folders are one reading. Each
table that names its images gives one for each column that could be the label. Readings that give the same
images in the same groups count as one. What is left is refused, with the flag that chooses each.
A list that has no labels takes them from its images' folders, or else from a table for all splits.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.folder_rivals import (
    Folders,
    chooses_other_images,
    folders_of,
    only_number_images,
    serious_readings,
)
from dali_imagenet.pipelines.sources.folder_rules import DoubtfulFoldersError, NoClassFoldersError
from dali_imagenet.pipelines.sources.folders import ClassFolders, Files, Tree
from dali_imagenet.pipelines.sources.image_lists import ListReader, NoRowsError
from dali_imagenet.pipelines.sources.label_columns import (
    LabelColumn,
    NoSuchColumnError,
    label_columns,
    only_column,
)
from dali_imagenet.pipelines.sources.label_file import ImageList, folder_column, labelled_images
from dali_imagenet.pipelines.sources.label_table import NotALabelFileError
from dali_imagenet.pipelines.sources.names import TRAIN
from dali_imagenet.pipelines.sources.reading import (
    FOLDERS_FLAG,
    Reading,
    SeveralReadingsError,
    distinct_readings,
    refusal,
    tag_flags,
    with_tags_if_asked,
)
from dali_imagenet.pipelines.sources.split import Source, Split
from dali_imagenet.pipelines.sources.split_columns import SplitColumnError, split_columns
from dali_imagenet.pipelines.sources.table_search import (
    draws_on_other_folders,
    held_out_lists,
    is_named_for,
    label_files,
    may_divide,
    other_tables,
    tables_of_all_splits,
)
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.files import explain_os_errors, read_chunks


def find_loose_images(split: Split) -> Source | None:
    """The source of a split whose images are files. None if the dataset has no such split."""
    tables = [*label_files(split), *other_tables(split)]
    if split.tree is not None:
        return loose_images(split, split.tree, tables)
    if label_files(split):
        return LooseImages(split, None, label_files(split))
    if not (dividing := list(filter(may_divide, tables))):
        return None
    source = LooseImages(split, None, dividing)
    return source if source.names_images() or (split.named_role and source.has_broken_table()) else None


def loose_images(split: Split, tree: Files, tables: Sequence[Path]) -> Source:
    """`tree` is the split's own folder, or tars that stand for it."""
    if tables or held_out_lists(split):
        return LooseImages(split, tree, tables)
    return ClassFolders(tree, is_stated=split.options.labels_from == "folders")


class LooseImages:
    """A split with tables near it, as a Source. Without a folder of its own, its images are anywhere."""

    def __init__(self, split: Split, own: Files | None, tables: Sequence[Path]) -> None:
        self._split, self._own, self._tables, self._options = split, own, tables, split.options
        is_stated = self._options.labels_from == "folders"
        self._folders = ClassFolders(own, is_stated) if own else None
        if own and own is split.tree and not is_stated:
            named = (table for table in tables if is_named_for(split, table))
            if any(draws_on_other_folders(split, table) for table in named):
                own = None
        self._tree = own or Tree(split.dataset, images_only=True)
        self.root = self._tree.root
        self._reader = ListReader(split, self._tree, is_whole_dataset=own is None)

    def fingerprint(self) -> str:
        options, names = self._options, self._split.names
        settings = (options.text_encoding, options.labels_from, options.label_column, self._evidence.name)
        role = options.role if self._split.label_file else None
        digest = xxh3_128(ascii((self._tree.fingerprint(), names, role, settings)).encode())
        for table in dict.fromkeys([*self._tables, *self._shared_tables, *held_out_lists(self._split)]):
            with explain_os_errors(f"read the label file {table}"):
                digest.update(os.fsencode(table.name))
                for chunk in read_chunks(table, "label file"):
                    digest.update(chunk)
        return digest.hexdigest()

    def class_names(self) -> list[str]:
        """Empty if only the listing can tell."""
        if self._folders is None or label_files(self._split) or self._options.labels_from == "file":
            return []
        return self._folders.class_names()

    def column(self, name: str) -> dict[str, str]:
        """Each image's value in the column `name` of the first table that has it."""
        lists = [images for images in self._lists(is_needed=True, errors=[]) if images.found]
        lists += [other for images in lists for other in self._joined(images, [])]
        for images in lists:
            if (column := images.table.find_column(name)) is not None:
                return images.values(images.table.columns[column])
        names = [
            images.table.name_of(column) for images in lists for column in range(len(images.table.columns))
        ]
        raise UserError(
            f"--group-by: no table of {self.root} has a column {name!r}. There is "
            f"{first_few(names, 20) or 'none'}."
        )

    def names_images(self) -> bool:
        """Whether a table has rows for this split, with images that are there."""
        return any(images.found for images in self._lists(is_needed=True, errors=[]))

    def has_broken_table(self) -> bool:
        """Whether a table has a mistake, such as its encoding, that hides which splits it has."""
        errors: list[UserError] = []
        self._lists(is_needed=True, errors=errors)
        return not all(isinstance(error, NoRowsError | NotALabelFileError) for error in errors)

    def lists_few_images(self) -> bool:
        """Whether it is a list of at most half of the dataset's images."""
        found = {path for images in self._lists(is_needed=True, errors=[]) for path in images.found}
        return self._own is None and 0 < 2 * len(found) <= len(self._reader.finder.images)

    def listing(self) -> DatasetIndex:
        index = self._only_reading()
        for table in held_out_lists(self._split):
            with suppress(NotALabelFileError):
                index = _without(index, self._reader.read_whole(table))
        return index

    def _only_reading(self) -> DatasetIndex:
        folders: DatasetIndex | None = None
        errors: list[UserError] = []
        try:
            folders = self._folders.listing() if self._folders else None
        except (NoClassFoldersError, DoubtfulFoldersError) as error:
            errors.append(error)
        if folders is not None and self._options.labels_from == "folders":
            return folders
        is_file_stated = self._options.labels_from == "file" or self._options.label_column
        has_usual_file = bool(label_files(self._split))
        if folders is None or is_file_stated or (has_usual_file and self._evidence is Folders.STORAGE):
            readings = self._table_readings(errors, len(folders) // 2 if folders else 0)
            self._check_is_undivided(errors)
            if readings:
                return self._only(readings)
            if (
                folders is None
                or self._tree is not self._own
                or (is_file_stated and self._options.role == TRAIN)
            ):
                raise self._most_telling(errors)
            return folders
        return self._against_folders(folders)

    def _table_readings(self, errors: list[UserError], too_few: int) -> list[Reading]:
        """Those of the files with usual names, or else of the others. Marked columns go before the rest.

        Any other table that has `too_few` of the images, and is no split's list, is unrelated.
        """
        usual = label_files(self._split)
        for tables in (usual, [table for table in self._tables if table not in usual]):
            readings = []
            for images in self._lists(True, errors, tables):
                try:
                    if images.table.path in usual or len(images.found) > (
                        0 if images.is_of_split else too_few
                    ):
                        readings += self._readings_of(images)
                except UserError as error:
                    self._note(error, images.table.path, errors)
            if readings:
                return [reading for reading in readings if reading.column.is_marked] or readings
        return []

    def _lists(
        self, is_needed: bool, errors: list[UserError], tables: Sequence[Path] | None = None
    ) -> list[ImageList]:
        lists = []
        for table in self._tables if tables is None else tables:
            try:
                lists.append(self._reader.read(table, is_needed))
            except UserError as error:
                self._note(error, table, errors)
        return lists

    def _note(self, error: UserError, table: Path, errors: list[UserError]) -> None:
        """A mistake in the split's own label file ends the reading. Any other table may be unrelated."""
        is_usual = table in label_files(self._split)
        is_other_kind = isinstance(error, NotALabelFileError | NoClassFoldersError)
        if is_usual and is_named_for(self._split, table) and not is_other_kind:
            raise error
        if is_usual or not is_other_kind or isinstance(error, NoSuchColumnError):
            errors.append(error)

    def _check_is_undivided(self, errors: list[UserError]) -> None:
        """A folder that one table divides into splits is not read as a whole by way of another."""
        for error in errors:
            if isinstance(error, SplitColumnError) and not self._split.named_role and self._own:
                raise error

    def _most_telling(self, errors: list[UserError]) -> UserError:
        """A table's error says more than that of the folders, which comes first."""
        return errors[-1] if errors else UserError(f"No table in {self._split.dataset} lists its images.")

    def _readings_of(self, images: ImageList) -> list[Reading]:
        """By the list's own columns, or else its images' folders, or else a table for all splits."""
        table, wanted = images.table, self._options.label_column
        if not wanted and self._options.tags.multi_label and table.find_column("tags") is not None:
            wanted = "tags"  # although it may have a column `label` too
        taken = (table.file_column, *split_columns(table))
        others = [table.name_of(column) for column in range(len(table.columns)) if column not in taken]
        if others and (columns := label_columns(table, wanted)):
            return [Reading(images, column) for column in columns]
        errors: list[UserError] = []
        joined = self._joined_readings(images, errors)
        marked = [reading for reading in joined if reading.column.is_marked]
        by_folder = []
        with suppress(NoClassFoldersError):
            by_folder = [Reading(images, folder_column(images, self.root))]
        if by_folder and len(set(by_folder[0].labels.values())) > 1 and not (wanted and marked):
            self._check_folders_agree(by_folder[0], marked)
            return by_folder
        is_own = images.is_of_split or table.path in label_files(self._split)
        if not marked and is_own and (column := only_column(table)):
            return [Reading(images, column)]
        if joined:
            return [_only_joined(self._split, table.path, marked or joined)]
        if errors:
            raise errors[-1]
        if by_folder:
            return by_folder
        if not others:
            raise NotALabelFileError(f"{table.path} lists images, but gives no labels.")
        raise UserError(
            f"{table.path} has no column that looks like a label, only {first_few(others, 8)}. If one of "
            f"those is the label, name it, as in {LabelColumn(others[0], []).flag}."
        )

    def _joined_readings(self, images: ImageList, errors: list[UserError]) -> list[Reading]:
        wanted, readings = self._options.label_column, []
        for other in self._joined(images, errors):
            try:
                readings += [Reading(other, column) for column in label_columns(other.table, wanted)]
            except NotALabelFileError as error:
                errors.append(error)
        if not wanted:
            return readings
        named = [reading for reading in readings if reading.column.is_marked]
        # A number is offered only for a column that has no heading.
        return [reading for reading in named if reading.column.name == wanted] or named

    def _joined(self, images: ImageList, errors: list[UserError]) -> list[ImageList]:
        """The rows that the tables for all splits have for a split's images."""
        lists = []
        for table in self._shared_tables if images.is_of_split else []:
            try:
                if table != images.table.path:
                    lists.append(self._reader.rows_for(images, table))
            except UserError as error:
                if not isinstance(error, NotALabelFileError):
                    errors.append(error)
        return lists

    def _check_folders_agree(self, by_folder: Reading, marked: list[Reading]) -> None:
        if self._options.labels_from == "folders" or any(r.agrees_with(by_folder.labels) for r in marked):
            return
        for reading in marked[:1]:
            advice = f"give {FOLDERS_FLAG}" if self._split.label_file is None else "move that table away"
            raise UserError(
                f"{reading.images.table.path} sorts the images into other classes than their folders. To "
                f"follow it, give {reading.column.flag}. To follow the folders, {advice}."
            )

    def _against_folders(self, folders: DatasetIndex) -> DatasetIndex:
        """The folders, unless a table gives another result."""
        errors: list[UserError] = []
        try:
            lists = [images for images in self._lists(False, errors) if images.found]
            prefix = "" if self._tree is self._own else f"{folders.root.relative_to(self.root)}/"
            labels = folders.labels.tolist() if lists else []
            class_of = {prefix + folders.path(i): folders.classes[label] for i, label in enumerate(labels)}
            readings = [
                reading
                for images in lists
                for reading in serious_readings(self._split, images, class_of, self._evidence)
            ]
            self._check_is_undivided(errors)
        except UserError as error:
            raise UserError(f"{error} To use the class folders instead, give {FOLDERS_FLAG}.") from None

        rivals = [r for r in readings if not r.agrees_with(class_of) or chooses_other_images(r, class_of)]
        if rivals and self._evidence is not Folders.CLASSES and only_number_images(folders.classes, rivals):
            return self._only(rivals)
        if rivals or self._tree is not self._own:
            raise refusal(self._split, distinct_readings(rivals), len(self._tables), class_of)
        own_list = next((r for r in readings if r.images.table.path in label_files(self._split)), None)
        return folders if own_list is None else self._as_listed(folders, own_list)

    def _as_listed(self, folders: DatasetIndex, reading: Reading) -> DatasetIndex:
        """The split's own list agrees with the folders, but for a few images. It may number the classes."""
        images = reading.images
        if not reading.column.name and not images.is_of_split:
            return folders
        listed = self._index_of(reading) if reading.column.name else folders
        if listed.is_multi_label and images.is_of_split:
            return self._with_unlisted(listed, images)
        if len(listed.classes) > len(listed.numbers) > 0:  # the numbers have a gap, which folders would close
            return self._with_unlisted(listed, images)
        if not images.is_of_split:
            return replace(folders, numbers=listed.numbers)
        kept = np.array([folders.path(i) in images.found for i in range(len(folders))])
        bad_files = (*folders.bad_files, *images.bad_files())
        index = replace(folders.subset(np.flatnonzero(kept)), numbers=listed.numbers, bad_files=bad_files)
        return self._with_unlisted(index, images)

    def _only(self, readings: list[Reading]) -> DatasetIndex:
        reading, *others = distinct_readings(with_tags_if_asked(readings, self._split))
        if others:
            raise refusal(self._split, [reading, *others], len(self._tables))
        return self._with_unlisted(self._index_of(reading), reading.images)

    def _index_of(self, reading: Reading) -> DatasetIndex:
        return labelled_images(reading.images, reading.column, self.root, self._options.tags)

    def _with_unlisted(self, index: DatasetIndex, images: ImageList) -> DatasetIndex:
        if self._tree is not self._own or split_columns(images.table):  # the others are other splits'
            return index
        if not (unlisted := sorted(self._reader.finder.images - images.found.keys())):
            return index
        name = images.table.path.name
        note = f"{len(unlisted)} image(s) are not in {name}, and are not used: {first_few(unlisted)}."
        return replace(index, notes=(*index.notes, note))

    @cached_property
    def _shared_tables(self) -> list[Path]:
        return [] if self._tree is self._own else tables_of_all_splits(self._split)

    @cached_property
    def _evidence(self) -> Folders:
        return folders_of(self._split, self._own) if self._own else Folders.UNKNOWN


def _only_joined(split: Split, listed: Path, readings: list[Reading]) -> Reading:
    """--train-split and -v cannot choose among these, since they name the list."""
    readings = distinct_readings(with_tags_if_asked(readings, split))
    if len(readings) == 1:
        return readings[0]
    choices = {
        " ".join([reading.column.flag, *tag_flags(reading, split)]): f"of {reading.images.table.path.name}"
        for reading in readings
    }
    if len(choices) == 1:
        tables = first_few([reading.images.table.path.name for reading in readings])
        raise SeveralReadingsError(f"{tables} give the images of {listed} different labels. Keep only one.")
    raise SeveralReadingsError(f"The images of {listed} have several labellings. Choose one:", choices)


def _without(index: DatasetIndex, held_out: ImageList) -> DatasetIndex:
    """A list of all the images sets none apart."""
    kept = [row for row in range(len(index)) if index.path(row) not in held_out.found]
    if len(kept) in (0, len(index)):
        return index
    note = f"{len(index) - len(kept)} image(s) are in {held_out.table.path.name}, and are not trained on."
    return replace(index.subset(np.array(kept)), notes=(*index.notes, note))
