"""The memory and the time of scoring 50,000 images with 1,000 tags, beside scikit-learn.

python benchmarks/tag_scoring.py OUT_DIR [IMAGES] [CLASSES]

`evaluate` runs in a process of its own, with its report, on tiny images and a model of one layer. Its peak
includes torch itself. Then this process measures the same model's logits, in our way and with scikit-learn.
Times are CPU seconds.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score
from torch import nn

from dali_imagenet.engine.tag_metrics import TagBatch, TagPredictions, score_tags

SIDE, TAGS_PER_IMAGE = 8, 5
MODEL = ["-a", "tag_scoring:one_layer", "--multi-label", "--loader", "torch", "-b", "256"]


def one_layer(num_classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, num_classes))


def write_split(folder: Path, split: str, pixels: np.ndarray, tags: np.ndarray) -> None:
    (folder / split).mkdir(parents=True)
    with (folder / f"{split}.csv").open("w") as file:
        print("path,labels", file=file)
        for number, (image, own) in enumerate(zip(pixels, tags, strict=True)):
            path = f"{split}/{number:06}.png"
            Image.fromarray(image).save(folder / path)
            print(path, ";".join(f"tag{tag:05}" for tag in own), sep=",", file=file)


def command(*arguments: object) -> float:
    """Return the largest peak of any command so far, in GB."""
    words = [sys.executable, "-m", "dali_imagenet", *map(str, arguments), *MODEL]
    subprocess.run(words, check=True, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6


def main(out: Path, images: int = 50_000, classes: int = 1000) -> None:
    random = np.random.default_rng(0)
    tags = random.integers(classes, size=(images, TAGS_PER_IMAGE))
    tags[:classes, 0] = np.arange(classes)
    for split, count in (("train", classes), ("val", classes), ("test", images)):
        pixels = random.integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
        write_split(out, split, pixels, tags[:count])
    sizes = ["--crop-size", SIDE, "--val-size", SIDE, "--mean", 0, 0, 0, "--std", 1, 1, 1]
    small = command("train", "-d", out, "-c", out / "run", "--epochs", 1, *sizes)
    peak = command("evaluate", out / "run", out / "test.csv", "-o", out)
    (entry,) = json.loads((out / "results.json").read_text())["sets"].values()
    print(f"evaluate: a peak of {peak:.2f} GB, and mAP {entry['map']:.6f}. A small run takes {small:.2f} GB.")

    model = one_layer(classes)
    model.load_state_dict(torch.load(out / "run/model_final.pth"))
    logits = model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).detach().numpy()
    truth = np.zeros(logits.shape, bool)
    np.put_along_axis(truth, tags, True, axis=1)
    start = time.process_time()
    ours = score_tags(TagPredictions.joined([TagBatch(np.arange(images), logits, np.argwhere(truth))]))
    middle = time.process_time()
    theirs = 100 * average_precision_score(truth, logits)
    for average in ("micro", "macro"):
        f1_score(truth, logits > 0, average=average)
    end = time.process_time()
    print(f"ours: mAP {ours.figures()['map']:.6f} in {middle - start:.1f} s, with F1 and tuned thresholds")
    print(f"scikit-learn: mAP {theirs:.6f} in {end - middle:.1f} s, {(end - middle) / (middle - start):.0f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), *map(int, sys.argv[2:]))
