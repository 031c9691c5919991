"""MNIST and Fashion-MNIST, from their IDX files."""

import math
import re
import struct

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.archives.small import SmallDataset, Split
from dali_imagenet.utils.errors import UserError

_NAME = re.compile(r"(train|t10k)-(images[-.]idx3|labels[-.]idx1)-ubyte")
_FASHION = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
# The two datasets' files have the same names, so their first labels tell them apart.
_FASHIONS_FIRST_LABELS = {"train": [9, 0, 0, 3, 0, 2, 7, 2], "val": [9, 2, 1, 1, 6, 1, 4, 6]}


def is_idx_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def read_idx(files: dict[str, bytes]) -> SmallDataset:
    files = {name.replace(".idx", "-idx"): content for name, content in files.items() if is_idx_file(name)}
    splits = {}
    for split, prefix in (("train", "train"), ("val", "t10k")):
        names = (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte")
        if missing := [name for name in names if name not in files]:
            raise UserError(f"The IDX file {missing[0]} is missing. Name the folder that holds all four.")
        images, labels = _array(names[0], files[names[0]], 3), _array(names[1], files[names[1]], 1)
        if len(images) != len(labels):
            raise UserError(f"{names[0]} has {len(images)} images, but {names[1]} has {len(labels)} labels.")
        splits[split] = Split(np.repeat(images[..., None], 3, axis=3), labels)
    count = max(int(split.labels.max()) for split in splits.values()) + 1
    if count <= 10 and all(
        splits[name].labels[:8].tolist() == first for name, first in _FASHIONS_FIRST_LABELS.items()
    ):
        return SmallDataset("Fashion-MNIST", _FASHION, splits)
    return SmallDataset("MNIST", [str(label) for label in range(count)], splits)


def _array(name: str, content: bytes, dimensions: int) -> NDArray[np.uint8]:
    start = 4 + 4 * dimensions
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) < start:
        raise UserError(f"{name} is not an IDX file of bytes in {dimensions} dimension(s).")
    shape = struct.unpack_from(f">{dimensions}I", content, 4)
    if len(content) != start + math.prod(shape) or not all(shape):
        raise UserError(
            f"{name} is cut short or damaged: it does not hold the {shape[0]} items that it announces."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
