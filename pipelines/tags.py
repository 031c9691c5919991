"""The labels of a multi-label split, as a sparse matrix of images by classes.

The tags of all images stand in one array, image after image, and a second array says where each image's tags
start. That is SciPy's CSR form without its values: 8 bytes for an image, and 4 for a tag.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

NO_LABEL = -1
"""What `DatasetIndex.labels` holds for an image that has tags instead."""


@dataclass(frozen=True, eq=False)
class Tags:
    starts: NDArray[np.int64]  # one more than there are images
    labels: NDArray[np.int32]  # ascending within each image, and none twice

    @classmethod
    def of(cls, rows: Sequence[Collection[int]]) -> Self:
        """`rows` has each image's labels, in any order."""
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        labels = np.fromiter(chain.from_iterable(rows), np.int32)
        return cls.from_pairs(np.repeat(np.arange(len(rows)), counts), labels, len(rows))

    @classmethod
    def from_pairs(cls, ids: NDArray[np.int64], labels: NDArray[np.int32], image_count: int) -> Self:
        """The image `ids[i]` has the tag `labels[i]`. A pair may be repeated."""
        keys = (ids.astype(np.int64, copy=False) << 32) | labels
        keys.sort()
        keys = keys[np.diff(keys, prepend=-1) > 0]
        starts = np.searchsorted(keys, np.arange(image_count + 1) << 32)
        return cls(starts, keys.astype(np.int32))  # the cast keeps the low half

    def __len__(self) -> int:
        return len(self.starts) - 1

    def counts(self) -> NDArray[np.int64]:
        """Each image's number of tags."""
        return np.diff(self.starts)

    def image_ids(self) -> NDArray[np.int64]:
        """The image of each entry of `labels`."""
        return np.repeat(np.arange(len(self)), self.counts())

    def of_image(self, image_id: int) -> list[int]:
        return self.labels[self.starts[image_id] : self.starts[image_id + 1]].tolist()

    def subset(self, ids: ArrayLike) -> Self:
        rows = np.asarray(ids, np.int64)
        counts = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], counts.cumsum()])
        places = np.repeat(self.starts[rows] - starts[:-1], counts) + np.arange(starts[-1])
        return type(self)(starts, self.labels[places])

    def translated(self, translation: NDArray[np.int32]) -> Self:
        """Each label becomes `translation[label]`, and is dropped if that is negative."""
        labels = translation[self.labels]
        return self.from_pairs(self.image_ids()[labels >= 0], labels[labels >= 0], len(self))

    def multi_hot(self, class_count: int) -> NDArray[np.bool_]:
        """The dense matrix: images x classes."""
        matrix = np.zeros((len(self), class_count), bool)
        matrix[self.image_ids(), self.labels] = True
        return matrix
