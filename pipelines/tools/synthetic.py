"""One fixed batch that stays on the device: what the model can do when data costs nothing."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from dali_imagenet.pipelines.executing import Batch
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sharding import Positions


def synthetic_index(images: int, classes: int) -> DatasetIndex:
    """Rows with no files behind them."""
    names = [str(label) for label in range(classes)]
    return DatasetIndex.of(
        Path(), names, [""] * images, np.ones((images, 2)), (np.arange(images) % classes).tolist()
    )


class FixedBatch:
    """An executor that answers every batch of positions with the same noise and labels."""

    def __init__(
        self,
        batch_size: int,
        crop: int,
        classes: int,
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
    ) -> None:
        random = torch.Generator().manual_seed(seed)
        noise = torch.randn(batch_size, crop, crop, 3, generator=random)
        self.images = noise.to(device, dtype).permute(0, 3, 1, 2)
        self.labels = torch.randint(classes, (batch_size,), generator=random).to(device)

    def run(self, epoch: int, batches: Iterator[Positions]) -> Iterator[Batch]:
        for positions in batches:
            yield self.images[: len(positions)], self.labels[: len(positions)], torch.from_numpy(positions)
