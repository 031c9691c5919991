"""The `finetune` recipe beside the linear probe of the same backbone, on the same split.

python benchmarks/finetune.py PHOTOS... [--models NAME...] [--seeds 0 1] [--crop-size 96] [--val-split 0.6]

Each PHOTOS is a folder of class folders. A line is printed as each run ends. A run's figure is the top-1 of
its last epoch, so the validation images choose nothing.
"""

import argparse
import contextlib
import json
import os
import tempfile
from pathlib import Path

from dali_imagenet.cli.main import main as dali_imagenet
from dali_imagenet.config.yaml_file import read_config

MODELS = [
    "timm:resnet18.a1_in1k",
    "timm:mobilenetv3_small_100.lamb_in1k",
    "timm:convnext_atto.d2_in1k",
    "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm:vit_small_patch14_dinov2.lvd142m",
]


def quietly(*arguments: object) -> None:
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):  # noqa: PTH123
        assert dali_imagenet(list(map(str, arguments))) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--crop-size", type=int, default=96, help="rounded for a model with 14 px patches")
    parser.add_argument("--val-split", type=float, default=0.6)
    args = parser.parse_args()
    print("dataset, model, seed, k-NN, linear probe, fine-tune, its learning rate", flush=True)
    for photos in args.photos:
        for model in args.models:
            size = 14 * round(args.crop_size / 14) if "patch14" in model else args.crop_size
            common = ["--crop-size", size, "--val-split", args.val_split, "--loader", "torch"]
            with tempfile.TemporaryDirectory() as scratch:
                quietly("probe", model, photos, "-o", scratch, *common)
                probed = json.loads(Path(scratch, "results.json").read_text())
                for seed in args.seeds:
                    run = Path(scratch, f"run{seed}")
                    recipe = ["--recipe", "finetune", "-a", model, "--seed", seed, "--val-every", 10]
                    quietly("train", "-d", photos, "-c", run, *recipe, *common)
                    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
                    scores = (probed["knn"]["top1"], probed["linear"]["top1"], last["val_top1"])
                    shown = (*(f"{score:.1f}" for score in scores), read_config(run / "config.yaml")["lr"])
                    print(photos.name, model, seed, *shown, sep=", ", flush=True)


if __name__ == "__main__":
    main()
