"""Whether a table and the class folders beside it are rival readings of a split.

A table is no rival of the class folders if it numbers the images, describes only a few, or has a column that
agrees with the folders and none that is marked as the label. The folders are no rival of the split's own
label file if they only store the images: the other split has other folders or none, or they are numbered.
A side table, such as patients.csv or train_boxes.csv, needs a heading that speaks of labels to be a rival.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from dali_imagenet.pipelines.sources.devkit import WORDNET_ID
from dali_imagenet.pipelines.sources.folders import Files, class_folders
from dali_imagenet.pipelines.sources.label_columns import (
    LabelColumn,
    checked_labels,
    label_columns,
    same_grouping,
    speaks_of_labels,
)
from dali_imagenet.pipelines.sources.label_file import ImageList
from dali_imagenet.pipelines.sources.names import TEST, TRAIN, VAL, is_storage_folder, role_in_name, words_of
from dali_imagenet.pipelines.sources.reading import Reading
from dali_imagenet.pipelines.sources.split import Split
from dali_imagenet.pipelines.sources.split_columns import split_columns
from dali_imagenet.pipelines.sources.table_search import (
    is_named_for,
    label_files,
)
from dali_imagenet.utils.errors import UserError

# Folders that agree with such a column are no classes.
_GROUP_WORDS = {"patient", "subject", "person", "participant", "site", "camera", "source", "video", "session"}


class Folders(Enum):
    """What the dataset's other split says of this one's folders."""

    UNKNOWN = auto()
    CLASSES = auto()  # it has the same ones
    STORAGE = auto()  # it has other ones or none, and a label file


def folders_of(split: Split, tree: Files) -> Folders:
    """`tree` has the split's own images."""
    if not split.named_role:
        return Folders.UNKNOWN
    own = {name for name in tree.top_folders() if not is_storage_folder(name)}
    if tree.top_folders() and not own and label_files(split):
        return Folders.STORAGE
    for name in (VAL, TEST) if split.named_role == TRAIN else (TRAIN,):
        try:
            other = Split.at(split.dataset / name)
        except UserError:  # it has several folders, and -v names one
            continue
        folders = class_folders(other.folder) if other.folder else []
        if own.intersection(folders):
            return Folders.CLASSES
        if label_files(other) and (name == VAL or not all(map(is_storage_folder, folders))):
            return Folders.STORAGE
    return Folders.UNKNOWN


def serious_readings(
    split: Split, images: ImageList, class_of: dict[str, str], evidence: Folders
) -> list[Reading]:
    """The readings of a table that are worth setting against the class folders."""
    table, is_own = images.table, is_named_for(split, images.table.path)
    is_side_table = _is_side_table(split, images, class_of, evidence)
    if is_side_table and not split_columns(table):
        images = replace(images, is_of_split=False)
    if not images.is_of_split and 2 * len(images.found) <= len(class_of):
        return []
    try:
        readings = [Reading(images, column) for column in label_columns(table, None)]
    except UserError:
        if is_own and evidence is not Folders.CLASSES:
            raise
        readings = []
    if not split.options.tags.multi_label and table.path not in label_files(split):
        readings = [reading for reading in readings if not _are_facts(reading)]
    if is_side_table:
        readings = [r for r in readings if speaks_of_labels(table, r.column) or r.agrees_with(class_of)]
    is_clear = len(readings) == 1 and (is_own or readings[0].column.is_marked)
    if is_clear and is_own and table.path in label_files(split) and not _has_tags(split, readings[0]):
        checked_labels(table, readings[0].column)
    agreeing = [reading for reading in readings if reading.agrees_with(class_of)]
    others = [r for r in readings if r not in agreeing and len(set(r.labels.values())) < len(r.labels)]
    if agreeing:
        return agreeing[:1]
    if is_clear and (others or set(readings[0].labels.values()) & set(class_of.values())):
        return readings
    if others and (evidence is not Folders.CLASSES or others[0].column.is_marked):
        return others
    if len(table.columns) > 1 and not role_in_name(table.path.name) and not split_columns(table):
        return []  # such as captions, which need not cover every image
    return [Reading(images, LabelColumn("", [class_of.get(path, "?") for path in images.paths]))]


def _are_facts(reading: Reading) -> bool:
    """Whether it is a run of 0/1 columns, such as is_blurred and is_dark, that nothing calls labels."""
    column = replace(reading.column, is_marked=False)
    return column.has_several and not speaks_of_labels(reading.images.table, column)


def _has_tags(split: Split, reading: Reading) -> bool:
    return bool(split.options.tags.multi_label) or reading.column.may_have_tags


def _is_side_table(split: Split, images: ImageList, class_of: dict[str, str], evidence: Folders) -> bool:
    """Whether it seems to add facts to class folders. A split's list has little but files and labels."""
    table = images.table
    are_numbered = len({re.sub(r"\d+", "", name) for name in set(class_of.values())}) == 1
    if evidence is Folders.STORAGE or (are_numbered and evidence is not Folders.CLASSES):
        return False
    folders = [class_of.get(path, "") for path in images.found]
    agree = [same_grouping(list(images.values(cells).values()), folders) for cells in table.columns]
    if any(agree[c] and _GROUP_WORDS.intersection(words_of(name)) for c, name in enumerate(table.headings)):
        return False
    if not is_named_for(split, table.path):
        return True
    if table.path in label_files(split) or role_in_name(words_of(table.path.stem)[-1]):
        return False
    return len(table.columns) > 2 and agree.count(False) > 1  # the files are one


def chooses_other_images(reading: Reading, class_of: dict[str, str]) -> bool:
    """A few differences are a thumbnail or a lost file. More make the list another dataset."""
    images = reading.images
    differences = len(class_of.keys() ^ images.found.keys()) + images.paths.count("")
    return images.is_of_split and differences > max(1, len(class_of) / 100)


def only_number_images(folders: Sequence[str], readings: list[Reading]) -> bool:
    """Whether folders such as p001 and p002 hold images whose labels are something else.

    A lone folder does too, if the table tells its images apart.
    """
    if len(folders) == 1:
        return all(len(set(reading.labels.values())) > 1 for reading in readings)
    are_numbered = len({re.sub(r"\d+", "", name) for name in folders}) == 1 and not WORDNET_ID.fullmatch(
        folders[0]
    )
    class_names = set(folders)
    return are_numbered and all(
        reading.column.is_marked
        and not class_names.issuperset(reading.labels.values())
        and not same_grouping(list(reading.labels.values()), [p.partition("/")[0] for p in reading.labels])
        for reading in readings
    )
