"""`dali-imagenet evaluate`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dali_imagenet.cli.datasets import add_stage_flag
from dali_imagenet.cli.ranks import run_on_ranks
from dali_imagenet.config.flags import Parser, add_rank_flags, settings_in
from dali_imagenet.config.layers import ConfigLayers

if TYPE_CHECKING:
    from dali_imagenet.distributed.world import World

_SETTINGS = {
    "model": ("arch", "use_ema", "precision"),
    "sets": (
        *("class_map", "labels_from", "label_column", "text_encoding", "restrict_classes", "predictions"),
        *("multi_label", "uncertain_tags"),
        *(
            "exif_rotate",
            "pixel_range",
            "transparency",
            "allow_missing_shards",
            "max_bad_files",
            "index_cache",
        ),
    ),
    "preprocessing": ("crop_size", "val_size", "crop_mode", "interpolation", "mean", "std", "val_flip"),
    "hardware": (
        *("batch_size", "device", "loader", "workers", "dali_cpu", "triton", "numa_bind"),
        *("deterministic", "timeout", "print_freq", "local_rank"),
    ),
}


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet evaluate",
        "Score a model on test sets, such as ImageNet's validation set with its ReaL labels, and "
        "ImageNet-V2, A, R, Sketch and C. The weights supply the settings that are not given.",
        usage="%(prog)s MODEL SET... [options]",
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a run's folder, a checkpoint, weights, or a pretrained model's name"
    )
    parser.add_argument("sets", nargs="+", metavar="SET", help="a split's own folder, in any layout")
    parser.add_argument(
        "-o", "--output", default=".", metavar="DIR", help="for results.json and report.html (default: here)"
    )
    groups = {title: parser.add_argument_group(title) for title in _SETTINGS}
    groups["preprocessing"].add_argument(
        "--test-size", action="store_true", help="the weights' published test size, not their training size"
    )
    for title, names in _SETTINGS.items():
        parser.add_settings(*names, group=groups[title])
    add_stage_flag(groups["sets"])
    add_rank_flags(groups["hardware"])
    args = parser.parse(argv)
    if not all([args.model, args.output, *args.sets]):  # usually a shell variable that was never set
        parser.error("A name is empty")
    sets, folder = list(dict.fromkeys(args.sets)), Path(args.output).expanduser()
    job = partial(_job, model=args.model, sets=sets, folder=folder, test_size=args.test_size)
    layers = ConfigLayers({**settings_in(args), "evaluate": True})
    return run_on_ranks(job, layers, ["evaluate", *argv], args.nproc, args.ray)


def _job(layers: ConfigLayers, world: World, _: float, **request: Any) -> None:
    from dali_imagenet.evaluation.job import evaluate_sets  # late, so that --help does not wait for torch

    evaluate_sets(layers, world, **request)
