"""Opening the dataset that a command other than `train` is given."""

from pathlib import Path

from dali_imagenet.config.data_folder import data_folder
from dali_imagenet.config.flags import Parser
from dali_imagenet.config.options import OPTIONS
from dali_imagenet.pipelines.bad_files import BadFileLimit
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.registry import find_place, why_absent
from dali_imagenet.pipelines.splits import Indexing, name_numbers, open_index, training_labels
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.limits import read_limit


def add_dataset_flags(parser: Parser) -> None:
    for name, short in (("val", ["-v"]), ("max_bad_files", []), ("index_cache", [])):
        parser.add_argument(
            *short, OPTIONS[name].flag, metavar=OPTIONS[name].metavar, help=OPTIONS[name].help
        )


def find_splits(given: str | None, val: str | None = None) -> dict[str, Path]:
    """Those of "train" and "val" that the folder has. If neither, it is one split, under the name ""."""
    data = data_folder(given).absolute()
    if not data.is_dir():
        raise UserError(f"There is no data folder {data}.")
    if val and find_place(data / val) is None:
        raise UserError(why_absent(data, val))
    named = {"train": data / "train", "val": data / (val or "val")}
    return {name: split for name, split in named.items() if find_place(split)} or {"": data}


def open_splits(
    splits: dict[str, Path], cache: str | None, max_bad_files: BadFileLimit, anew: bool = False
) -> dict[str, DatasetIndex]:
    """Each keeps its own classes, but bare numbers get the names that the training set has for them."""
    if max_bad_files is not None:
        read_limit(max_bad_files, 0, "--max-bad-files")  # before the scan, and not after it
    indexing = Indexing(cache_folder(cache), max_bad_files, anew=anew)
    opened = {name: open_index(split, None, indexing) for name, split in splits.items()}
    for name in opened.keys() - {"train"}:
        if opened[name].is_numbered:
            trained = opened.get("train") or training_labels(splits[name].parent, indexing.cache)
            opened[name] = name_numbers(opened[name], trained, None)
    return opened


def open_first_split(given: str | None) -> DatasetIndex:
    return open_index(next(iter(find_splits(given).values())))
