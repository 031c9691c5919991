"""The report's pictures. The chosen images go through the scorer's loader again, to look as they did then."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dali_imagenet.evaluation.heat_maps import heat_maps
from dali_imagenet.evaluation.metrics import Predictions
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.pages.pictures import Pixels, data_urls, largest_side, pixels_of, with_heat
from dali_imagenet.pages.report import Picture
from dali_imagenet.pipelines.index import DatasetIndex

log = logging.getLogger(__name__)

_HEATED_PART = 0.1  # of the budget, for the pictures that have a heat map, and for those maps
_HEAT_BATCH = 4  # gradients need many times the memory of the evaluation itself


@dataclass(frozen=True)
class ScoredSplit:
    """A set is one split. ImageNet-C is many, and the rows of its predictions run through them all."""

    index: DatasetIndex
    predictions: Predictions
    crop_mode: str
    folder: str  # the split's place in its set, as a prefix of paths


def read_pictures(
    scorer: Scorer,
    splits: Sequence[ScoredSplit],
    rows: Sequence[int],
    heated_rows: Sequence[int],
    names: Sequence[str],
    budget: int,
) -> dict[int, Picture]:
    """The picture of each of `rows` that can still be read. Together they take at most `budget` bytes."""
    chosen, heated = scorer.trained.preprocessing, set(heated_rows)
    heated_budget = int(budget * _HEATED_PART)
    side = largest_side(len(rows), budget - heated_budget)
    plain: dict[int, Pixels] = {}
    inputs: dict[int, Tensor] = {}
    for found, images in _batches(scorer, splits, rows):
        for row, image, pixels in zip(
            found, images, pixels_of(images, chosen.mean, chosen.std, side), strict=True
        ):
            if row in heated:
                inputs[row] = image.clone()
            else:
                plain[row] = pixels
    urls = dict(zip(plain, data_urls(list(plain.values()), budget - heated_budget), strict=True))

    places = {row: _locate(splits, row) for row in (*plain, *inputs)}
    answers = [split.predictions.best.item(place, 0) for split, place in map(places.__getitem__, inputs)]
    large, overlaid = _with_heat_maps(scorer, list(inputs.values()), answers, heated_budget)
    encoded = data_urls([*large, *overlaid], heated_budget)
    urls |= zip(inputs, encoded, strict=False)
    heat_urls = dict(zip(inputs, encoded[len(large) :], strict=False))

    pictures = {}
    for row, (split, place) in places.items():
        own = split.predictions
        label, answer = own.labels.item(place), own.best.item(place, 0)
        path = split.folder + split.index.path(own.ids.item(place))
        confidence = own.confidence.item(place)
        pictures[row] = Picture(
            urls[row], heat_urls.get(row), path, names[label], names[answer], confidence, label == answer
        )
    return pictures


def _locate(splits: Sequence[ScoredSplit], row: int) -> tuple[ScoredSplit, int]:
    for split in splits:
        if row < len(split.predictions.ids):
            break
        row -= len(split.predictions.ids)
    return split, row


def _batches(
    scorer: Scorer, splits: Sequence[ScoredSplit], rows: Sequence[int]
) -> Iterator[tuple[list[int], Tensor]]:
    """The model's inputs, each batch with its rows."""
    wanted, start = np.array(rows, np.int64), 0
    for split in splits:
        ids = split.predictions.ids
        own = wanted[(wanted >= start) & (wanted < start + len(ids))]
        if len(own):
            for images, _, places in scorer.local_loader(
                split.index.subset(ids[own - start]), split.crop_mode
            ):
                yield own[places.numpy()].tolist(), images
        start += len(ids)


def _with_heat_maps(
    scorer: Scorer, inputs: list[Tensor], answers: list[int], budget: int
) -> tuple[list[Pixels], list[Pixels]]:
    """The pictures, and the same under their heat maps. The second list is empty if the model gives none."""
    if not inputs:
        return [], []
    chosen = scorer.trained.preprocessing
    images = torch.stack(inputs).contiguous(memory_format=torch.channels_last)
    pictures = pixels_of(images, chosen.mean, chosen.std, largest_side(2 * len(inputs), budget))
    size = min(_HEAT_BATCH, scorer.config.batch_size)
    maps: list[Tensor] = []
    for batch, own in zip(images.split(size), torch.tensor(answers).split(size), strict=True):
        try:
            with scorer.precision.autocast():
                found = heat_maps(scorer.trained.model, batch, own.to(batch.device))
        except RuntimeError as error:  # such as a layer with no gradient, or too little memory
            log.warning("The report has no heat maps: %s", str(error).partition("\n")[0])
            found = None
        if found is None:
            return pictures, []
        maps += found.cpu()
    return pictures, [with_heat(picture, heat.numpy()) for picture, heat in zip(pictures, maps, strict=True)]
