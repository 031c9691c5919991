"""`dali-imagenet data pack` and `data unpack`."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from dali_imagenet.cli.datasets import (
    add_dataset_flags,
    add_stage_flag,
    find_splits,
    format_bytes,
    new_parser,
    open_splits,
    readers_of_dataset,
)
from dali_imagenet.config.flags import settings_in
from dali_imagenet.utils.errors import UserError

if TYPE_CHECKING:
    from argparse import Namespace

    from dali_imagenet.pipelines.index import DatasetIndex

log = logging.getLogger(__name__)


def pack(argv: Sequence[str]) -> int:
    args = _parse_pack_flags(argv)

    from dali_imagenet.launch.hardware import own_cores
    from dali_imagenet.pipelines.sources.packs import PackSettings
    from dali_imagenet.pipelines.splits.checks import without_validation_images
    from dali_imagenet.pipelines.tools.access import say_who_reads
    from dali_imagenet.pipelines.tools.pack_writer import DEFAULT_QUALITY, write_packs

    target = Path(args.target).expanduser().absolute()
    quality = None
    if args.size and args.encoding == "jpeg":
        quality = args.quality or DEFAULT_QUALITY
    found = find_splits(args.source, settings_in(args))
    opened = open_splits(found)
    if args.size and {"train", "val"} <= opened.keys():  # once resized, they would no longer be identical
        opened["train"] = without_validation_images(opened["train"], opened["val"], found.options.cache)
    exif_rotate = bool(settings_in(args).get("exif_rotate")) or any(
        index.extents is not None and index.extents.is_always_upright for index in opened.values()
    )
    settings = PackSettings(args.encoding, args.size, quality, exif_rotate)
    splits = {target / name: index for name, index in _ready_to_pack(opened).items()}
    _check_pack_is_outside_source(splits)
    if args.size:
        log.info("A resized pack is lossy, and cannot give the originals back. Keep them.")
        if "val" in opened:
            log.info("The validation images are not resized, so they score as the files do.")
    readers = readers_of_dataset(found, opened)
    try:
        write_packs(
            splits, settings, args.threads or own_cores(), unresized=[target / "val"], readers=readers
        )
    except KeyboardInterrupt:
        log.info("\nThe finished shards are kept. Repeat the command to continue.")
        raise
    for folder, index in splits.items():
        size = format_bytes(sum(file.stat().st_size for file in folder.iterdir()))
        log.info("%s: %d images, %d classes, %s.", folder, len(index), len(index.classes), size)
    say_who_reads(readers)
    if target / "train" in splits and target / "val" in splits:
        log.info("Next: dali-imagenet train -d %s", shlex.quote(args.target))
    return 0


def unpack(argv: Sequence[str]) -> int:
    parser = new_parser("unpack", "Write the image files of a pack made without --size, byte for byte.")
    parser.add_argument("source", metavar="PACK", help="a pack, or one split of it")
    parser.add_argument("target", metavar="DST", help="a folder; no file in it is overwritten")
    add_stage_flag(parser)
    args = parser.parse(argv)

    from dali_imagenet.pipelines.tools.unpack import open_lossless_pack, write_files

    target = Path(args.target).expanduser().absolute()
    splits = {
        target / name: open_lossless_pack(split)
        for name, split in find_splits(args.source, settings_in(args)).paths.items()
    }
    for folder, index in splits.items():
        write_files(index, folder)
        log.info("%s: %d images.", folder, len(index))
    return 0


def _parse_pack_flags(argv: Sequence[str]) -> Namespace:
    parser = new_parser(
        "pack",
        "Write a dataset as a few large shards. Repeating the command resumes after an interruption, "
        "and repairs damage.",
    )
    parser.add_argument("source", metavar="SRC", help="a dataset in any layout, or one split")
    parser.add_argument("target", metavar="DST", help="a new or empty folder")
    parser.add_count(
        "--size", default=None, help="cap the shorter side, except in val; lossy (default: keep it)"
    )
    parser.add_argument(
        "--encoding",
        choices=("jpeg", "raw"),
        default="jpeg",
        help="jpeg keeps the bytes of images that are not resized; raw stores pixels (default: jpeg)",
    )
    parser.add_count("--quality", default=None, help="of resized JPEGs, up to 100 (default: 90)")
    add_dataset_flags(parser)
    parser.add_count("-j", "--threads", default=None, help="(default: one for each core)")
    args = parser.parse(argv)
    if args.quality and args.quality > 100:
        parser.error(f"--quality must be at most 100, not {args.quality}")
    if args.quality and not (args.size and args.encoding == "jpeg"):
        parser.error("--quality is for resized JPEGs: it needs --size, and not --encoding raw")
    return args


def _ready_to_pack(opened: dict[str, DatasetIndex]) -> dict[str, DatasetIndex]:
    """Give every split its photos' orientations, and the range of the training split's deep images."""
    from dali_imagenet.pipelines.index import PixelRules
    from dali_imagenet.pipelines.splits.probe import with_orientations, with_pixel_rules
    from dali_imagenet.utils.communicator import SingleProcess

    rules = PixelRules(pixel_range=opened["train"].pixel_rules.pixel_range if "train" in opened else None)
    return {
        name: with_orientations(with_pixel_rules(index, rules, SingleProcess()).upright(False))
        for name, index in opened.items()
    }


def _check_pack_is_outside_source(splits: dict[Path, DatasetIndex]) -> None:
    for folder, index in product(splits, splits.values()):
        if folder.resolve().is_relative_to(index.root.resolve()):
            raise UserError(
                f"The pack would be inside {index.root}, which it is made from. Name another folder."
            )
