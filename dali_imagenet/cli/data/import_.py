"""`dali-imagenet data import`."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from dali_imagenet.config.flags import Parser
from dali_imagenet.pipelines.archives.importing import import_dataset
from dali_imagenet.recipes import FILES

log = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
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
    recipe = dataset.name.lower() if dataset.name.lower() in FILES else "cifar10" if side == 32 else "mnist"
    log.info("Next: dali-imagenet train -d %s --recipe %s", shlex.quote(given.target), recipe)
    return 0
