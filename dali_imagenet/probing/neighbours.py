"""The weighted k-NN classifier of self-supervised papers (Wu et al., 2018), with DINO's settings.

The 20 training images of the highest cosine similarity vote for their classes, each with the weight
exp(similarity / 0.07). Each rank searches its own training rows for all queries, and the ranks then merge
what they have found.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.threads import progress
from dali_imagenet.probing.rows import Features

NEIGHBOURS = 20
TEMPERATURE = 0.07


def knn_votes(train: Features, queries: Features, classes: int, world: World, device: torch.device) -> Tensor:
    """Each query's votes for each class. Call it on every rank, with the same `queries`."""
    weights, labels = _voters(train, queries, world, device)
    return torch.zeros(len(queries), classes).scatter_add_(1, labels, weights)


def knn_tag_shares(
    train: Features, queries: Features, index: DatasetIndex, world: World, device: torch.device
) -> Tensor:
    """For each query and tag, the share of the votes whose images have it. `index` is the training split."""
    weights, ids = _voters(replace(train, labels=train.ids), queries, world, device)
    votes, total = torch.zeros(len(queries), len(index.classes)), torch.zeros(len(queries), 1)
    for weight, own in zip(weights.T, ids.T, strict=True):
        votes += weight[:, None] * torch.from_numpy(index.multi_hot(own.numpy()))
        total += weight[:, None]  # in the same order, so that no share rounds to more than 1
    return votes / total


def _voters(train: Features, queries: Features, world: World, device: torch.device) -> tuple[Tensor, Tensor]:
    """The weights and the labels of each query's neighbours."""
    found = world.gather(_nearest(train.on_device_if_it_fits(device), queries, world, device))
    similarities, labels = _best(*(torch.cat(column, dim=1) for column in zip(*found, strict=True)))
    return (similarities / TEMPERATURE).exp(), labels


def _nearest(train: Features, queries: Features, world: World, device: torch.device) -> tuple[Tensor, Tensor]:
    """The similarities and the labels of each query's neighbours among this rank's rows."""
    parts = [normalize(values) for _, values in queries.chunks(device)]
    found = [(part[:, :0], part[:, :0].long()) for part in parts]
    with progress("k-NN", len(train), world.is_main) as advance:
        for rows, values in train.chunks(device):
            values, labels = normalize(values), train.labels[rows].to(device)
            for number, part in enumerate(parts):
                new = _best(part @ values.T, labels.expand(len(part), -1))
                found[number] = _best(*(torch.cat(pair, 1) for pair in zip(found[number], new, strict=True)))
            advance(len(values))
    similarities, labels = (torch.cat(column).cpu() for column in zip(*found, strict=True))
    return similarities, labels


def _best(similarities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    best, places = similarities.topk(min(NEIGHBOURS, similarities.shape[1]), dim=1)
    return best, labels.gather(1, places)
