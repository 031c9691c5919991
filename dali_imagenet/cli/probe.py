"""`dali-imagenet probe`."""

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
    "data": (
        *("val_split", "split_seed", "group_by", "train_split", "val", "class_map", "labels_from"),
        *("label_column", "text_encoding", "exif_rotate", "pixel_range", "transparency"),
        *("multi_label", "uncertain_tags", "allow_missing_shards"),
    ),
    "models": ("arch", "use_ema", "precision"),
    "preprocessing": ("crop_size", "val_size", "crop_mode", "interpolation", "mean", "std", "val_flip"),
    "hardware": (
        *("batch_size", "device", "loader", "workers", "dali_cpu", "triton", "numa_bind", "deterministic"),
        *("max_bad_files", "index_cache", "timeout", "print_freq", "local_rank"),
    ),
}


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet probe",
        "Rank backbones by the linear and k-NN accuracy of their frozen features. A dataset with no "
        "validation set is divided as by --val-split 0.2. The precision is auto unless it is given.",
        usage="%(prog)s MODEL... DIR [options]",
    )
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a pretrained model's name, a run's folder, or weights"
    )
    parser.add_argument("folder", metavar="DIR", help="a dataset, as for `train -d`")
    parser.add_argument("-o", "--output", default=".", metavar="OUT", help="for results.json (default: here)")
    groups = {title: parser.add_argument_group(title) for title in _SETTINGS}
    for title, names in _SETTINGS.items():
        parser.add_settings(*names, group=groups[title])
    add_stage_flag(groups["data"])
    add_rank_flags(groups["hardware"])
    args = parser.parse(argv)
    if not all([*args.models, args.folder, args.output]):  # usually a shell variable that was never set
        parser.error("A name is empty")
    models, folder = list(dict.fromkeys(args.models)), Path(args.output).expanduser()
    flags = {"precision": "auto", **settings_in(args)}
    model_flags = {name: value for name, value in flags.items() if name not in _SETTINGS["data"]}
    job = partial(_job, models=models, model_flags=model_flags, folder=folder)
    layers = ConfigLayers({**flags, "data": args.folder})
    return run_on_ranks(job, layers, ["probe", *argv], args.nproc, args.ray)


def _job(layers: ConfigLayers, world: World, _: float, **request: Any) -> None:
    from dali_imagenet.inference.probe import probe_models  # late, so that --help does not wait for torch

    probe_models(layers, world, **request)
