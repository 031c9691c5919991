"""The dataset index: where each image's bytes are, its size and its label, in compact arrays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.utils.errors import UserError, first_few


@dataclass(frozen=True, eq=False)
class Extents:
    """Where the images lie, if they share a few large files instead of having one each."""

    files: tuple[str, ...]  # relative to the index's root
    spans: NDArray[np.int64]  # N x (file, start, end)
    checksums: NDArray[np.uint64]
    is_raw: bool  # RGB pixels, row by row, and not an image file's bytes

    def subset(self, ids: NDArray[np.int64]) -> Self:
        return replace(self, spans=self.spans[ids], checksums=self.checksums[ids])


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    """One split of a dataset. An image's id is its row here."""

    root: Path
    classes: tuple[str, ...]
    # Paths relative to `root`, end to end: a million Python strings would cost each rank three times more.
    path_bytes: bytes
    path_spans: NDArray[np.int64]  # N x (start, end) in `path_bytes`
    sizes: NDArray[np.int32]  # N x (width, height)
    labels: NDArray[np.int32]
    extents: Extents | None = None

    @classmethod
    def of(
        cls, root: Path, classes: Sequence[str], paths: Sequence[str], sizes: NDArray, labels: Sequence[int]
    ) -> Self:
        encoded = [os.fsencode(path) for path in paths]
        edges = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        spans = np.stack([edges[:-1], edges[1:]], axis=1)
        return cls(
            root, tuple(classes), b"".join(encoded), spans, sizes.astype(np.int32), np.array(labels, np.int32)
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_raw(self) -> bool:
        return self.extents is not None and self.extents.is_raw

    def encoded_paths(self, ids: NDArray[np.int64]) -> list[bytes]:
        return [self.path_bytes[start:end] for start, end in self.path_spans[ids].tolist()]

    def path(self, image_id: int) -> str:
        """The image's path relative to `root`."""
        start, end = self.path_spans[image_id]
        return os.fsdecode(self.path_bytes[start:end])

    def used_classes(self) -> list[str]:
        return [self.classes[label] for label in np.unique(self.labels)]

    def with_classes(self, classes: Sequence[str], origin: str = "the given classes") -> Self:
        """Relabel by name, so that a class that is absent here shifts no label."""
        label_of = {name: label for label, name in enumerate(classes)}
        unknown = [name for name in self.used_classes() if name not in label_of]
        if unknown:
            raise UserError(
                f"{self.root} has classes that are not among {origin}: {first_few(unknown)}. "
                f"The known classes are {first_few(classes)}."
            )
        translation = np.array([label_of.get(name, -1) for name in self.classes], np.int32)
        return replace(self, classes=tuple(classes), labels=translation[self.labels])

    def first_classes(self, count: int) -> Self:
        kept = self.labels < count
        if not kept.any():
            raise UserError(f"{self.root} has no image of the first {count} classes.")
        return replace(self.subset(np.flatnonzero(kept)), classes=self.classes[:count])

    def subset(self, ids: NDArray[np.int64]) -> Self:
        return replace(
            self,
            path_spans=self.path_spans[ids],
            sizes=self.sizes[ids],
            labels=self.labels[ids],
            extents=self.extents and self.extents.subset(ids),
        )

    def spread_sample(self, count: int) -> Self:
        """`count` images at even distances; past the index's length, some are repeated."""
        return self.subset(np.arange(count) * len(self) // count)
