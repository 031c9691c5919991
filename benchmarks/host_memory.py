"""Resident memory over many epochs: the trainer on our loaders, beside a bare loop on the stock pipeline.

python benchmarks/host_memory.py DATA/train [EPOCHS]
"""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

import psutil
import torch

from dali_imagenet import Trainer
from dali_imagenet.bench.baselines.loaders import LoaderSettings, stock_dali
from dali_imagenet.models import create_model
from dali_imagenet.pipelines import train_loader
from dali_imagenet.pipelines.splits.open import open_index

BATCH, CROP = 16, 32


def ours(
    backend: str, split: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> Callable[[], object]:
    return Trainer(model, optimizer, train_loader(split, BATCH, CROP, threads=1, backend=backend)).train_epoch


def stock(split: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    index = open_index(split)
    batches = stock_dali(index, LoaderSettings(BATCH, CROP, threads=1))

    def epoch() -> None:
        for images in islice(batches, len(index) // BATCH):
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()

    return epoch


def resident_megabytes(
    candidate: Callable[..., Callable[[], object]], split: str, epochs: int
) -> list[float]:
    model = create_model("resnet20")
    run_epoch = candidate(split, model, torch.optim.SGD(model.parameters(), 0.001, momentum=0.9))
    readings = []
    for _ in range(epochs):
        run_epoch()
        readings.append(psutil.Process().memory_info().rss / 1e6)
    return readings


def main(split: str, epochs: int) -> None:
    candidates = {"stock": stock, "dali": partial(ours, "dali"), "torch": partial(ours, "torch")}
    if open_index(split).extents is not None:
        del candidates["stock"]  # it cannot read a pack
    for name, candidate in candidates.items():
        with ProcessPoolExecutor(1) as fresh_process:
            readings = fresh_process.submit(resident_megabytes, candidate, split, epochs).result()
        early, last = readings[epochs // 4], readings[-1]
        print(f"{name}: {early:.0f} MB a quarter in, {last:.0f} MB at the end ({last / early:.3f}x)")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 200)
