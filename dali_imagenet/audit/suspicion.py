"""Judging each image's label, and whether it belongs to any class, from frozen features.

No image may vouch for itself, and nor may its near-duplicates. So every prediction here is out of fold, and
a group of copies shares a fold.

1. A linear probe predicts each image. It has learnt some of the wrong labels too.
2. The images whose labels it doubts are set aside. A second probe learns from the trusted rest.
3. Each image is compared with the trusted images of a few candidates: its label, and the second probe's
   favourites. The nearest images vote, as in a k-NN classifier. A class gives a sample of limited size, so
   the time grows in step with the number of images.
4. The three predictions are averaged. The suspicion of a label is the probability of all the other classes.

An image belongs to no class if, for every candidate, it is much further from that class's images than those
are from each other.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.randomness import hash_coordinates
from dali_imagenet.probing.linear import FOLDS, Probe, fit_probe
from dali_imagenet.probing.rows import CHUNK_ROWS, Features

MIN_PICTURES = 3  # different ones in a class, for the others to say anything about each

_CANDIDATES = 3
_TRUSTED_ODDS = 0.25  # of the label against the first probe's favourite
_WRONG_ODDS = 3  # against the label: of another class, and of the usual label in its own
_FIRST, _SECOND, _VOTES = 0.2, 0.6, 0.2  # the weights of the three predictions
_MAX_REFERENCES, _NEIGHBOURS, _VOTERS = 1024, 32, 10  # in one class
_TEMPERATURE = 0.03
_STRANGE = 3.5  # deviations beyond the usual distance
_MIN_DEVIATION = 0.01  # of a cosine; in a class of look-alikes, a small difference makes no stranger
_DEVIATIONS_PER_MEDIAN = 1.4826  # for a normal distribution, from the median absolute deviation


class Judgement(NamedTuple):
    """A row for each row of the features."""

    suggested: NDArray[np.int64]
    suspicion: NDArray[np.float32]  # from 0 to 1
    is_wrong: NDArray[np.bool_]
    strangeness: NDArray[np.float32]  # in deviations
    is_stranger: NDArray[np.bool_]


def judge(features: Features, classes: int, groups: NDArray[np.int64], device: torch.device) -> Judgement:
    """`groups` has a number for each image id. It scales the rows of `features` to length 1, in place."""
    for rows, values in features.chunks(device):
        features.values[rows] = normalize(values).to(features.values)
    labels, group_of_row = features.labels, torch.from_numpy(groups)[features.ids]
    # Without weights, a probe would doubt every image of a rare class.
    weights = len(labels) / len(labels.unique()) / labels.bincount(minlength=classes).clamp(min=1)
    fit = partial(
        fit_probe,
        classes=classes,
        world=World(),
        device=device,
        class_weights=weights,
        groups=groups,
        all_folds=True,
        standardizes=False,
    )
    first = fit(features)
    is_trusted = _trusted(first, features, device)
    second = fit(features.select(is_trusted), penalties=(first.penalty,))
    fold_of_group = torch.arange(len(groups)) % FOLDS  # any fold will do for a group that it has not seen
    fold_of_group[group_of_row[is_trusted]] = second.fold_of_row
    second = replace(second, fold_of_row=fold_of_group[group_of_row])

    candidates = _candidates(second, features, device)
    votes, distances = _compare_with_classes(features, candidates, is_trusted, group_of_row, device)
    probabilities = _VOTES * normalize(votes, p=1)
    for weight, probe in ((_FIRST, first), (_SECOND, second)):
        for rows, logits in probe.held_out_logits(features, device):
            probabilities[rows] += weight * logits.softmax(1).gather(1, candidates[rows].to(device)).cpu()

    best, place = probabilities.max(1)
    # In a rare or a hard class, even the right labels are not very likely.
    usual = _medians(probabilities[:, 0], labels, classes)[labels]
    strangeness = _strangeness(distances, candidates, is_trusted, classes)
    # A stranger may lie on the right side of every boundary. Its suspicion is still at least a half.
    least = torch.where(strangeness > _STRANGE, 1 - _STRANGE / strangeness / 2, 0.0)
    return Judgement(
        suggested=candidates.gather(1, place[:, None])[:, 0].numpy(),
        suspicion=(1 - probabilities[:, 0]).maximum(least).numpy(),
        is_wrong=(best.minimum(usual) > _WRONG_ODDS * probabilities[:, 0]).numpy(),
        strangeness=strangeness.numpy(),
        is_stranger=(strangeness > _STRANGE).numpy(),
    )


def beats_chance(suggested: NDArray[np.int64], labels: NDArray[np.int64]) -> bool:
    """Whether the suggestions agree with the labels more often than if they were shuffled."""
    classes = max(suggested.max(), labels.max()) + 1
    chance = (
        np.bincount(suggested, minlength=classes) @ np.bincount(labels, minlength=classes) / len(labels) ** 2
    )
    return bool(np.mean(suggested == labels) > chance + 2 * np.sqrt(chance * (1 - chance) / len(labels)))


def _trusted(probe: Probe, features: Features, device: torch.device) -> Tensor:
    """The better half of each class is always trusted, so that a hard class is not lost."""
    odds = torch.empty(len(features))
    for rows, logits in probe.held_out_logits(features, device):
        own = logits.gather(1, features.labels[rows, None].to(device))[:, 0]
        odds[rows] = (own - logits.amax(1)).exp().cpu()
    limits = _medians(odds, features.labels, len(probe.linear.bias)).clamp(max=_TRUSTED_ODDS)
    return odds >= limits[features.labels]


def _candidates(probe: Probe, features: Features, device: torch.device) -> Tensor:
    """A few classes for each row. The first is its label."""
    count, parts = min(_CANDIDATES, len(features.labels.unique())), []
    is_empty = features.labels.bincount(minlength=len(probe.linear.bias)).to(device) == 0
    for rows, logits in probe.held_out_logits(features, device):
        logits.masked_fill_(is_empty, -torch.inf).scatter_(
            1, features.labels[rows, None].to(device), torch.inf
        )
        parts.append(logits.topk(count, dim=1).indices.cpu())
    return torch.cat(parts)


def _compare_with_classes(
    features: Features, candidates: Tensor, is_trusted: Tensor, groups: Tensor, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each candidate of each row: the votes of its nearest images, and their mean cosine distance."""
    votes, distances = torch.zeros(candidates.numel()), torch.zeros(candidates.numel())
    shuffled = torch.from_numpy(np.argsort(hash_coordinates(features.ids.numpy())))
    trusted = shuffled[is_trusted[shuffled]]
    members = _by_class(trusted, features.labels[trusted])
    for label, places in _by_class(torch.arange(candidates.numel()), candidates.flatten()).items():
        references = members[label][:_MAX_REFERENCES]
        known, known_groups = features.values[references].to(device).float().T, groups[references].to(device)
        # In a small class only a few images can be near.
        count = min(max(len(references) // 4, 2), len(references), _NEIGHBOURS)
        for part in places.split(CHUNK_ROWS):
            rows = part // candidates.shape[1]
            cosines = features.values[rows].to(device).float() @ known
            cosines.masked_fill_(groups[rows, None].to(device) == known_groups, -torch.inf)
            nearest = cosines.topk(count, dim=1).values.cpu()
            votes[part] = (nearest[:, :_VOTERS] / _TEMPERATURE).exp().mean(1)
            distances[part] = 1 - nearest.where(nearest.isfinite(), torch.nan).nanmean(1)
    return votes.view_as(candidates), distances.view_as(candidates)


def _strangeness(distances: Tensor, candidates: Tensor, is_trusted: Tensor, classes: int) -> Tensor:
    """By how many deviations a row is further than is usual, from the candidate that suits it best."""
    labels, own = candidates[is_trusted, 0], distances[is_trusted, 0]
    usual = _medians(own, labels, classes)
    deviation = (own - usual[labels]).abs().nanmedian() * _DEVIATIONS_PER_MEDIAN
    # A varied class gets more room, but a compact one no less than the others.
    gaps = distances - usual.maximum(own.nanmedian())[candidates]
    return (gaps / deviation.clamp(min=_MIN_DEVIATION)).nan_to_num(0.0).amin(1)


def _medians(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    medians = torch.zeros(classes)
    for label, own in _by_class(values, labels).items():
        medians[label] = own.nanmedian()
    return medians


def _by_class(values: Tensor, labels: Tensor) -> dict[int, Tensor]:
    used, counts = labels.unique(return_counts=True)
    return dict(zip(used.tolist(), values[labels.argsort(stable=True)].split(counts.tolist()), strict=True))
