"""`dali-imagenet data prepare` and `data import`, which convert a published dataset's download."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from dali_imagenet.cli.datasets import new_parser
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

_IMAGENET_ARCHIVES = {
    "train": ["ILSVRC2012_img_train.tar"],
    "val": ["ILSVRC2012_img_val.tar", "val"],
    "devkit": ["ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12.tar", "ILSVRC2012_devkit_t12"],
}


def prepare(argv: Sequence[str]) -> int:
    parser = new_parser(
        "prepare",
        "Unpack ImageNet's official archives into DST/train and DST/val. If it is interrupted, repeat it.",
    )
    parser.add_argument("source", metavar="SRC", help="holds the archives, or a val/ that was unpacked flat")
    parser.add_argument("target", metavar="DST", nargs="?", help="(default: SRC)")
    for part, names in _IMAGENET_ARCHIVES.items():
        parser.add_argument(f"--{part}", metavar="PATH", help=f"(default: SRC/{names[0]})")
    args = parser.parse(argv)

    from dali_imagenet.pipelines.tools.ilsvrc import prepare_training, prepare_validation

    source, target = Path(args.source).expanduser(), Path(args.target or args.source).expanduser()
    train, val, devkit = (
        _find_archive(getattr(args, part), source, names) for part, names in _IMAGENET_ARCHIVES.items()
    )
    if not (train or val):
        raise UserError(
            f"{source} has neither ILSVRC2012_img_train.tar nor ILSVRC2012_img_val.tar, and no val/."
        )

    if val:  # validation comes first: it is quick, and more likely to fail
        prepare_validation(val, devkit, target / "val")
    if train:
        prepare_training(train, target / "train")
    log.info("Next: dali-imagenet data check %s", shlex.quote(str(target)))
    return 0


def _find_archive(flag_value: str | None, source: Path, names: list[str]) -> Path | None:
    if flag_value and not Path(flag_value).expanduser().exists():
        raise UserError(f"There is no file {flag_value}.")
    paths = [Path(flag_value).expanduser()] if flag_value else [source / name for name in names]
    return next((path for path in paths if path.exists()), None)


def import_dataset(argv: Sequence[str]) -> int:
    parser = new_parser(
        "import",
        "Turn MNIST, Fashion-MNIST, CIFAR-10 or CIFAR-100 into a raw pack. The test set becomes val/.",
    )
    parser.add_argument("source", metavar="SRC", help="a folder of IDX files, or a CIFAR archive or folder")
    parser.add_argument("target", metavar="DST", help="a new or empty folder")
    args = parser.parse(argv)

    from dali_imagenet.config.recipe_files import RECIPES
    from dali_imagenet.pipelines.tools.small_datasets import import_dataset

    dataset = import_dataset(Path(args.source).expanduser(), Path(args.target).expanduser().absolute())
    train, val = (dataset.splits[name].images for name in ("train", "val"))
    log.info(
        "%s: %d training and %d validation images, %d classes.",
        dataset.name,
        len(train),
        len(val),
        len(dataset.classes),
    )
    recipe = dataset.name.lower()
    if recipe not in RECIPES:
        recipe = "cifar10" if min(train.shape[1:3]) == 32 else "mnist"
    log.info("Next: dali-imagenet train -d %s --recipe %s", shlex.quote(args.target), recipe)
    return 0
