"""What the commands that take a dataset share: their flags, and finding and opening its splits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dali_imagenet.utils.errors import UserError

if TYPE_CHECKING:
    from dali_imagenet.config.flags import Parser
    from dali_imagenet.pipelines.index import DatasetIndex
    from dali_imagenet.pipelines.splits.open import IndexOptions
    from dali_imagenet.pipelines.tools.access import Readers


_SETTINGS = (
    *("train_split", "val", "labels_from", "label_column", "text_encoding", "exif_rotate", "pixel_range"),
    *("multi_label", "uncertain_tags", "allow_missing_shards", "max_bad_files", "index_cache"),
)


class Splits(NamedTuple):
    paths: dict[str, Path]  # "train" and "val"; or for a folder that is one split, ""
    options: IndexOptions


def find_splits(folder: str | None, settings: Mapping[str, Any]) -> Splits:
    """`settings` are those of `train` that the user gave."""
    from dali_imagenet.assembly.data import DataFolder, index_options
    from dali_imagenet.config.layers import data_place
    from dali_imagenet.config.options import Config
    from dali_imagenet.distributed.world import World
    from dali_imagenet.pipelines.sources.registry import find_split
    from dali_imagenet.pipelines.sources.unsupported import explain_missing_folder
    from dali_imagenet.pipelines.splits.fetching import local_dataset

    config, world = Config(**{name: value for name, value in settings.items() if value is not None}), World()
    path = local_dataset(
        data_place(folder), config.stage_to, world, [config.train_split, config.val]
    ).absolute()
    options = index_options(config, world)
    if not path.is_dir():
        if find_split(path, options.reading) is None:
            raise UserError(explain_missing_folder(path))
        return Splits({"": path}, options)
    data = DataFolder(path, config, replace(options, dataset=path))
    named = {"train": settings.get("train_split"), "val": settings.get("val")}
    found = {role: data.split(role)[0] if name else data.find(role) for role, name in named.items()}
    if paths := {role: split for role, split in found.items() if split}:
        return Splits(paths, data.options)
    return Splits({"": path}, options)


def first_split(folder: str | None, stage_to: str | None = None) -> Path:
    """The training split, or else the only split that the folder has."""
    return next(iter(find_splits(folder, {"stage_to": stage_to}).paths.values()))


def new_parser(command: str, description: str) -> Parser:
    from dali_imagenet.config.flags import Parser

    return Parser(f"dali-imagenet data {command}", description)


def add_dataset_flags(parser: Parser) -> None:
    parser.add_settings(*_SETTINGS)
    add_stage_flag(parser)


def add_stage_flag(parser: Any) -> None:
    parser.add_argument(
        "--stage-to", metavar="DIR", help="where a URL is fetched, and compressed shards unpacked"
    )


def open_splits(splits: Splits, **changes: Any) -> dict[str, DatasetIndex]:
    """Each split keeps its own classes. Labels that are only numbers get the training set's class names.

    `changes` are fields of `IndexOptions`.
    """
    from dali_imagenet.pipelines.splits.open import name_numeric_labels, open_split, training_labels

    options = replace(splits.options, **changes)
    opened: dict[str, DatasetIndex] = {}
    for role, path in splits.paths.items():
        opened[role] = open_split(path, replace(options, role=role or None).beside(opened.get("train")))
    for role in opened.keys() - {"train"}:
        if opened[role].is_numbered:
            train = opened.get("train") or training_labels(
                options.dataset or splits.paths[role].parent, options
            )
            opened[role] = name_numeric_labels(opened[role], train, None)
    return opened


def format_bytes(count: int) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(count, "B")


def readers_of_dataset(found: Splits, opened: Mapping[str, DatasetIndex]) -> Readers:
    """Who can read the images and labels of all the `opened` splits."""
    from dali_imagenet.pipelines.sources.registry import find_split
    from dali_imagenet.pipelines.tools.access import readers_of_split, shared

    return shared(
        readers_of_split(
            index, find_split(found.paths[role], replace(found.options, role=role or None).reading)
        )
        for role, index in opened.items()
    )
