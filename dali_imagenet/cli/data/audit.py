"""`dali-imagenet data audit`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_imagenet.cli.datasets import (
    Splits,
    add_dataset_flags,
    find_splits,
    new_parser,
    open_splits,
    readers_of_dataset,
)
from dali_imagenet.config.flags import settings_in
from dali_imagenet.run_dir.outputs import claim
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.run_files import AUDIT_PAGE, AUDIT_TABLE
from dali_imagenet.utils.urls import is_url, without_credentials

_AUDIT_MODEL = "timm:resnet18.a1_in1k"
_AUDIT_MODEL_SETTINGS = (
    *("precision", "crop_size", "val_size", "batch_size", "device", "loader", "workers", "dali_cpu"),
    "print_freq",
)


def main(argv: Sequence[str]) -> int:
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
                "finds duplicates and leaks, and `evaluate`'s report shows likely wrong and missing tags."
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
