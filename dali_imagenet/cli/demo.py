"""`dali-imagenet demo`."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from dali_imagenet.cli import train
from dali_imagenet.config.flags import Parser, parse_train_flags
from dali_imagenet.launch.environment import is_launched
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import BEST

log = logging.getLogger(__name__)

_TRAIN_FLAGS = "-a resnet20 -b 16 --epochs 6 --lr 0.05 --lr-step-size 4 --crop-area 0.4 1 -p 20"


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet demo",
        "Generate a small set of JPEG textures and train on it through DALI, on two ranks. "
        "Flags of `train` are passed on.",
    )
    parser.add_argument(
        "-c",
        "--checkpoint",
        default="checkpoints/demo",
        metavar="DIR",
        help="for the run and its images (default: %(default)s)",
    )
    args, train_arguments = parser.parse_leaving_rest(argv)
    flags = parse_train_flags(train_arguments)
    if is_launched():
        raise UserError("The demo starts its own ranks. Run it without a launcher.")
    folder = Path(args.checkpoint).expanduser()
    images = folder / "demo-images"
    if not images.exists():
        from dali_imagenet.pipelines.tools.synthetic import draw_dataset

        log.info("Drawing the demo's images in %s.", images)
        draw_dataset(images)
    ranks = 1 if flags.get("device") != "cpu" and _has_one_gpu() else 2
    status = train.main(
        ["-d", str(images), "-c", str(folder), "--nproc", str(ranks), *_TRAIN_FLAGS.split(), *train_arguments]
    )
    if status == 0 and (folder / BEST).exists():
        log.info("Next, try: dali-imagenet train --evaluate --resume %s", shlex.quote(str(folder / BEST)))
    return status


def _has_one_gpu() -> bool:
    import torch

    return torch.cuda.device_count() == 1
