"""`dali-imagenet data check`, `data audit`, `data prepare` and `data import`.

Each function imports the heavy modules that it needs, so that --help does not wait for torch.
"""

from __future__ import annotations

import itertools
import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dali_imagenet.cli.datasets import (
    Splits,
    add_dataset_flags,
    find_splits,
    format_bytes,
    new_parser,
    open_splits,
)
from dali_imagenet.cli.main import dispatch
from dali_imagenet.cli.output import Results, run_and_print
from dali_imagenet.cli.pack import pack, readers_of_dataset, unpack
from dali_imagenet.config.flags import settings_in
from dali_imagenet.run_dir.outputs import claim, claim_file
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import AUDIT_PAGE, AUDIT_TABLE
from dali_imagenet.utils.terminal import escaped
from dali_imagenet.utils.urls import is_url, without_credentials

if TYPE_CHECKING:
    from argparse import Namespace


log = logging.getLogger(__name__)

_MAX_SHOWN_PAIRS = 50
_AUDIT_MODEL = "timm:resnet18.a1_in1k"
_AUDIT_MODEL_SETTINGS = (
    *("precision", "crop_size", "val_size", "batch_size", "device", "loader", "workers", "dali_cpu"),
    "print_freq",
)
_IMAGENET_ARCHIVES = {
    "train": ["ILSVRC2012_img_train.tar"],
    "val": ["ILSVRC2012_img_val.tar", "val"],
    "devkit": ["ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12.tar", "ILSVRC2012_devkit_t12"],
}


def main(argv: Sequence[str]) -> int:
    commands = {
        "check": (_check_command, "count a dataset's images, and find broken files and duplicates"),
        "audit": (_audit_command, "find likely wrong labels, pictures of no class, duplicates and leaks"),
        "prepare": (_prepare_command, "unpack ImageNet's official archives into class folders"),
        "import": (_import_command, "turn MNIST, Fashion-MNIST or CIFAR into a pack"),
        "pack": (pack, "write a dataset as a few large shards, perhaps resized"),
        "unpack": (unpack, "write a lossless pack's image files out again"),
    }
    return dispatch("dali-imagenet data", commands, argv)


def _check_command(argv: Sequence[str]) -> int:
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
    sheet: Path | None = path.absolute()
    try:
        with claim_file(path, "--sheet") as output, output.writing() as scratch:
            draw_contact_sheet(indexes[0], scratch, readers_of_dataset(found, opened))
        sheet = output.path.absolute()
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
        "contact_sheet": str(sheet) if sheet else None,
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


def _audit_command(argv: Sequence[str]) -> int:
    parser = new_parser(
        "audit",
        "Find likely wrong labels, pictures of no class, near-duplicates and leaks between splits, from a "
        "pretrained model's features. The dataset is not changed.",
    )
    parser.add_argument("folder", metavar="DIR", help="a dataset in any layout, or one split")
    parser.add_argument(
        "-a",
        "--arch",
        dest="model",
        default=_AUDIT_MODEL,
        help=f"a pretrained model, or a run on other images (default: {_AUDIT_MODEL})",
    )
    parser.add_argument(
        "-o", "--output", default="audit", metavar="OUT", help="for audit.html and audit.csv (default: audit)"
    )
    add_dataset_flags(parser)
    parser.add_settings("transparency")
    parser.add_settings(*_AUDIT_MODEL_SETTINGS, group=parser.add_argument_group("features"))
    args = parser.parse(argv)
    if not all([args.folder, args.model, args.output]):  # usually a shell variable that was never set
        parser.error("A name is empty")

    from dali_imagenet.assembly.trained_model import load_trained
    from dali_imagenet.audit.dataset import JoinedSplits
    from dali_imagenet.audit.job import audit

    settings, output = settings_in(args), Path(args.output).expanduser()
    found = _splits_to_audit(args.folder, settings)
    folder = found.options.dataset or found.paths[""]
    if output.resolve().is_relative_to(folder.resolve()):
        elsewhere = shlex.quote(str(folder.resolve().with_name(f"{folder.resolve().name}-audit")))
        raise UserError(f"{output} is inside the dataset, which an audit never changes. Give -o {elsewhere}.")
    with claim(output, [AUDIT_TABLE, AUDIT_PAGE], "-o") as outputs:
        opened = open_splits(found)
        if any(index.is_multi_label for index in opened.values()):
            raise UserError(
                f"`data audit` needs one class for each image, and {args.folder} has tags. `data check` "
                "finds duplicates and leaks, and the report of `evaluate` shows likely wrong and missing tags."
            )
        if not folder.is_dir():  # it names a label file, or shards
            folder = opened[""].root
        kept = (*_AUDIT_MODEL_SETTINGS, "index_cache", "max_bad_files")
        flags = {"precision": "auto"} | {name: settings[name] for name in kept if name in settings}
        trained = load_trained(args.model, flags, needs_head=False)
        name = without_credentials(args.folder) if is_url(args.folder) else args.folder
        audit(
            JoinedSplits(folder, opened),
            name,
            trained,
            args.model,
            outputs,
            readers_of_dataset(found, opened),
        )
    return 0


def _splits_to_audit(folder: str, settings: dict[str, Any]) -> Splits:
    """Those that `train` reads, with --val-split if there is no validation set; and any labelled test set."""
    from dali_imagenet.pipelines.sources.dataset_splits import only_split, test_splits

    paths, options = find_splits(folder, settings)
    if options.dataset is None:
        return Splits(paths, options)
    if (
        "val" not in paths
        and only_split(options.dataset, options.train_split, options.reading) == options.dataset
    ):
        return Splits({"": options.dataset}, replace(options, dataset=None))  # one of its classes is "train"
    tests = [path for path in test_splits(options.dataset) if path not in paths.values()]
    return Splits(paths | {path.name if len(tests) > 1 else "test": path for path in tests}, options)


def _prepare_command(argv: Sequence[str]) -> int:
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


def _import_command(argv: Sequence[str]) -> int:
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
