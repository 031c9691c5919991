"""The sample plan: which image, crop and flip training gets at each position of an epoch.

An epoch is a row of positions, 0 to N - 1. A shuffle, seeded by (seed, epoch), puts an image at each. Every
other random choice is a hash of (seed, epoch, position, purpose), so no generator has a state to save, and
any position can be planned without those before it.

Global batch k is the k-th run of consecutive positions, and each rank's shard is its slice of every batch.
So a run sees the same samples on any number of ranks or threads, and resumes from a single number.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.randomness import permutation, uniform
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import CROP_AREA, CROP_ASPECT, CROP_MODES, UNSCALED_CROP

log = logging.getLogger(__name__)

Positions = NDArray[np.int64]

_CROP_ATTEMPTS = 10
_CANDIDATES_DRAWN_TOGETHER = 64
_BATCHES_PLANNED_TOGETHER = 16  # planning a batch is mostly the fixed cost of its NumPy calls


class Draw(IntEnum):
    """Each use of randomness has its own stream. Changing these numbers would change every resumed run."""

    ORDER = 0
    AREA = 1
    ASPECT = 2
    CORNER = 3
    FLIP = 4
    REPLACEMENT = 5
    SHIFT = 6
    OPERATION = 7
    ERASE = 8
    BALANCE = 9
    TRANSFORM = 10
    JITTER = 11
    NOISE = 12
    AUDIO = 13


class Samples(NamedTuple):
    """A planned batch. For each image: the box to resize to the output size, and whether to flip it."""

    ids: NDArray[np.int64]
    boxes: NDArray[np.float64]  # N x (left, top, width, height) in source pixels
    flips: NDArray[np.bool_]


class Plan(Protocol):
    index: DatasetIndex

    def samples(self, epoch: int, positions: Positions) -> Samples: ...

    def without(self, epoch: int, samples: Samples, bad_ids: NDArray[np.int64]) -> Samples:
        """Return the batch with the `bad_ids` images replaced or dropped."""
        ...


def plan_batches(plan: Plan, epoch: int, batches: Iterator[Positions]) -> Iterator[Samples]:
    while group := list(islice(batches, _BATCHES_PLANNED_TOGETHER)):
        edges = np.cumsum([len(positions) for positions in group[:-1]], dtype=np.int64)
        columns = (np.split(column, edges) for column in plan.samples(epoch, np.concatenate(group)))
        yield from map(Samples, *columns)


class TrainPlan:
    """A fresh global shuffle each epoch, with crops distributed as torchvision's RandomResizedCrop."""

    def __init__(
        self,
        index: DatasetIndex,
        seed: int = 0,
        area: Sequence[float] = CROP_AREA,
        aspect: Sequence[float] = CROP_ASPECT,
        flips: bool = True,
        repeats: int = 1,
        global_batch: int = 1,
        is_balanced: bool = False,
        alternates_flips: bool = False,
    ) -> None:
        """With `repeats`, a global batch holds the same sequence of images that many times.

        With `is_balanced`, an epoch has as many images of each class, and is as long as it would be without.
        """
        if not (0 < area[0] <= area[1] <= 1 and 0 < aspect[0] <= aspect[1]):
            raise UserError(
                f"The crop's area {tuple(area)} and aspect {tuple(aspect)} must each be a positive "
                "(min, max), and the area at most 1."
            )
        self.index, self.seed, self.area, self.aspect = index, seed, area, aspect
        self._flip_probability = 0.5 if flips else 0.0
        self._alternates_flips = flips and alternates_flips
        self._global_batch, self._is_balanced = global_batch, is_balanced
        self._distinct = -(-global_batch // repeats)  # different images in a global batch
        self._shuffled_epoch: int | None = None
        self._order = np.empty(0, np.int64)

    def samples(self, epoch: int, positions: Positions) -> Samples:
        if epoch != self._shuffled_epoch:
            order = permutation(len(self.index), self.seed, epoch, Draw.ORDER)
            self._order = self._balanced(order, epoch) if self._is_balanced else order
            self._shuffled_epoch = epoch
        batch, offset = np.divmod(positions, self._global_batch)
        return self._cropped(epoch, positions, self._order[batch * self._distinct + offset % self._distinct])

    def without(self, epoch: int, samples: Samples, bad_ids: NDArray[np.int64]) -> Samples:
        """Replace bad images and their labels with others, so that every rank's batch keeps its size.

        In each epoch, an image has a fixed sequence of candidates, and the first that is not bad replaces it.
        So the result is the same in whatever order the bad images are found.
        """
        if not len(bad_ids):
            return samples
        is_bad = np.isin(samples.ids, bad_ids)
        if not is_bad.any():
            return samples
        keys = samples.ids[is_bad]
        picks = np.array([self._replacement(epoch, key, bad_ids) for key in keys.tolist()], np.int64)
        repaired = Samples._make(column.copy() for column in samples)
        for column, replacements in zip(repaired, self._cropped(epoch, keys, picks), strict=True):
            column[is_bad] = replacements
        return repaired

    def _balanced(self, order: NDArray[np.int64], epoch: int) -> NDArray[np.int64]:
        """The classes take turns. Each goes through all of its images before it repeats one."""
        by_class = order[np.argsort(self.index.labels[order], kind="stable")]
        _, starts, counts = np.unique(self.index.labels[by_class], return_index=True, return_counts=True)
        turns, places = np.divmod(permutation(len(order), self.seed, epoch, Draw.BALANCE), len(counts))
        classes = permutation(len(counts), self.seed, epoch, Draw.BALANCE, 0)[places]
        return by_class.take(starts[classes] + turns.astype(np.int64) % counts[classes])

    def _replacement(self, epoch: int, image_id: int, bad_ids: NDArray[np.int64]) -> int:
        attempts = np.arange(_CANDIDATES_DRAWN_TOGETHER)
        while True:
            draws = uniform(self.seed, epoch, Draw.REPLACEMENT, image_id, attempts)
            candidates = (draws * len(self.index)).astype(np.int64)
            if len(good := candidates[~np.isin(candidates, bad_ids)]):
                return good[0]
            attempts += _CANDIDATES_DRAWN_TOGETHER

    def _cropped(self, epoch: int, positions: Positions, ids: NDArray[np.int64]) -> Samples:
        image = self.index.sizes[ids].astype(np.float64)
        crop = self._crop_sizes(epoch, positions, image)
        fitted = ~np.isnan(crop[:, :1])
        corner = np.floor(self._draw(epoch, Draw.CORNER, positions, 2) * (image - crop + 1))
        boxes = np.where(fitted, np.hstack([corner, crop]), self._central_boxes(image))
        if self._alternates_flips:
            return Samples(ids, boxes, (uniform(self.seed, 0, Draw.FLIP, ids) < 0.5) ^ bool(epoch % 2))
        return Samples(ids, boxes, self._draw(epoch, Draw.FLIP, positions, 1)[:, 0] < self._flip_probability)

    def _draw(self, epoch: int, purpose: Draw, positions: Positions, count: int) -> NDArray[np.float64]:
        return uniform(self.seed, epoch, purpose, positions[:, None], np.arange(count))

    def _crop_sizes(self, epoch: int, positions: Positions, image: NDArray) -> NDArray[np.float64]:
        """N x (width, height) of the first attempt that fits in the image; NaN where none does."""
        (min_area, max_area), (min_aspect, max_aspect) = self.area, self.aspect
        fraction = min_area + (max_area - min_area) * self._draw(epoch, Draw.AREA, positions, _CROP_ATTEMPTS)
        aspect = min_aspect * (max_aspect / min_aspect) ** self._draw(
            epoch, Draw.ASPECT, positions, _CROP_ATTEMPTS
        )
        area = fraction * image.prod(axis=1, keepdims=True)
        attempts = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=2)))
        fits = ((attempts >= 1) & (attempts <= image[:, None])).all(axis=2)
        first = attempts[np.arange(len(image)), fits.argmax(axis=1)]
        return np.where(fits.any(axis=1, keepdims=True), first, np.nan)

    def _central_boxes(self, image: NDArray) -> NDArray[np.float64]:
        """The largest central box with an allowed aspect ratio."""
        width, height = image.T
        limit = np.rint(np.stack([height * self.aspect[1], width / self.aspect[0]], axis=1))
        crop = np.clip(limit, 1, image)
        return np.hstack([(image - crop) // 2, crop])


class ValPlan:
    """Images in index order. In the mode "center", as by torchvision's Resize(size) and CenterCrop(crop).

    "center-floor" is transformers'. "squash" and "border" are timm's. The box of "border" may reach beyond
    the image.
    """

    def __init__(self, index: DatasetIndex, crop: int, size: int, mode: str = "center") -> None:
        if size < crop:
            raise UserError(f"The validation size ({size}) must be at least the crop size ({crop}).")
        if mode not in CROP_MODES:
            raise UserError(f"Unknown crop mode {mode!r}. Use one of {', '.join(CROP_MODES)}.")
        self.index, self.crop, self.size, self.mode = index, crop, size, mode

    def samples(self, epoch: int, positions: Positions) -> Samples:
        image = self.index.sizes[positions].astype(np.int64)
        if self.mode == "unscaled":
            side = np.minimum(image.min(axis=1, keepdims=True), UNSCALED_CROP)
            boxes = np.hstack([np.rint((image - side) / 2), side, side])
        else:
            resized, offset = self.placement(positions)
            scale = image / resized
            boxes = np.hstack([offset * scale, self.crop * scale])
        return Samples(positions, boxes, np.zeros(len(image), bool))

    def placement(self, positions: Positions) -> tuple[NDArray, NDArray]:
        """Each image's (width, height) after the resize, and the crop's (left, top) in that."""
        # torchvision rounds the long side down and the offset to even. Half a pixel's difference
        # changes about 4% of a ResNet's predictions, so the same roundings are mapped back to the source.
        image = self.index.sizes[positions].astype(np.int64)
        if self.mode == "squash":
            resized = np.full_like(image, self.size)
        elif self.mode == "border":
            resized = np.maximum(np.rint(image / (image.max(axis=1, keepdims=True) / self.size)), 1)
        else:
            resized = self.size * image // image.min(axis=1, keepdims=True)
        spare = resized - self.crop
        if self.mode == "center-floor":
            return resized, spare // 2
        return resized, np.where(spare < 0, -(-spare // 2), np.rint(spare / 2))

    def without(self, epoch: int, samples: Samples, bad_ids: NDArray[np.int64]) -> Samples:
        is_kept = ~np.isin(samples.ids, bad_ids)
        return Samples._make(column[is_kept] for column in samples)


@dataclass(frozen=True)
class Shard:
    """One rank's view of an epoch of `total` positions."""

    total: int
    batch_size: int
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {self.batch_size}.")
        if not 0 <= self.rank < self.world_size:
            raise UserError(f"Rank {self.rank} does not exist in a world of size {self.world_size}.")

    def _slice_of(self, start: int, count: int) -> Positions:
        first, end = (count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return np.arange(start + first, start + end)

    def _in_batches(self, positions: Positions) -> list[Positions]:
        return [positions[i : i + self.batch_size] for i in range(0, len(positions), self.batch_size)]


@dataclass(frozen=True)
class TrainShard(Shard):
    """A global batch is a range of consecutive positions. A rank takes a slice, in `accumulate` batches."""

    accumulate: int = 1
    fixed_global_batch: int | None = None  # a fixed global batch; `batch_size` is then an upper limit

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accumulate < 1:
            raise UserError(f"accumulate must be at least 1, not {self.accumulate}.")
        if self.fixed_global_batch is not None and self.fixed_global_batch < 1:
            raise UserError(f"The global batch size must be at least 1, not {self.fixed_global_batch}.")
        if self.total < self.world_size:
            raise UserError(
                f"There are fewer training images ({self.total}) than ranks ({self.world_size}). "
                "Start fewer ranks, or add images."
            )

    @property
    def requested_global_batch(self) -> int:
        if self.fixed_global_batch:
            return max(self.fixed_global_batch, self.world_size)
        return self.batch_size * self.accumulate * self.world_size

    @property
    def global_batch(self) -> int:
        return min(self.requested_global_batch, self.total)

    def warn_if_short(self) -> None:
        if self.total < self.requested_global_batch and self.rank == 0:
            log.warning(
                "The training set (%d images) is smaller than the global batch (%d): each epoch is one step.",
                self.total,
                self.requested_global_batch,
            )

    def _in_batches(self, positions: Positions) -> list[Positions]:
        """Split a fixed global batch evenly, and alike on all ranks: a small remainder harms BatchNorm."""
        if not self.fixed_global_batch:
            return super()._in_batches(positions)
        count = max(self.accumulate, -(-self.global_batch // (self.batch_size * self.world_size)))
        return np.array_split(positions, min(count, len(positions)))

    def step_batch_sizes(self) -> list[int]:
        """The sizes of this rank's batches within one optimizer step."""
        return [len(batch) for batch in self._in_batches(self._slice_of(0, self.global_batch))]

    def __len__(self) -> int:
        return self.total // self.global_batch * len(self.step_batch_sizes())

    def batches(self, start: int = 0) -> Iterator[Positions]:
        for first in range(start, self.total - self.global_batch + 1, self.global_batch):
            yield from self._in_batches(self._slice_of(first, self.global_batch))

    def one_pass(self) -> Positions:
        """Exactly total // world_size positions: the whole batches, then an even share of the rest."""
        usable = self.total - self.total % self.world_size
        step = self.requested_global_batch
        return np.concatenate([self._slice_of(i, min(step, usable - i)) for i in range(0, usable, step)])


@dataclass(frozen=True)
class ValShard(Shard):
    """Every position belongs to exactly one rank. A rank's last batch may be short, or it may have none."""

    def __len__(self) -> int:
        return len(self._in_batches(self.one_pass()))

    def batches(self, start: int = 0) -> Iterator[Positions]:
        yield from self._in_batches(self._slice_of(start, self.total - start))

    def one_pass(self) -> Positions:
        return self._slice_of(0, self.total)
