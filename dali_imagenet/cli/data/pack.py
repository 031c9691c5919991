"""`dali-imagenet data pack`."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from tqdm import tqdm

from dali_imagenet.cli.data.opening import add_dataset_flags, find_splits, open_splits
from dali_imagenet.config.flags import Parser
from dali_imagenet.launch.cores import own_cores
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.packs.conversion import DEFAULT_QUALITY
from dali_imagenet.pipelines.packs.manifest import PackSettings
from dali_imagenet.pipelines.tools.pack_writer import write_packs
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
    given = _parse(argv)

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


def _parse(argv: Sequence[str]) -> argparse.Namespace:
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
