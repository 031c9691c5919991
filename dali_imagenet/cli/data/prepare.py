"""`dali-imagenet data prepare`."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from dali_imagenet.config.flags import Parser
from dali_imagenet.pipelines.archives.devkit import validation_classes
from dali_imagenet.pipelines.sources.folders import entries
from dali_imagenet.pipelines.tools.ilsvrc import (
    flat_images,
    sort_validation,
    unpack_training,
    unpack_validation,
)
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

_OFFICIAL_NAMES = {
    "train": ["ILSVRC2012_img_train.tar"],
    "val": ["ILSVRC2012_img_val.tar", "val"],
    "devkit": ["ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12.tar", "ILSVRC2012_devkit_t12"],
}


def main(argv: Sequence[str]) -> int:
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
        _find(getattr(given, part), source, names) for part, names in _OFFICIAL_NAMES.items()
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


def _find(given: str | None, source: Path, names: list[str]) -> Path | None:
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
