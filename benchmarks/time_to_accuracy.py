"""Seconds to 91% on Fashion-MNIST: the recipe, beside a plain DataLoader loop with the usual step schedule.

python benchmarks/time_to_accuracy.py [FOLDER OF IDX FILES]

Both try longer and longer schedules. The first schedule to reach the target is timed, up to that epoch.
"""

import gzip
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from dali_imagenet import Config, run
from dali_imagenet.cli.main import main as command
from dali_imagenet.models import create_model

TARGET = 91.0


class Fashion(Dataset):
    def __init__(self, folder: Path, split: str, *augment: Callable) -> None:
        def read(name: str, header: int) -> np.ndarray:
            return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

        self.images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        self.labels = read(f"{split}-labels-idx1-ubyte.gz", 8).tolist()
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize(0.286, 0.353)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[number]).convert("RGB")), self.labels[number]


def plain_loop(folder: Path, epochs: int) -> Iterator[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    augment = transforms.RandomCrop(28, padding=1), transforms.RandomHorizontalFlip()
    training = DataLoader(Fashion(folder, "train", *augment), 128, shuffle=True, drop_last=True)
    test, model = Fashion(folder, "t10k"), create_model("resnet20", 10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [epochs // 2, epochs * 3 // 4])
    for _ in range(epochs):
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        with torch.no_grad():
            correct = sum(
                (model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in DataLoader(test, 128)
            )
        yield 100 * correct / len(test)


def recipe(pack: Path, epochs: int) -> Iterator[float]:
    settings = {"data": str(pack), "checkpoint": str(pack.parent / f"run-{epochs}"), "print_freq": 1000}
    yield run(Config(recipe="fashion-mnist", epochs=epochs, loader="torch", **settings))["top1"]


def seconds_to_target(name: str, train: Callable[[int], Iterator[float]], lengths: list[int]) -> float:
    for epochs in lengths:
        started = time.perf_counter()
        for top1 in train(epochs):
            seconds = time.perf_counter() - started
            print(f"{name}, a schedule of {epochs} epochs: {top1:.2f}% after {seconds:.0f} s", flush=True)
            if top1 >= TARGET:
                return seconds
    raise SystemExit(f"{name} did not reach {TARGET}%.")


def main(folder: Path, pack: Path) -> None:
    if status := command(["data", "import", str(folder), str(pack)]):
        raise SystemExit(status)
    peer = seconds_to_target("The plain loop", lambda epochs: plain_loop(folder, epochs), [4, 8, 16])
    ours = seconds_to_target("The recipe", lambda epochs: recipe(pack, epochs), [2, 4, 8])
    print(f"To {TARGET:g}%: {ours:.0f} s against {peer:.0f} s, {ours / peer:.2f}x.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_dir:
        main(
            Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"),
            Path(temp_dir, "pack"),
        )
