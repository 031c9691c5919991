"""`dali-imagenet data check`, `data prepare`, `data import` and `data pack`."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dali_imagenet.cli.main import dispatch
from dali_imagenet.cli.output import Results, run_and_print
from dali_imagenet.config.flags import Parser
from dali_imagenet.config.options import OPTIONS
from dali_imagenet.config.precedence import RECIPES, data_folder
from dali_imagenet.pipelines.bad_files import BadFileLimit, check_bad_files
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources.folders import entries
from dali_imagenet.pipelines.sources.packs import PackSettings
from dali_imagenet.pipelines.sources.registry import explain_missing_split, find_split
from dali_imagenet.pipelines.splits.checks import check_agreement
from dali_imagenet.pipelines.splits.open import IndexOptions, name_numbers, open_index, training_labels
from dali_imagenet.pipelines.tools.ilsvrc import (
    flat_images,
    sort_validation,
    unpack_training,
    unpack_validation,
    validation_classes,
)
from dali_imagenet.pipelines.tools.pack_writer import DEFAULT_QUALITY, write_packs
from dali_imagenet.pipelines.tools.small_datasets import import_dataset
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder
from dali_imagenet.utils.tables import table
from dali_imagenet.utils.units import read_limit

log = logging.getLogger(__name__)


_OFFICIAL_NAMES = {
    "train": ["ILSVRC2012_img_train.tar"],
    "val": ["ILSVRC2012_img_val.tar", "val"],
    "devkit": ["ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12.tar", "ILSVRC2012_devkit_t12"],
}


def main(argv: Sequence[str]) -> int:
    commands = {
        "check": (_check_command, "count a dataset's images, and find broken files and duplicates"),
        "prepare": (_prepare_command, "unpack ImageNet's official archives into class folders"),
        "import": (_import_command, "turn MNIST, Fashion-MNIST or CIFAR into a pack"),
        "pack": (_pack_command, "write a dataset as memory-mapped shards, perhaps resized"),
    }
    return dispatch("dali-imagenet data", commands, argv)


def _check_command(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet data check",
        "Index a dataset anew, and report its counts, sizes, formats, broken files and duplicates.",
    )
    parser.add_argument("data", metavar="DIR", help="a dataset in any layout, or one split")
    parser.add_argument("--full", action="store_true", help="decode every image")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--sheet", default="contact-sheet.png", metavar="FILE", help="(default: %(default)s)")
    add_dataset_flags(parser)
    given = parser.parse(argv)
    if given.max_bad_files is not None:
        read_limit(given.max_bad_files, 0, "--max-bad-files")
    problems: list[str] = []
    run_and_print(lambda: _check(given, problems), _check_report, given.json)
    if problems:
        raise UserError(f"Training on this dataset would stop. {problems[0]}")
    return 0


def _check(given: argparse.Namespace, problems: list[str]) -> Results:
    from dali_imagenet.pipelines.tools.survey import draw_contact_sheet, find_duplicates, summarize, survey

    opened = open_splits(find_splits(given.data, given.val), given.index_cache, "100%", anew=True)
    splits = {
        name or Path(given.data).absolute().name: survey(index, given.full) for name, index in opened.items()
    }
    indexes = [split.index for split in splits.values()]
    try:
        _check_as_training_does(indexes, given.max_bad_files)
    except UserError as error:
        problems.append(str(error))
    sheet: Path | None = Path(given.sheet).expanduser().absolute()
    try:
        draw_contact_sheet(indexes[0], Path(given.sheet).expanduser())
    except UserError as error:
        log.warning("There is no contact sheet. %s", error)
        sheet = None
    return {
        "splits": {name: summarize(split) for name, split in splits.items()},
        "duplicates": find_duplicates(*splits.values()) if len(splits) == 2 else [],
        "problems": problems,
        "contact_sheet": sheet and str(sheet),
    }


def _check_as_training_does(indexes: list[DatasetIndex], limit: str | None) -> None:
    for index in indexes:
        check_bad_files(index, limit)
    if len(indexes) == 2:
        train, val = indexes
        check_agreement(train, val.with_classes(train.classes, f"the classes of {train.root}"))


def _check_report(results: Results) -> str:
    splits = results["splits"]
    classes = dict.fromkeys(name for split in splits.values() for name in split["classes"])
    counts = [[name, *(str(split["classes"].get(name, 0)) for split in splits.values())] for name in classes]
    lines = [table([["class", *splits], *counts])]
    for name, split in splits.items():
        filled = [count for count in split["classes"].values() if count] or [0]
        size = tqdm.format_sizeof(split["bytes"], "B")
        lines += [
            f"\n{name}: {split['images']} images, {size}",
            f"  classes: {np.count_nonzero(filled)}, of {min(filled)} to {max(filled)} images",
            *(
                "  {}: {min} to {max} px, median {median}".format(side, **split[side])
                for side in ("width", "height")
            ),
            "  formats: " + ", ".join(f"{count} {kind}" for kind, count in split["formats"].items()),
            f"  broken files: {len(split['broken'])}",
            *("    {path}: {reason}".format(**file) for file in split["broken"]),
        ]
    if len(splits) == 2:
        lines.append(f"\nExact duplicates across train and val: {len(results['duplicates'])}")
        lines += ["  train {train} = val {val}".format(**pair) for pair in results["duplicates"]]
    if results["contact_sheet"]:
        lines.append(f"\nAugmented samples: {results['contact_sheet']}")
    return "\n".join(lines)


def _prepare_command(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet data prepare",
        "Unpack ImageNet's official archives into DST/train and DST/val. If it is interrupted, repeat it.",
    )
    parser.add_argument("source", metavar="SRC", help="holds the archives, or a val/ that was unpacked flat")
    parser.add_argument("target", metavar="DST", nargs="?", help="(default: SRC)")
    for part, names in _OFFICIAL_NAMES.items():
        parser.add_argument(f"--{part}", metavar="PATH", help=f"(default: SRC/{names[0]})")
    given = parser.parse(argv)
    source, target = Path(given.source).expanduser(), Path(given.target or given.source).expanduser()
    train, val, devkit = (
        _find_archive(getattr(given, part), source, names) for part, names in _OFFICIAL_NAMES.items()
    )
    if not (train or val):
        raise UserError(
            f"{source} has neither ILSVRC2012_img_train.tar nor ILSVRC2012_img_val.tar, and no val/."
        )

    if val:  # first, since it is quick and has more that can be wrong
        _prepare_validation(val, devkit, target / "val")
    if train and not _is_there(target / "train"):
        log.info("Unpacking %s.", train)
        unpack_training(train, target / "train")
    log.info("Next: dali-imagenet data check %s", shlex.quote(str(target)))
    return 0


def _find_archive(given: str | None, source: Path, names: list[str]) -> Path | None:
    if given and not Path(given).expanduser().exists():
        raise UserError(f"There is no file {given}.")
    paths = [Path(given).expanduser()] if given else [source / name for name in names]
    return next((path for path in paths if path.exists()), None)


def _prepare_validation(val: Path, devkit: Path | None, target: Path) -> None:
    if target.is_dir() and flat_images(target):
        val = target
    elif _is_there(target):
        return
    if devkit is None:
        raise UserError(
            "The validation labels are in ILSVRC2012_devkit_t12.tar.gz. Put it in SRC, or give --devkit."
        )
    log.info("Sorting %s.", val)
    (sort_validation if val.is_dir() else unpack_validation)(val, validation_classes(devkit), target)


def _is_there(split: Path) -> bool:
    if is_there := split.exists() and bool(entries(split)):
        log.info("%s is there already, and is left as it is.", split)
    return is_there


def _import_command(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet data import",
        "Turn MNIST, Fashion-MNIST, CIFAR-10 or CIFAR-100 into a raw pack. The test set becomes val/.",
    )
    parser.add_argument("source", metavar="SRC", help="a folder of IDX files, or a CIFAR archive or folder")
    parser.add_argument("target", metavar="DST", help="a new or empty folder")
    given = parser.parse(argv)
    dataset = import_dataset(Path(given.source).expanduser(), Path(given.target).expanduser().absolute())
    train, val = (dataset.splits[name].images for name in ("train", "val"))
    log.info(
        "%s: %d training and %d validation images, %d classes.",
        dataset.name,
        len(train),
        len(val),
        len(dataset.classes),
    )
    side = min(train.shape[1:3])
    recipe = dataset.name.lower() if dataset.name.lower() in RECIPES else "cifar10" if side == 32 else "mnist"
    log.info("Next: dali-imagenet train -d %s --recipe %s", shlex.quote(given.target), recipe)
    return 0


def _pack_command(argv: Sequence[str]) -> int:
    given = _parse_pack_flags(argv)

    from dali_imagenet.launch.hardware import own_cores  # late, so that --help does not wait for torch

    target = Path(given.target).expanduser().absolute()
    is_encoded = given.size and given.encoding == "jpeg"
    settings = PackSettings(
        given.encoding, given.size, given.quality or DEFAULT_QUALITY if is_encoded else None
    )
    opened = open_splits(find_splits(given.source, given.val), given.index_cache, given.max_bad_files)
    splits = {target / name: index for name, index in opened.items()}
    _check_apart(splits)
    if given.size:
        log.info("A resized pack is lossy, and cannot give the originals back. Keep them.")
    try:
        write_packs(splits, settings, given.threads or own_cores())
    except KeyboardInterrupt:
        log.info("\nThe finished shards are kept. Repeat the command to go on.")
        raise
    for folder, index in splits.items():
        size = tqdm.format_sizeof(sum(file.stat().st_size for file in folder.iterdir()), "B")
        log.info("%s: %d images, %d classes, %s.", folder, len(index), len(index.classes), size)
    if target / "train" in splits and target / "val" in splits:
        log.info("Next: dali-imagenet train -d %s", shlex.quote(given.target))
    return 0


def _parse_pack_flags(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        "dali-imagenet data pack",
        "Write a dataset as memory-mapped shards. Repeating the command goes on after an interruption, "
        "and repairs damage.",
    )
    parser.add_argument("source", metavar="SRC", help="a dataset in any layout, or one split")
    parser.add_argument("target", metavar="DST", help="a new or empty folder")
    parser.add_count("--size", default=None, help="cap the shorter side, which is lossy (default: keep it)")
    parser.add_argument(
        "--encoding",
        choices=("jpeg", "raw"),
        default="jpeg",
        help="jpeg keeps the bytes of images that are not resized; raw stores pixels (default: jpeg)",
    )
    parser.add_count("--quality", default=None, help="of resized JPEGs, up to 100 (default: 90)")
    add_dataset_flags(parser)
    parser.add_count("-j", "--threads", default=None, help="(default: one for each core)")
    given = parser.parse(argv)
    if given.quality and given.quality > 100:
        parser.error(f"--quality must be at most 100, not {given.quality}")
    if given.quality and not (given.size and given.encoding == "jpeg"):
        parser.error("--quality is for resized JPEGs: it needs --size, and not --encoding raw")
    return given


def _check_apart(splits: dict[Path, DatasetIndex]) -> None:
    for folder, index in product(splits, splits.values()):
        if folder.resolve().is_relative_to(index.root.resolve()):
            raise UserError(
                f"The pack would lie inside {index.root}, which it is made from. Name another folder."
            )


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
    if val and find_split(data / val) is None:
        raise UserError(explain_missing_split(data, val))
    named = {"train": data / "train", "val": data / (val or "val")}
    return {name: split for name, split in named.items() if find_split(split)} or {"": data}


def open_splits(
    splits: dict[str, Path], cache: str | None, max_bad_files: BadFileLimit, anew: bool = False
) -> dict[str, DatasetIndex]:
    """Each keeps its own classes, but bare numbers get the names that the training set has for them."""
    if max_bad_files is not None:
        read_limit(max_bad_files, 0, "--max-bad-files")  # before the scan, and not after it
    indexing = IndexOptions(cache_folder(cache), max_bad_files, anew=anew)
    opened = {name: open_index(split, None, indexing) for name, split in splits.items()}
    for name in opened.keys() - {"train"}:
        if opened[name].is_numbered:
            trained = opened.get("train") or training_labels(splits[name].parent, indexing.cache)
            opened[name] = name_numbers(opened[name], trained, None)
    return opened


def open_first_split(given: str | None) -> DatasetIndex:
    return open_index(next(iter(find_splits(given).values())))
