"""Small datasets whose images have tags."""

from pathlib import Path

import numpy as np
from PIL import Image
from support import encoded

# Each image's tags, by its number.
TAGS = [("cat",), ("dog",), ("cat", "night"), ("dog", "night"), ("cat", "dog", "night"), (), ("night",)]
NAMES = ["cat", "dog", "night"]


def picture(number):
    pixels = np.random.default_rng(number).integers(0, 255, (16, 16, 3), np.uint8)
    return encoded(Image.fromarray(pixels))


def write_pictures(folder, count=None, first=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(len(TAGS) if count is None else count):
        Path(folder, f"{number}.jpg").write_bytes(picture(first + number))


def write_table(path, header, cells, rows=TAGS):
    """`cells` turns an image's tags into the text after its name."""
    lines = (f"{number}.jpg,{cells(tags)}\n" for number, tags in enumerate(rows))
    Path(path).write_text(f"{header}\n" + "".join(lines))


def marks(tags):
    return [int(name in tags) for name in NAMES]


def numbers(tags):
    return [NAMES.index(name) for name in tags]


def tags_in(index):
    assert index.is_multi_label
    return [index.classes_of(image_id) for image_id in range(len(index))]
