"""The linear probe and k-NN, beside scikit-learn."""

import numpy as np
import pytest
import torch
from support import on_ranks
from torch import nn

from dali_imagenet.distributed.world import World
from dali_imagenet.probing import linear, rows
from dali_imagenet.probing.heads import read_head, write_head
from dali_imagenet.probing.linear import Linear, fit_probe
from dali_imagenet.probing.neighbours import knn_votes
from dali_imagenet.probing.rows import Features

CPU, CLASSES = torch.device("cpu"), 5


def blobs(count, seed=0, width=24):
    """Overlapping classes, in correlated channels that are far from 0."""
    fixed, drawn = torch.Generator().manual_seed(99), torch.Generator().manual_seed(seed)
    centres, mixing = torch.randn(CLASSES, width, generator=fixed), torch.randn(width, width, generator=fixed)
    labels = torch.arange(count) % CLASSES
    values = (0.4 * centres[labels] + torch.randn(count, width, generator=drawn)) @ mixing + 20
    return Features(torch.arange(count), labels, values.half())


def top1(logits, features):
    return 100 * (logits.argmax(1) == features.labels).float().mean().item()


@pytest.mark.slow
def test_a_fit_is_scikit_learns_at_the_same_penalty(monkeypatch):
    models = pytest.importorskip("sklearn.linear_model")
    monkeypatch.setattr(rows, "CHUNK_ROWS", 700)
    monkeypatch.setattr(linear, "_SAMPLE_ROWS", 3000)
    train = blobs(3000)
    values = train.values.float()
    variances = values.var(0, correction=0)
    scaled = (values - values.mean(0)) / (variances + variances.median()).sqrt()
    scaled = (scaled / scaled.square().sum(1).mean().sqrt()).double().numpy()
    theirs = models.LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(scaled, train.labels)
    ours = fit_probe(train, CLASSES, World(), CPU, penalties=(0.1,)).linear.logits(values).softmax(1)
    assert np.abs(ours.numpy() - theirs.predict_proba(scaled)).max() < 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("max_rows_for_all_folds", [20_000, 100])
def test_the_search_is_within_a_point_of_scikit_learns(max_rows_for_all_folds, monkeypatch):
    models = pytest.importorskip("sklearn.linear_model")
    monkeypatch.setattr(linear, "_MAX_ROWS_FOR_ALL_FOLDS", max_rows_for_all_folds)
    train, val = blobs(600), blobs(4000, seed=1)
    standard = lambda own: ((own.values.double() - 20) / train.values.double().std(0)).numpy()  # noqa: E731
    theirs = models.LogisticRegressionCV(Cs=6, cv=3, max_iter=500).fit(standard(train), train.labels)
    ours = fit_probe(train, CLASSES, World(), CPU).linear.logits(val.values)
    assert top1(ours, val) > 100 * theirs.score(standard(val), val.labels) - 1


def test_held_out_logits_have_not_seen_their_rows_or_their_copies():
    noise = torch.randn(60, 200, generator=torch.Generator().manual_seed(0)).half()
    twice = Features(torch.arange(120), (torch.arange(60) % CLASSES).repeat(2), noise.repeat(2, 1))

    def held_out_top1(groups):
        probe = fit_probe(twice, CLASSES, World(), CPU, groups=groups, all_folds=True, penalties=(0.1,))
        score = top1(torch.cat([logits for _, logits in probe.held_out_logits(twice, CPU)]), twice)
        assert score == pytest.approx(probe.held_out_top1, abs=1e-3)
        return score

    assert held_out_top1(np.arange(120) % 60) < 40 and held_out_top1(None) > 70


def test_class_weights_give_a_rare_class_its_share():
    whole, val = blobs(1500), blobs(1000, seed=1)
    train = whole.select((whole.labels > 0) | (whole.ids < 75))
    weights = torch.tensor([20.0, 1, 1, 1, 1])
    shares = [
        fit_probe(train, CLASSES, World(), CPU, class_weights=own).linear.logits(val.values).argmax(1) == 0
        for own in (None, weights)
    ]
    assert shares[0].float().mean() < 0.09 < 0.12 < shares[1].float().mean()


@pytest.mark.parametrize(
    "features", [blobs(2), blobs(7), Features(*torch.arange(4).repeat(2, 1), torch.ones(4, 3))]
)
def test_too_few_rows_absent_classes_and_constant_features_give_a_finite_layer(features):
    layer = fit_probe(features, CLASSES + 1, World(), CPU).linear
    assert layer.logits(features.values).isfinite().all()
    assert layer.logits(features.values).argmax(1).max() < CLASSES


def test_knn_is_scikit_learns_with_dinos_weights(monkeypatch):
    neighbors = pytest.importorskip("sklearn.neighbors")
    monkeypatch.setattr(rows, "CHUNK_ROWS", 37)
    train, val = (Features(own.ids, own.labels, own.values - 20) for own in (blobs(200), blobs(50, seed=1)))
    theirs = neighbors.KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = theirs.fit(train.values.double(), train.labels).predict_proba(val.values.double())
    votes = knn_votes(train, val, CLASSES, World(), CPU)
    np.testing.assert_allclose(votes / votes.sum(1, keepdim=True), expected, atol=1e-4)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Linear(24, CLASSES)],
        [nn.Conv2d(24, CLASSES, 1)],
        [nn.Linear(12, CLASSES), nn.Linear(12, CLASSES)],
        [nn.Linear(24, 1)],
        [nn.Linear(24, CLASSES, bias=False)],
    ],
    ids=["linear", "convolution", "distilled", "one output", "no bias"],
)
@torch.no_grad()
def test_a_head_gives_the_probabilities_of_the_layer_that_was_written_to_it(layers):
    torch.manual_seed(0)
    values, classes = torch.randn(9, 24) + 1000 * (layers[0].bias is None), max(len(layers[0].weight), 2)
    wanted = Linear(torch.randn(classes, 24).diff(append=torch.zeros(classes, 1)) / 9, torch.randn(classes))
    wanted = wanted._replace(weight=wanted.weight - wanted.weight.mean(1, keepdim=True))
    write_head(layers, wanted, values.mean(0))
    parts = values.chunk(len(layers), dim=1)
    if isinstance(layers[0], nn.Conv2d):
        parts = [values[:, :, None, None]]
    logits = sum(layer(part).flatten(1) for layer, part in zip(layers, parts, strict=True)) / len(layers)
    logits = nn.functional.pad(logits, (classes - logits.shape[1], 0))
    torch.testing.assert_close(logits.softmax(1), wanted.logits(values).softmax(1), atol=2e-3, rtol=0)
    torch.testing.assert_close(read_head(layers).logits(values), logits, atol=2e-3, rtol=0)


def with_a_rank_that_has_no_rows():
    world, whole = World.current(), blobs(90)
    own = whole.select(whole.ids % 2 == world.rank - 1)
    return fit_probe(own, CLASSES, world, CPU).linear.logits(whole.values), knn_votes(
        own, blobs(9, seed=1), CLASSES, world, CPU
    )


@pytest.mark.integration
def test_three_ranks_give_what_one_does():
    whole = blobs(90)
    logits = fit_probe(whole, CLASSES, World(), CPU).linear.logits(whole.values)
    for own_logits, votes in on_ranks(3, with_a_rank_that_has_no_rows):
        torch.testing.assert_close(own_logits.softmax(1), logits.softmax(1), atol=0.01, rtol=0)
        torch.testing.assert_close(
            votes, knn_votes(whole, blobs(9, seed=1), CLASSES, World(), CPU), rtol=1e-3, atol=0
        )
