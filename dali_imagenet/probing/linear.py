"""The linear probe: logistic regression on frozen features, with its L2 penalty chosen by cross-validation.

The search goes from a strong penalty to weaker ones, starts each fit from the one before, and ends when the
held-out rows get worse. It judges them by the Brier score, which follows accuracy but is far less noisy on a
few hundred images, and which leaves the probabilities calibrated. All folds are fitted at once, as one wide
layer, so an iteration reads the features once.

The solver is L-BFGS. It works along the features' principal axes, each scaled by the curvature that is
expected there, and so needs tens of iterations, not thousands. Rank 0 takes its decisions. Every rank
computes the gradient of its own rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.randomness import hash_coordinates
from dali_imagenet.pipelines.threads import progress
from dali_imagenet.probing.lbfgs import minimize
from dali_imagenet.probing.likelihoods import brier_and_hits, loss_derivatives
from dali_imagenet.probing.rows import Features

FOLDS = 5
_MAX_ROWS_FOR_ALL_FOLDS = 20_000  # with more, the first fold alone is precise enough
# Each multiplies half the squared weights, beside the sum of the losses, for rows of mean squared norm 1.
_PENALTIES = tuple(10 ** (-step / 2) for step in range(-2, 9))
_BIAS_PENALTY = 0.01  # keeps the bias of a class without images finite
_SAMPLE_ROWS = 4096  # for the statistics and the principal axes
_MIN_GAIN = 1e-3  # of the Brier score, times the number of classes, for the search to go on


class Linear(NamedTuple):
    """A layer for the features as they are, on the host. It has `torch.nn.Linear`'s shapes."""

    weight: Tensor
    bias: Tensor

    def logits(self, values: Tensor) -> Tensor:
        return torch.addmm(self.bias.to(values.device), values.float(), self.weight.to(values.device).T)


@dataclass(frozen=True)
class Probe:
    linear: Linear  # fitted to all rows
    mean: Tensor  # of the features
    penalty: float
    held_out_top1: float  # in percent, in the cross-validation
    held_out_brier: float
    fold_of_row: Tensor  # for this rank's rows
    fold_linears: list[Linear]  # each was fitted without its fold

    def held_out_logits(self, features: Features, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the fitted rows, with logits from layers that have not seen them. It needs `all_folds`."""
        assert len(self.fold_linears) == FOLDS
        for rows, values in features.chunks(device):
            logits = values.new_empty(len(values), len(self.linear.bias))
            for fold, linear in enumerate(self.fold_linears):
                held_out = (self.fold_of_row[rows] == fold).nonzero()[:, 0].to(device)
                logits[held_out] = linear.logits(values[held_out])
            yield rows, logits


def fit_probe(
    features: Features,
    classes: int,
    world: World,
    device: torch.device,
    *,
    class_weights: Tensor | None = None,
    groups: NDArray[np.integer] | None = None,
    all_folds: bool = False,
    prior: Linear | None = None,
    standardizes: bool = True,
    penalties: tuple[float, ...] = _PENALTIES,
    max_iterations: int = 200,
) -> Probe:
    """Call it on every rank. All get the same layers.

    `class_weights` multiply the losses. `groups` has a number for each image id, and a group's images share a
    fold. `all_folds` fits every fold of a large dataset too. The penalty pulls towards `prior`, or else to 0.
    Without `standardizes`, it holds back the channels that vary little, which easily learn wrong labels.
    """
    parts = world.gather((features.ids.numpy(), _strata(features.labels, world).numpy()))
    ids, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(ids)
    ids, labels = ids[order], labels[order]
    folds = _folds(ids if groups is None else groups[ids], labels)
    fold_of_row = torch.from_numpy(folds[np.searchsorted(ids, features.ids.numpy())])
    fold_count = FOLDS if all_folds or len(ids) <= _MAX_ROWS_FOR_ALL_FOLDS else 1
    weights = torch.ones(len(features)) if class_weights is None else class_weights.cpu()[features.labels]
    is_held_out = fold_of_row[:, None] == torch.arange(fold_count)

    with progress("linear probe", len(penalties) + 1, world.is_main) as advance:
        solver = _Solver(features, ids, classes, world, device, prior, standardizes, max_iterations, advance)
        layers, tried = solver.zeros(fold_count), []
        for penalty in penalties:
            layers = solver.fit(layers, weights[:, None] * ~is_held_out, penalty)
            tried.append(_Trial(*solver.score(layers, weights[:, None] * is_held_out), penalty, layers.cpu()))
            scores = [trial.brier * classes for trial in tried[-3:]]
            if len(scores) == 3 and min(scores[1:]) > scores[0] - _MIN_GAIN:  # one bad step may be noise
                break
        best = min(tried, key=lambda trial: trial.brier)
        final = solver.fit(best.layers.mean(1, keepdim=True).to(device), weights[:, None], best.penalty)
    linear, fold_linears = solver.linears(final)[0], solver.linears(best.layers)
    return Probe(linear, solver.mean.cpu(), best.penalty, best.top1, best.brier, fold_of_row, fold_linears)


class _Trial(NamedTuple):
    brier: float
    top1: float
    penalty: float
    layers: Tensor


def _strata(labels: Tensor, world: World) -> Tensor:
    """What the folds share out evenly: each row's class, or its rarest tag."""
    if labels.dim() == 1:
        return labels
    rarest_first = torch.stack(world.gather(labels.sum(0))).sum(0).argsort(stable=True)
    return labels[:, rarest_first].byte().argmax(1)


def _folds(groups: NDArray[np.integer], labels: NDArray[np.integer]) -> NDArray[np.int64]:
    """Deal the groups out, class by class, in a shuffled order. A group has its first image's class."""
    names, firsts, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    folds = np.empty(len(names), np.int64)
    folds[np.lexsort((hash_coordinates(names), labels[firsts]))] = np.arange(len(names)) % FOLDS
    return folds[group_of_row]


def _principal_axes(sample: Tensor, standardizes: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The mean; a matrix that takes a centred row to its coordinates; and the variance of each of those.

    If the sample has every row, the solution lies in its span, so a small dataset needs few coordinates.
    """
    mean, variances = sample.mean(0), sample.var(0, correction=0)
    # Standardizing tames a few huge channels. The median keeps it from magnifying the nearly dead ones.
    floor = variances[variances > 0].median() if variances.any() else 1.0
    scales = (variances + floor).rsqrt() if standardizes else torch.ones_like(variances)
    scales /= (variances * scales**2).sum().sqrt().clamp(min=1e-6)
    _, singular_values, axes = torch.linalg.svd((sample - mean) * scales, full_matrices=False)
    return mean, scales[:, None] * axes.T, singular_values**2 / len(sample)


class _Solver:
    """Its `layers` are (axes + 1) x fits x classes, with the biases last. `weights` are rows x fits."""

    def __init__(
        self,
        features: Features,
        all_ids: NDArray[np.int64],
        classes: int,
        world: World,
        device: torch.device,
        prior: Linear | None,
        standardizes: bool,
        max_iterations: int,
        advance: Callable[[int], None],
    ) -> None:
        self._features, self._labels = features.on_device_if_it_fits(device), features.labels.to(device)
        self._classes, self._world, self._device = classes, world, device
        self._max_iterations, self._advance = max_iterations, advance
        size = max(_SAMPLE_ROWS, features.values.shape[1])
        sampled = torch.from_numpy(all_ids[np.argsort(hash_coordinates(all_ids))[:size]])
        sample = features.select(torch.isin(features.ids, sampled)).of_all_ranks(world)
        statistics = world.from_main(lambda: _principal_axes(sample.values.float(), standardizes))
        self.mean, self._axes, variances = (tensor.to(device) for tensor in statistics)
        self._variances = torch.cat([variances, variances.new_ones(1)])[:, None, None]
        prior = prior or Linear(torch.zeros(classes, len(self.mean)), torch.zeros(classes))
        self._prior_weight = prior.weight.to(device).T
        self._prior_bias = prior.bias.to(device) + self.mean @ self._prior_weight

    def zeros(self, fits: int) -> Tensor:
        return torch.zeros(len(self._variances), fits, self._classes, device=self._device)

    def linears(self, layers: Tensor) -> list[Linear]:
        weights, biases = self._for_centred_rows(layers.to(self._device))
        return [
            Linear(weight.T.cpu(), (bias - self.mean @ weight).cpu())
            for weight, bias in zip(weights.unbind(1), biases, strict=True)
        ]

    def fit(self, start: Tensor, weights: Tensor, penalty: float) -> Tensor:
        weights = weights.to(self._device)
        if self._world.is_main:
            layers = self._minimize(start, weights, penalty)
            self._share(layers, is_done=True)
        else:
            layers = torch.empty_like(start)
            while not self._share(layers):
                self._derivatives(layers, weights)
        self._advance(1)
        return layers

    def score(self, layers: Tensor, weights: Tensor) -> tuple[float, float]:
        """The Brier score and the top-1, over all fits."""
        weights = weights.to(self._device)
        sums = torch.zeros(3, dtype=torch.float64, device=self._device)
        for rows, _, logits, labels in self._logits(layers):
            brier, is_right = brier_and_hits(logits, labels)
            sums += (torch.stack([brier, 100.0 * is_right, torch.ones_like(brier)]) * weights[rows]).sum(
                (1, 2)
            )
        brier, top1, _ = (self._summed(sums) / sums[2]).tolist()
        return brier, top1

    def _minimize(self, start: Tensor, weights: Tensor, penalty: float) -> Tensor:
        penalties = torch.full_like(self._variances, penalty)
        penalties[-1] = _BIAS_PENALTY

        def objective(layers: Tensor) -> tuple[float, Tensor, Tensor]:
            self._share(layers)
            loss, gradient, curvature = self._derivatives(layers, weights)
            self._advance(0)
            value = loss + (penalties * layers**2).sum().item() / 2
            return value, gradient + penalties * layers, curvature * self._variances + penalties

        return minimize(objective, start, self._max_iterations)

    def _derivatives(self, layers: Tensor, weights: Tensor) -> tuple[float, Tensor, float]:
        """Over all ranks: the summed loss, its gradient, and its mean curvature along a logit."""
        gradient = layers.new_zeros(len(self.mean) + 1, layers[0].numel())
        sums = torch.zeros(2, dtype=torch.float64, device=self._device)
        for rows, values, logits, labels in self._logits(layers):
            losses, errors, curvatures = loss_derivatives(logits, labels)
            sums += (torch.stack([losses, curvatures]) * weights[rows]).sum((1, 2), dtype=torch.float64)
            errors.mul_(weights[rows, :, None])
            gradient[:-1].addmm_(values.T, errors.flatten(1))
            gradient[-1] += errors.flatten(1).sum(0)
        gradient, (loss, curvature) = self._summed(gradient), self._summed(sums).tolist()
        gradient = torch.cat([self._axes.T @ gradient[:-1], gradient[-1:]]).view_as(layers)
        return loss, gradient, curvature / layers[0].numel()

    def _logits(self, layers: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Runs of rows: their centred values, their logits in each fit, and their labels."""
        weights, biases = self._for_centred_rows(layers)
        for rows, values in self._features.chunks(self._device):
            logits = torch.addmm(biases.flatten(), values.sub_(self.mean), weights.flatten(1))
            yield rows, values, logits.unflatten(1, biases.shape), self._labels[rows]

    def _for_centred_rows(self, layers: Tensor) -> tuple[Tensor, Tensor]:
        """Weights of features x fits x classes, and biases of fits x classes."""
        weights = (self._axes @ layers[:-1].flatten(1)).unflatten(1, layers.shape[1:])
        return weights + self._prior_weight[:, None], layers[-1] + self._prior_bias

    def _summed(self, tensor: Tensor) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def _share(self, layers: Tensor, is_done: bool = False) -> bool:
        """Give every rank the `layers` and the `is_done` of rank 0."""
        if self._world.size == 1:
            return is_done
        flag = layers.new_tensor([is_done])
        for tensor in (flag, layers):
            dist.broadcast(tensor, src=0)
        return bool(flag)
