"""`dali-imagenet bench loader`."""

import json
import logging
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dali_imagenet.config.data_folder import data_folder
from dali_imagenet.config.flags import Parser
from dali_imagenet.utils.errors import UserError

_COUNTS = (
    (("-b", "--batch-size"), 64, "images in a batch"),
    (("--crop-size",), 224, "the output's side"),
    (("-j", "--threads"), 1, "threads for each loader"),
    (("--images",), 256, "images in a round"),
    (("--rounds",), 31, "rounds for each loader"),
)


def main(argv: Sequence[str]) -> int:
    parser = Parser("dali-imagenet bench", "Measure the training loader beside NVIDIA's stock CPU pipeline.")
    parser.add_argument("benchmark", choices=["loader"])
    parser.add_argument("-d", "--data", metavar="DIR", help="a dataset or one split (default: $IMAGENET_DIR)")
    for flags, default, purpose in _COUNTS:
        parser.add_argument(
            *flags, type=_positive, default=default, metavar="N", help=f"{purpose} (default: {default})"
        )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    given = parser.parse(argv)
    split = _find_split(given.data)
    if given.json:
        logging.getLogger("dali_imagenet").setLevel(logging.WARNING)

    from dali_imagenet.pipelines.folders import open_index
    from dali_imagenet.pipelines.loaders import check_backend

    check_backend("dali")
    from dali_imagenet.bench.loader import compare_loaders

    results = compare_loaders(
        open_index(split), given.batch_size, given.crop_size, given.threads, given.images, given.rounds
    )
    print(json.dumps(results, indent=2) if given.json else _table(results))
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _find_split(given: str | None) -> Path:
    data = data_folder(given)
    if not data.is_dir():
        raise UserError(f"There is no data folder {data}. Give -d DIR, or set IMAGENET_DIR.")
    return next(split for split in (data / "train", data / "val", data) if split.is_dir())


def _table(results: dict[str, Any]) -> str:
    lines = [
        "{data}: {crop_size} px, batch {batch_size}, {threads} thread(s), DALI {dali_version}".format(
            **results
        ),
        "Median (least to most) of {rounds} rounds of {images_per_round} images, from {files} files.".format(
            **results
        ),
        f"{'loader':12}{'images per CPU-second':24}{'images per second':24}ratio, per CPU-second",
    ]
    for name, figures in results["loaders"].items():
        per_cpu, per_second = (
            "{median:.0f} ({min:.0f} to {max:.0f})".format(**figures[key])
            for key in ("images_per_cpu_s", "images_per_s")
        )
        ratio = "{median:.2f}x ({min:.2f} to {max:.2f})".format(**figures["ratio"])
        lines.append(f"{name:12}{per_cpu:24}{per_second:24}{ratio}")
    return "\n".join(lines)
