"""A tiny dataset of images with tags, which a model can learn from their colours."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

TAGS = ["blue", "green", "red"]
TAG_FLAGS = ["--multi-label", "--loader", "torch", "--lr", 0.5]


def write_tagged(folder, split, count, seed, tags=TAGS):
    """`split`.csv and its images. A tag's colour is only usually stronger, so a model makes mistakes."""
    random = np.random.default_rng(seed)
    Path(folder, split).mkdir(parents=True)
    with Path(folder, f"{split}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "labels"])
        for number in range(count):
            own = [tag for tag in tags if random.random() < 0.45]
            colour = random.integers(0, 110, 3) + [80 * (name in own) for name in ("red", "green", "blue")]
            pixels = colour + random.integers(0, 60, (24, 24, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, split, f"{split}{number}.png"))
            writer.writerow([f"{split}/{split}{number}.png", ";".join(own)])


def write_tagged_dataset(folder):
    for seed, (split, count) in enumerate({"train": 48, "val": 27, "test": 30}.items()):
        write_tagged(folder, split, count, seed)
    return folder


def true_tags(label_file, paths):
    """Images x classes, for images that are known by the names of their files."""
    with Path(label_file).open(newline="") as file:
        tags = {Path(row["path"]).name: row["labels"].split(";") for row in csv.DictReader(file)}
    return np.array([[name in tags[Path(path).name] for name in TAGS] for path in paths])
