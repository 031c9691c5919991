"""A model's features of a split: one pass over the images that are not in the cache.

The cache has a folder for each combination of weights, preprocessing and dataset. Each file in it has some
thousands of rows, which are found by their images' stamps. So another split of the same images needs no pass,
a changed image is read again, and a job that was interrupted goes on from its last file.
"""

import logging
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from xxhash import xxh3_64

from dali_imagenet.engine.hook import Hook
from dali_imagenet.engine.metrics import Phase
from dali_imagenet.engine.task import StepResult
from dali_imagenet.engine.trainer import Trainer
from dali_imagenet.evaluation.scorer import Scorer, not_finite_advice
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import ValShard
from dali_imagenet.pipelines.splits.image_cache import image_stamps
from dali_imagenet.probing.rows import Block, Features, join_blocks, labels_of
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder, cache_write, open_cached

log = logging.getLogger(__name__)

_VERSION = 1  # increase it whenever the same image would get other features
_ROWS_IN_A_FILE = 16384


class FeatureCache:
    """The files of one folder. `stamps` has one for each image id."""

    def __init__(self, folder: Path, stamps: NDArray[np.uint64]) -> None:
        self._folder, self._stamps, self._can_write = folder, stamps, True

    def read(self, ids: NDArray[np.int64]) -> Iterator[Block]:
        """The rows that it has of these images. A damaged file is passed over."""
        for path in sorted(self._folder.glob("*.npz")):
            try:
                with open_cached(path) as file, np.load(file) as archive:
                    stored = archive["stamps"]
                    is_here = np.isin(self._stamps[ids], stored)
                    if not is_here.any():
                        continue
                    order = np.argsort(stored)
                    rows = order[np.searchsorted(stored, self._stamps[ids[is_here]], sorter=order)]
                    values = archive["values"][rows]
            except Exception:  # the zip format has checksums, but damage surfaces as almost any exception
                continue
            yield torch.from_numpy(ids[is_here]), torch.from_numpy(values)
            ids = ids[~is_here]

    def write(self, block: Block) -> None:
        if not self._can_write:
            return
        ids, values = block
        try:
            with cache_write(self._folder / f"{uuid.uuid4().hex}.npz") as path, path.open("wb") as file:
                np.savez(file, stamps=self._stamps[ids.numpy()], values=values.numpy())
        except UserError as error:
            log.warning(
                "%s The features are not kept; --index-cache or XDG_CACHE_HOME moves the cache.", error
            )
            self._can_write = False


class FeatureExtractor:
    """Make it before the scorer's first pass, while the model is in fp32."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._reader = scorer, scorer.trained.feature_reader()
        self.width = self._reader.width
        if not self.width:
            raise UserError(f"{scorer.config.arch} has no linear classifier, whose inputs are the features.")
        self._weights_digest = _digest(scorer.trained.source.weights)

    def features(self, index: DatasetIndex, title: str) -> Features:
        """Call it on every rank, outside `share_errors`. An image that cannot be read has no row."""
        scorer, world = self._scorer, self._scorer.world
        cache = self._cache(index)
        share = ValShard(len(index), 1, world.rank, world.size).one_pass()
        blocks = list(cache.read(share)) if cache else []
        is_missing = np.ones(len(index), bool)
        for rank_ids in world.gather([ids.numpy() for ids, _ in blocks]):
            for ids in rank_ids:
                is_missing[ids] = False
        missing = np.flatnonzero(is_missing)
        if len(missing) < len(index):
            log.info("%s: the features of %d images are in the cache.", title, len(index) - len(missing))
        if len(missing):
            collector = _Collector(self, torch.from_numpy(missing), cache, blocks)
            scorer.run(index.subset(missing), collector, collector, title)
            with world.share_errors():
                check_finite(sum(world.gather(collector.not_finite)), index, scorer.precision.name)
        return join_blocks(blocks, labels_of(index), self.width)

    def of_batch(self, model: nn.Module, images: torch.Tensor) -> torch.Tensor:
        return self._reader(model, images, self._scorer.config.val_flip).half()

    def _cache(self, index: DatasetIndex) -> FeatureCache | None:
        scorer, config = self._scorer, self._scorer.config
        if scorer.trained.architecture.is_custom:  # its code may have changed, and its weights not
            return None
        model = (self._weights_digest, config.arch, config.model_kwargs, config.precision)
        pixels = (scorer.trained.preprocessing.settings(), scorer.trained.input_size, config.val_flip)
        reading = (str(index.root), index.pixel_rules, index.is_upright, config.loader, scorer.device.type)
        key = xxh3_64(ascii((_VERSION, model, pixels, reading)).encode()).hexdigest()
        stamps = scorer.world.from_main(lambda: image_stamps(index))
        return FeatureCache(cache_folder(config.index_cache) / "features" / key, stamps)


def check_finite(bad_images: int, index: DatasetIndex, precision: str) -> None:
    if bad_images:
        raise UserError(
            f"{bad_images} image(s) of {index.root} have features that are NaN, or beyond 65,504. "
            + not_finite_advice(precision)
        )


def _digest(weights: dict[str, Any]) -> str:
    digest = xxh3_64()
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor):
            digest.update(ascii(name).encode())
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class _Collector(Hook):
    """Both the task that computes features, and the hook that adds them to `blocks` and to the cache."""

    def __init__(
        self, extractor: FeatureExtractor, ids: torch.Tensor, cache: FeatureCache | None, blocks: list[Block]
    ) -> None:
        """`ids` has the id in the whole index of each image of the pass."""
        self._extractor, self._ids, self._cache, self._blocks = extractor, ids, cache, blocks
        self._batches: list[Block] = []
        self._rows = self.not_finite = 0

    def step(self, model: nn.Module, batch: Any) -> StepResult:
        values = self._extractor.of_batch(model, batch[0])
        return StepResult(values.new_zeros((), dtype=torch.float32), len(values), {}, values)

    def on_step(self, trainer: Trainer, phase: Phase) -> None:
        values = phase.result.output.cpu()
        self.not_finite += int((~values.isfinite().all(1)).sum())
        self._batches.append((self._ids[phase.batch[2]], values))
        self._rows += len(values)
        if self._rows >= _ROWS_IN_A_FILE:
            self._finish_block()

    def on_phase_end(self, trainer: Trainer, phase: Phase) -> None:
        if self._batches:
            self._finish_block()

    def _finish_block(self) -> None:
        ids, values = (torch.cat(column) for column in zip(*self._batches, strict=True))
        self._blocks.append((ids, values))
        self._batches, self._rows = [], 0
        if self._cache and not self.not_finite:
            self._cache.write((ids, values))
