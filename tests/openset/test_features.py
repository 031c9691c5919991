"""SCALE and RMDS++, against their papers' formulas in NumPy."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import command, concatenated, csv_rows, tiny_flags
from torch import nn

from dali_imagenet import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.task import logits_of
from dali_imagenet.models import create_model, register_model
from dali_imagenet.models.features import FeatureReader
from dali_imagenet.models.registry import find_architecture
from dali_imagenet.openset import fit
from dali_imagenet.openset.features import Features, ScaleReader
from dali_imagenet.openset.mahalanobis import Moments
from dali_imagenet.pipelines import val_loader


def papers_factors(features):
    kept = features.shape[1] - int(np.round(features.shape[1] * 0.85))
    return np.exp(features.sum(1) / np.sort(features, 1)[:, -kept:].sum(1))


def papers_scale(features, weight, bias):
    return np.logaddexp.reduce((features * papers_factors(features)[:, None]) @ weight.T + bias, axis=1)


def papers_rmds(train, labels, test):
    train, test = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in (train, test))
    means = {label: train[labels == label].mean(0) for label in set(labels.tolist())}

    def distances(mean, centered):
        precision = np.linalg.pinv(centered.T @ centered / len(centered), 1e-11, hermitian=True)
        return np.einsum("ni,ij,nj->n", test - mean, precision, test - mean)

    within = train - np.array([means[label] for label in labels.tolist()])
    background = distances(train.mean(0), train - train.mean(0))
    return -np.min([distances(mean, within) - background for mean in means.values()], axis=0)


def fitted(features, labels, images=0):
    fitter = fit.Fitter(Config(), 6, io.BytesIO())
    fitter.expect_features(Moments(6, features.shape[1]), io.BytesIO())
    for ids in torch.arange(len(labels)).split(70):
        own = Features(features[ids], ids.double())
        fitter.add(features[ids, :6], labels[ids], own, fit.is_in_sample(ids, images))
    return fitter.finish("abcdef", "", World())


def clusters(count, seed=0):
    """The sixth class has no image, and the last feature is dead."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (count,), generator=random)
    features = (torch.randn(count, 24, generator=random) + 3 * torch.eye(24)[labels] + 1).relu()
    return features * (torch.arange(24) < 23), labels


@pytest.mark.parametrize("count", [1500, 20])
def test_rmds_is_its_formula_also_with_a_singular_covariance(count):
    (train, labels), test = clusters(count), clusters(100, seed=1)[0] + torch.arange(100)[:, None] / 20
    model = fitted(train, labels)
    decisions = model.predict(test[:, :6], Features(test, test[:, 0]))["rmds++"]
    train, labels, test = train.double().numpy(), labels.numpy(), test.double().numpy()
    expected = papers_rmds(train, labels, test)
    np.testing.assert_allclose(decisions.score, expected, rtol=1e-6, atol=1e-6)
    is_rejected = expected < np.quantile(papers_rmds(train, labels, train), 0.05)
    assert (decisions.prediction == 6).tolist() == is_rejected.tolist() and is_rejected.any()
    assert ("rmds++" in model.unreliable) == (count == 20)


def test_cutoffs_come_from_a_sample_of_bounded_size_and_the_fit_from_every_image(monkeypatch):
    features, labels = clusters(3000)
    whole = fitted(features, labels)
    monkeypatch.setattr(fit, "SAMPLE_SIZE", 200)
    assert [int(fit.is_in_sample(torch.arange(n), n).sum()) for n in (150, 201, 10**6)] == [150, 200, 200]
    sampled = fitted(features, labels, images=3000)
    assert sampled.cutoffs["scale"] == pytest.approx(np.quantile(np.arange(0, 3000, 15), 0.05))
    torch.testing.assert_close(sampled.mahalanobis, whole.mahalanobis)


def test_negative_features_make_scale_unreliable():
    features, labels = clusters(300)
    assert "scale" not in fitted(features, labels).unreliable
    assert "negative" in fitted(features - 1, labels).unreliable["scale"]


@pytest.mark.parametrize(
    ("arch", "size", "heads"),
    [
        ("resnet20", 32, ["classifier"]),
        ("old_resnet18", 32, None),
        ("squeezenet1_1", 64, ["classifier.1"]),  # a convolution at each position, and then a ReLU
        pytest.param("inception_v3", 96, ["fc"], marks=pytest.mark.slow),  # not the auxiliary head
        pytest.param("timm:test_vit", 64, ["head"], marks=pytest.mark.slow),
        pytest.param(
            "timm:deit_tiny_distilled_patch16_224", 32, ["head", "head_dist"], marks=pytest.mark.slow
        ),
    ],
)
@torch.no_grad()
def test_scale_multiplies_what_enters_the_classifier_of_any_model(arch, size, heads):
    torch.manual_seed(0)
    model, images = create_model(arch, 8, image_size=size).eval(), torch.randn(3, 3, size, size)
    reader = ScaleReader(FeatureReader(model, find_architecture(arch).head_keys(size), size))
    logits, features = reader(model, images, flip_average=True)

    def averaged():
        return (logits_of(model(images)) + logits_of(model(images.flip(3)))) / 2

    torch.testing.assert_close(logits, averaged())
    layers = list(map(model.get_submodule, heads)) if heads else list(model.modules())[-1:]
    assert features.values.shape == (3, sum(layer.weight.shape[1] for layer in layers))
    factors = torch.from_numpy(papers_factors(features.values.numpy()))
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].movedim(0, -1) * factors).movedim(-1, 0))
    torch.testing.assert_close(features.scale_score.float(), averaged().logsumexp(1), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_commands_scores_are_the_formulas_on_the_models_features(data):
    assert command(*tiny_flags(data, "run", "--train-class-num", 2, "--loader", "torch")) == 0
    assert command("-e", "--openset", "--resume", "run", "--predictions", "p.csv", "--loader", "torch") == 0
    model = create_model("tiny", weights="run/model_best.pth.tar").eval().requires_grad_(False)
    (train, labels, _), (test, _, _) = (
        concatenated(val_loader(data / split, 8, 16, 18, backend="torch")) for split in ("train", "val")
    )
    train, test = (model[:-1](images).double().numpy() for images in (train[labels < 2], test))
    expected = {
        "scale": papers_scale(test, model[-1].weight.numpy(), model[-1].bias.numpy()),
        "rmds++": papers_rmds(train, labels[labels < 2].numpy(), test),
    }
    for method, scores in expected.items():
        own = [float(row[f"{method}_score"]) for row in csv_rows("p.csv")]
        np.testing.assert_allclose(own, scores, rtol=2e-3, atol=2e-3)


@register_model
class Prototypes(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(num_classes, 3))

    def forward(self, images):
        return images.mean((2, 3)) @ self.prototypes.T


@pytest.mark.slow
def test_a_model_with_no_classifier_layer_gets_the_other_methods(data, capsys):
    assert command(*tiny_flags(data, "run", "-a", "Prototypes", "--train-class-num", 2)) == 0
    assert command("-e", "--openset", "--resume", "run") == 0
    assert "scale is not scored: the model calls no classifier layer" in capsys.readouterr().out
    results = json.loads(Path("run/openset.json").read_text())
    assert [results[name]["auroc"] is None for name in ("energy", "scale", "rmds++")] == [False, True, True]
