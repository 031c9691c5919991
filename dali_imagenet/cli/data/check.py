"""`dali-imagenet data check`."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dali_imagenet.cli.data.opening import add_dataset_flags, find_splits, open_splits
from dali_imagenet.cli.report import Results, run_and_print
from dali_imagenet.config.flags import Parser
from dali_imagenet.pipelines.agreement import check_agreement
from dali_imagenet.pipelines.bad_files import check_bad_files
from dali_imagenet.pipelines.contact_sheet import draw_contact_sheet
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.tools.survey import find_duplicates, summarise, survey
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.limits import read_limit
from dali_imagenet.utils.tables import table

log = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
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
    run_and_print(lambda: _check(given, problems), _text, given.json)
    if problems:
        raise UserError(f"Training on this dataset would stop. {problems[0]}")
    return 0


def _check(given: argparse.Namespace, problems: list[str]) -> Results:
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
        "splits": {name: summarise(split) for name, split in splits.items()},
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


def _text(results: Results) -> str:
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
