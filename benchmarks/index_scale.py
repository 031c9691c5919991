"""Opening a cached index and planning a whole epoch, at ImageNet's size and at multiples of it.

python benchmarks/index_scale.py WORK_DIR [ENTRIES ...]

The files are hard links to a few tiny JPEGs, and are kept in WORK_DIR for the next run. The peer is
torchvision's ImageFolder, which lists the files at each start and neither reads their sizes nor checks them.
"""

import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.datasets import ImageFolder

from dali_imagenet.pipelines.index import save_index
from dali_imagenet.pipelines.sampler import TrainPlan, TrainShard, plan_batches
from dali_imagenet.pipelines.sources.folders import ClassFolders, Tree
from dali_imagenet.pipelines.splits.open import IndexOptions, open_index

IMAGES_PER_CLASS, SIZE, RANKS = 1280, (50, 38), 8


def make_dataset(split: Path, entries: int) -> None:
    for label in range(entries // IMAGES_PER_CLASS):
        folder = split / f"n{label:08}"
        if not (folder / f"{folder.name}_{IMAGES_PER_CLASS - 1}.JPEG").exists():
            folder.mkdir(parents=True, exist_ok=True)
            first = folder / f"{folder.name}_0.JPEG"
            Image.new("RGB", SIZE).save(first)
            for number in range(1, IMAGES_PER_CLASS):
                os.link(first, f"{folder}/{folder.name}_{number}.JPEG")


def fill_cache(split: Path) -> None:
    """Write the cache that a first scan would write, without spending minutes on reading the files."""
    layout = ClassFolders(Tree(split))
    index = replace(layout.listing(), fingerprint=layout.fingerprint())
    index.sizes[:] = SIZE
    save_index(split.parent / "cache", index)


def ours(split: Path) -> None:
    index = open_index(split, None, IndexOptions(split.parent / "cache"))
    deque(plan_batches(TrainPlan(index), 0, TrainShard(len(index), 256, 0, RANKS).batches()), maxlen=0)


def image_folder(split: Path) -> None:
    np.random.default_rng(0).permutation(len(ImageFolder(split)))


def measure(work: Callable[[Path], None], split: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident memory above that of the imported libraries, in MB."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = peak_megabytes(), time.perf_counter()
    work(split)
    return time.perf_counter() - start, peak_megabytes() - before


def peak_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def in_a_new_process(work: Callable[[Path], None], split: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, work, split).result()


def main(work_dir: Path, counts: list[int]) -> None:
    splits = {entries: work_dir.absolute() / str(entries) / "train" for entries in counts}
    for entries, split in splits.items():
        make_dataset(split, entries)
        in_a_new_process(fill_cache, split)
    rounds = [[in_a_new_process(ours, split) for split in splits.values()] for _ in range(5)]
    for (entries, split), (seconds, megabytes) in zip(splits.items(), np.median(rounds, axis=0), strict=True):
        peer_seconds, peer_megabytes = in_a_new_process(image_folder, split)
        print(
            f"{entries} entries: {seconds:.2f} s and {megabytes:.0f} MB; "
            f"ImageFolder {peer_seconds:.2f} s ({peer_seconds / seconds:.1f}x) and {peer_megabytes:.0f} MB"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(count) for count in sys.argv[2:]] or [1_280_000, 12_800_000])
