"""The CPU time and peak memory of `data audit`, by the number of images.

python benchmarks/audit_scale.py [IMAGES...]

The images are generated JPEGs of 32 px in 20 classes, and 2% have a wrong label. The default model takes them
at that size, so that the audit's own work is not hidden behind it. Every cache starts empty.
"""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, WRONG_EVERY = 20, 50


def write_images(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    patterns = random.integers(0, 150, (CLASSES, 4, 4, 3)).repeat(2, axis=1).repeat(2, axis=2)
    for label in range(CLASSES):
        (folder / f"class{label}").mkdir(parents=True)
    for number, label in enumerate(random.integers(CLASSES, size=count)):
        pixels = (patterns[label] + random.integers(0, 105, (8, 8, 3))).astype(np.uint8)
        is_wrong = number % WRONG_EVERY == 0
        name = f"class{(label + is_wrong) % CLASSES}/{'wrong' if is_wrong else 'right'}{number}.jpg"
        Image.fromarray(pixels).resize((32, 32)).save(folder / name, quality=90)


def measure(folder: Path, count: int) -> str:
    write_images(folder / "images", count)
    command = [sys.executable, "-m", "dali_imagenet", "data", "audit", "images", "--index-cache", "cache"]
    flags = ["--crop-size", "32", "--val-size", "32", "-b", "256"]
    process = subprocess.Popen([*command, *flags], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    with (folder / "audit/audit.csv").open() as file:
        first = [row["path"] for row in csv.DictReader(file)][: count // WRONG_EVERY]
    return (
        f"{count} images: {usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB, "
        f"a page of {(folder / 'audit/audit.html').stat().st_size / 1e6:.1f} MB; "
        f"{np.mean(['wrong' in path for path in first]):.1%} of the first {len(first)} rows are planted"
    )


if __name__ == "__main__":
    for count in list(map(int, sys.argv[1:])) or [1000, 10_000, 100_000]:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(Path(folder), count), flush=True)
