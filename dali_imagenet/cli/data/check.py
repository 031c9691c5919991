"""`dali-imagenet data check`."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dali_imagenet.cli.datasets import (
    add_dataset_flags,
    find_splits,
    format_bytes,
    new_parser,
    open_splits,
    readers_of_dataset,
)
from dali_imagenet.cli.output import Results, run_and_print
from dali_imagenet.config.flags import settings_in
from dali_imagenet.run_dir.outputs import claim_file
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.terminal import escaped

if TYPE_CHECKING:
    from argparse import Namespace


log = logging.getLogger(__name__)

_MAX_SHOWN_PAIRS = 50


def main(argv: Sequence[str]) -> int:
    parser = new_parser(
        "check", "Index a dataset again, and report its counts, sizes, formats, broken files and duplicates."
    )
    parser.add_argument("data", metavar="DIR", help="a dataset in any layout, or one split")
    parser.add_argument(
        "--full", action="store_true", help="decode every image, and also find near-duplicates"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--sheet",
        metavar="FILE",
        help="where to draw a grid of augmented samples (default: contact-sheet.png, numbered if it exists)",
    )
    add_dataset_flags(parser)
    args = parser.parse(argv)
    problems: list[str] = []
    run_and_print(lambda: _check_dataset(args, problems), _check_report, args.json)
    if problems:
        raise UserError(f"Training on this dataset would stop. {problems[0]}")
    return 0


def _check_dataset(args: Namespace, problems: list[str]) -> Results:
    """Survey the dataset. Anything that would stop training is appended to `problems`."""
    from dali_imagenet.assembly.labels import UNKNOWN_CLASS
    from dali_imagenet.pipelines.tools.survey import (
        check_as_training_does,
        draw_contact_sheet,
        find_duplicates,
        find_near_duplicates,
        summarize,
        survey,
    )

    found = find_splits(args.data, settings_in(args))
    opened = open_splits(found, max_bad_files="100%", rescan=True)
    splits = {name or found.paths[name].name: survey(index, args.full) for name, index in opened.items()}
    indexes = [split.index for split in splits.values()]
    cache = found.options.cache
    exact = near = None
    if len(indexes) == 2:
        train, val = indexes
        exact = find_duplicates(train, val, cache)
        near = find_near_duplicates(train, val, cache) if args.full else None
    try:
        check_as_training_does(indexes, found.options.max_bad_files, cache, UNKNOWN_CLASS)
    except UserError as error:
        problems.append(str(error))
    path = Path(args.sheet).expanduser() if args.sheet else _new_sheet()
    try:
        with claim_file(path, "--sheet") as output, output.writing() as scratch:
            draw_contact_sheet(indexes[0], scratch, readers_of_dataset(found, opened))
        sheet = str(output.path.absolute())
    except UserError as error:
        log.warning("There is no contact sheet. %s", error)
        sheet = None
    return {
        "splits": {name: summarize(split) for name, split in splits.items()},
        "duplicates": exact.pairs if exact else [],
        "duplicate_counts": exact.counts if exact else None,
        "near_duplicates": near.pairs if near else None,
        "near_duplicate_counts": near.counts if near else None,
        "problems": problems,
        "contact_sheet": sheet,
    }


def _new_sheet() -> Path:
    from dali_imagenet.run_dir.outputs import numbered

    paths = (numbered(Path("contact-sheet.png"), number) for number in itertools.count())
    return next(path for path in paths if not path.exists())


def _check_report(results: Results) -> str:
    from dali_imagenet.run_dir.tables import table

    splits = results["splits"]
    classes = dict.fromkeys(name for split in splits.values() for name in split["classes"])
    counts = [[name, *(str(split["classes"].get(name, 0)) for split in splits.values())] for name in classes]
    lines = []
    for name, split in splits.items():
        class_sizes = [count for count in split["classes"].values() if count]
        smallest, largest = min(class_sizes, default=0), max(class_sizes, default=0)
        lines += ["", f"{name}: {split['images']} images, {format_bytes(split['bytes'])}"]
        lines.append(f"  classes: {len(class_sizes)}, of {smallest} to {largest} images")
        if split["multi_label"]:
            lines.append(f"  multi-label; images with no tag: {split['untagged']}")
        if split["labels_from"]:
            lines.append(f"  labels from: {split['labels_from']}")
        for side in ("width", "height"):
            lines.append("  {}: {min} to {max} px, median {median}".format(side, **split[side]))
        lines.append("  formats: " + ", ".join(f"{count} {kind}" for kind, count in split["formats"].items()))
        lines.append(f"  photos with an EXIF rotation: {split['exif_rotated']}")
        lines.append(f"  broken files: {len(split['broken'])}")
        lines += ["    {path}: {reason}".format(**file) for file in split["broken"]]
    if len(splits) == 2:
        lines += _pair_lines("Exact duplicates", "=", results["duplicates"], results["duplicate_counts"])
    if results["near_duplicates"] is not None:
        lines += _pair_lines(
            "Near-duplicates", "~", results["near_duplicates"], results["near_duplicate_counts"]
        )
    if results["contact_sheet"]:
        lines += ["", f"Augmented samples: {results['contact_sheet']}"]
    return "\n".join([table([["class", *splits], *counts]), *map(escaped, lines)])


def _pair_lines(title: str, sign: str, pairs: list[dict[str, str]], counts: dict[str, int]) -> list[str]:
    total = "{train} in train, {val} in val".format(**counts) if pairs else "0"
    lines = ["", f"{title} across train and val: {total}"]
    lines += [f"  train {pair['train']} {sign} val {pair['val']}" for pair in pairs[:_MAX_SHOWN_PAIRS]]
    if len(pairs) > _MAX_SHOWN_PAIRS:
        lines.append("  --json lists more")
    return lines
