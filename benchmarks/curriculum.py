"""Does deit-s-fast's curriculum pay? A small ViT on Fashion-MNIST, at equal compute, for three seeds.

python benchmarks/curriculum.py OUT [FOLDER OF IDX FILES]

It trains on the first 6,000 images and scores all 10,000 of the test set. The curriculum's 27 epochs at 12 to
28 px have as many pixels as the plain schedule's 12 at 28 px. A third contender has only the curriculum's
rising augmentation, which tells the share of the gain that the sizes bring. No setting was tuned.
The runs stay in OUT, and `compare` judges them.
"""

import gzip
import statistics
import sys
import time
from pathlib import Path

from dali_imagenet import Config, run
from dali_imagenet.cli.main import main as command

IMAGES, SIDE, SEEDS = 6000, 28, range(3)
# The recipe, with a model of 49 patches, and with the milder augmentation that suits so short a run.
SHARED = {
    "recipe": "deit-s-fast",
    "model_kwargs": ("patch_size=4", "embed_dim=64", "depth=4", "num_heads=2"),
    "crop_size": SIDE,
    "val_size": SIDE,
    "crop_area": (0.6, 1),
    "mixup": 0,
    "cutmix": 0,
    "global_batch_size": 64,
    "lr": 2e-3,
    "precision": "fp32",
    "loader": "torch",
    "print_freq": 1000,
}
# Each warms up for the compute of 2.2 epochs, and is validated three times.
ONE_SIZE = {"early_crop_sizes": (), "epochs": 12, "warmup_epochs": 2.2, "val_every": 4}
CONTENDERS = {
    "plain": {**ONE_SIZE, "randaugment_start": None},
    "rising": ONE_SIZE,
    "curriculum": {"epochs": 27, "warmup_epochs": 12, "val_every": 9},
}


def write_subset(source: Path, folder: Path) -> None:
    """An IDX file has the count in its second four bytes."""
    folder.mkdir(parents=True)
    for name, header, length in (("images-idx3", 16, SIDE**2), ("labels-idx1", 8, 1)):
        train, test = (f"{split}-{name}-ubyte.gz" for split in ("train", "t10k"))
        content = gzip.decompress((source / train).read_bytes())
        shorter = content[:4] + IMAGES.to_bytes(4, "big") + content[8 : header + IMAGES * length]
        (folder / train).write_bytes(gzip.compress(shorter, 1))
        (folder / test).write_bytes((source / test).read_bytes())


def main(out: Path, source: Path) -> int:
    write_subset(source, out / "idx")
    if status := command(["data", "import", str(out / "idx"), str(out / "pack")]):
        return status
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for seed in SEEDS:
        for name, settings in CONTENDERS.items():
            started = time.process_time()
            run(Config(data=out / "pack", checkpoint=out / f"{name}-{seed}", seed=seed, **SHARED, **settings))
            seconds[name].append(time.process_time() - started)
    for name, own in seconds.items():
        ratio = statistics.median(own) / statistics.median(seconds["plain"])
        print(f"{name}: a median of {statistics.median(own):.0f} CPU seconds, {ratio:.2f}x.")
    folders = [str(out / f"{name}-{seed}") for name in CONTENDERS for seed in SEEDS]
    return command(["compare", *folders, "-o", str(out / "compare.png")])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    idx_files = sys.argv[2] if len(sys.argv) > 2 else "/usr/share/datasets/fashion-mnist"
    raise SystemExit(main(Path(sys.argv[1]), Path(idx_files)))
