"""What report.html costs on a set of ImageNet's shape: its size, its time, and the time to open it.

python benchmarks/report_cost.py PHOTOS_DIR OUT_DIR [IMAGES_PER_CLASS]

The JPEGs below PHOTOS_DIR are repeated to fill 1,000 classes. The model is one untrained layer. So nearly
every answer is wrong, which gives the most pictures, and the evaluation costs little more than decoding,
which gives the report its largest share. Times are CPU seconds. The last figure needs chromium on PATH.
"""

import shutil
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path
from unittest import mock

import torch
from playwright.sync_api import sync_playwright
from torch import nn

from dali_imagenet.cli.main import main as run
from dali_imagenet.evaluation import job
from dali_imagenet.models import register_model
from dali_imagenet.models.imagenet import imagenet_wordnet_ids

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@register_model
def one_layer(num_classes: int) -> nn.Module:
    layers = [nn.Conv2d(3, 32, 32, 32), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, num_classes))


def write_set(photos_dir: Path, folder: Path, per_class: int) -> None:
    files = sorted(file for file in photos_dir.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    photos = cycle([shutil.copy(file, folder / f"{number}.jpg") for number, file in enumerate(files)])
    for name in imagenet_wordnet_ids():
        (folder / "set/val" / name).mkdir(parents=True)
        for number in range(per_class):
            (folder / "set/val" / name / f"ILSVRC2012_copy_{number:08}.JPEG").hardlink_to(next(photos))


def timed(owner: object, name: str, seconds: Counter[str]) -> mock._patch:
    original = getattr(owner, name)

    def call(*arguments: object) -> object:
        start = time.process_time()
        result = original(*arguments)
        seconds[name] += time.process_time() - start
        return result

    return mock.patch.object(owner, name, call)


def seconds_to_open(page_file: Path) -> tuple[float, float]:
    """Until the first pictures are drawn: on the clock, and in the page's process. The least of three."""
    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for _ in range(3):
            page, start = browser.new_page(offline=True), time.monotonic()
            page.goto(page_file.absolute().as_uri())
            page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
            page.evaluate("new Promise(requestAnimationFrame)")
            seconds, session = time.monotonic() - start, page.context.new_cdp_session(page)
            session.send("Performance.enable")
            metrics = {own["name"]: own["value"] for own in session.send("Performance.getMetrics")["metrics"]}
            times.append((seconds, metrics["ProcessTime"]))
            page.close()
    return min(times)


def main(photos_dir: Path, out: Path, per_class: int) -> None:
    seconds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_set(photos_dir, folder, per_class)
        torch.manual_seed(0)
        torch.save(one_layer(1000).state_dict(), folder / "weights.pth")
        arguments = [folder / "weights.pth", folder / "set/val", "-a", "one_layer", "-o", out]
        start = time.process_time()
        with timed(job._Page, "add", seconds), timed(job, "readers_of_split", seconds):
            assert run(["evaluate", *map(str, arguments), "--index-cache", name]) == 0
        rest = time.process_time() - start - seconds.total()
    page = out / "report.html"
    print(f"{page.stat().st_size / 1e6:.1f} MB, with {page.read_text().count('<figure')} pictures")
    print(f"the report {seconds.total():.1f} s, the rest {rest:.1f} s: {seconds.total() / rest:.1%} more")
    print("it opens in {:.2f} s on the clock, and {:.2f} s of CPU".format(*seconds_to_open(page)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 50)
