"""Frozen features in memory. Each rank holds those of some images, and no image is on two ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.index import DatasetIndex

CHUNK_ROWS = 4096  # so many are in fp32 at a time


@dataclass(frozen=True)
class Features:
    """This rank's rows. In fp16, ImageNet's 1.28 million rows of 2,048 values take 5.2 GB."""

    ids: Tensor  # the images' ids in their index, ascending
    labels: Tensor  # a class for each row; for tags, rows x classes of booleans
    values: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def chunks(self, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows, each with a copy of its values in fp32 on `device`."""
        for start in range(0, len(self), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            yield rows, self.values[rows].to(device).to(torch.float32, copy=True)

    def select(self, rows: Tensor) -> Self:
        # The values may be on another device, and an index on the host suits both.
        return type(self)(self.ids[rows], self.labels[rows], self.values[rows].cpu())

    def on_device_if_it_fits(self, device: torch.device) -> Self:
        if device.type == "cuda" and 2 * self.values.nbytes < torch.cuda.mem_get_info(device)[0]:
            return replace(self, values=self.values.to(device))
        return self

    def of_all_ranks(self, world: World) -> Self:
        """Every rank's rows, on every rank, in the order of their ids."""
        if world.size == 1:
            return self
        parts = world.gather((self.ids, self.labels, self.values.cpu()))
        joined = type(self)(*(torch.cat(column) for column in zip(*parts, strict=True)))
        return joined.select(joined.ids.argsort())


Block = tuple[Tensor, Tensor]
"""Some images' ids, and their values in fp16 on the host."""


def labels_of(index: DatasetIndex) -> NDArray[np.integer | np.bool_]:
    return index.multi_hot() if index.is_multi_label else index.labels


def join_blocks(blocks: list[Block], labels: NDArray[np.integer | np.bool_], width: int) -> Features:
    """`labels` are the whole index's. It empties `blocks` as it goes, so no row is held twice for long."""
    ids = torch.cat([torch.zeros(0, dtype=torch.int64), *(ids for ids, _ in blocks)]).sort().values
    values = torch.empty(len(ids), width, dtype=torch.float16)
    while blocks:
        own_ids, own_values = blocks.pop()
        values[torch.searchsorted(ids, own_ids)] = own_values
    own = torch.from_numpy(labels[ids.numpy()])
    return Features(ids, own.long() if own.dim() == 1 else own, values)
