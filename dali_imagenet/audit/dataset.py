"""All the splits of a dataset as one run of images, with one list of classes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.index import DatasetIndex


@dataclass(frozen=True)
class JoinedSplits:
    """An image's id here counts on through the splits. A dataset that is not divided has one, named ""."""

    folder: Path
    splits: Mapping[str, DatasetIndex]

    def __len__(self) -> int:
        return self.starts[-1]

    @cached_property
    def starts(self) -> list[int]:
        return np.cumsum([0, *map(len, self.splits.values())]).tolist()

    @cached_property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for index in self.splits.values() for name in index.used_classes()))

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        label_of = {name: label for label, name in enumerate(self.classes)}
        return np.concatenate(
            [
                np.array([label_of.get(name, -1) for name in own.classes])[own.labels]
                for own in self.splits.values()
            ]
        )

    @cached_property
    def split_numbers(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.splits)), np.diff(self.starts))

    def locate(self, image_id: int) -> tuple[str, int]:
        """The image's split, and its id there."""
        number = self.split_numbers.item(image_id)
        return list(self.splits)[number], image_id - self.starts[number]

    def path(self, image_id: int) -> str:
        """Relative to the dataset's folder."""
        name, own_id = self.locate(image_id)
        return self._prefixes[name] + self.splits[name].path(own_id)

    @cached_property
    def _prefixes(self) -> dict[str, str]:
        below = {name: os.path.relpath(index.root, self.folder) for name, index in self.splits.items()}
        return {name: "" if path == "." else f"{path}/" for name, path in below.items()}
