"""The measures and the losses of images with tags, beside scikit-learn's and timm's."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from support import on_ranks
from timm.loss import AsymmetricLossMultiLabel
from torch import nn

from dali_imagenet import Config, Trainer
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.tag_metrics import TagBatch, TagPredictions, score_tags
from dali_imagenet.engine.task import ImageTagging
from dali_imagenet.hooks.tags import TagScores
from dali_imagenet.losses import make_criterion

metrics = pytest.importorskip("sklearn.metrics")


def tied_case(images=101):
    """Few distinct logits. Class 0 has no positive image, class 1 only those, and class 2 one logit."""
    random = np.random.default_rng(0)
    truth = random.random((images, 7)) < 0.3
    truth[:, 0], truth[:, 1] = False, True
    logits = (random.normal(size=truth.shape) + 2 * truth - 1).round().astype(np.float32)
    logits[:, 2] = 1
    logits[:, 3] += 20  # float32 has one probability for all of these
    return logits, truth


def scores_of(logits, truth, thresholds=None):
    batch = TagBatch(np.arange(len(truth)), logits, np.argwhere(truth))
    return score_tags(TagPredictions.joined([batch]), thresholds)


def sklearn_figures(logits, truth):
    return {
        "map": 100 * metrics.average_precision_score(truth[:, 1:], logits[:, 1:]),
        "micro_f1": 100 * metrics.f1_score(truth, logits > 0, average="micro"),
        "macro_f1": 100 * metrics.f1_score(truth[:, 1:], logits[:, 1:] > 0, average="macro"),
    }


def test_the_means_equal_sklearns_without_the_class_that_has_no_image():
    assert scores_of(*tied_case()).figures() == pytest.approx(sklearn_figures(*tied_case()), abs=1e-10)


def test_each_class_equals_sklearns():
    logits, truth = tied_case()
    thresholds = [0.5, 0.9, 0.99, 0.5, 0.1, 0.5, 0.8]
    scores = scores_of(logits, truth, thresholds)
    expected = metrics.precision_recall_fscore_support(truth, expit(logits) > thresholds, zero_division=0)
    for own, theirs in zip((scores.precision, scores.recall, scores.f1), expected, strict=False):
        assert own[1:] == pytest.approx(100 * theirs[1:])
    ap = metrics.average_precision_score(truth[:, 1:], logits[:, 1:], average=None)
    assert scores.ap[1:] == pytest.approx(100 * ap)
    assert scores.rows()[0] == {"images": 0, "ap": None, "precision": 0, "recall": None, "f1": None}


def test_a_tuned_threshold_gives_the_best_f1():
    logits, truth = tied_case()
    tuned = scores_of(logits, truth).tuned.tolist()
    assert tuned[:3] == [0.5] * 3  # these classes have no gap to choose
    for label, f1 in list(enumerate(scores_of(logits, truth, tuned).f1))[3:]:
        precision, recall, _ = metrics.precision_recall_curve(truth[:, label], logits[:, label])
        assert f1 == pytest.approx(np.nanmax(200 * precision * recall / (precision + recall + 1e-12)))


def test_a_nan_logit_gives_no_map():
    logits, truth = tied_case()
    logits[5, 4] = np.nan
    assert np.isnan(scores_of(logits, truth).figures()["map"])


def validate_share():
    """The images are the logits. With three ranks, the last has none."""
    world, (logits, truth) = World.current(), map(torch.from_numpy, tied_case())
    model, description = nn.Linear(7, 7, bias=False), {}
    nn.init.eye_(model.weight)
    batches = torch.randperm(101, generator=torch.Generator().manual_seed(0)).split(16)
    own = batches[world.rank :: min(world.size, 2)] if world.rank < 2 else []
    loader = [(logits[ids], truth[ids].float(), ids) for ids in own]
    figures = Trainer(
        model, None, None, loader, task=ImageTagging(), hooks=[TagScores(description, {})]
    ).validate()
    return {name: figures[name] for name in ("map", "micro_f1", "macro_f1")}, description["thresholds"]


@pytest.mark.slow
def test_every_rank_gets_the_figures_and_thresholds_of_one():
    alone = validate_share()
    assert alone[0] == pytest.approx(sklearn_figures(*tied_case()), abs=1e-10)
    assert on_ranks(3, validate_share) == [alone] * 3


def test_the_asymmetric_loss_and_its_gradient_equal_timms():
    torch.manual_seed(0)
    logits, targets = (4 * torch.randn(16, 9)).requires_grad_(), (torch.rand(16, 9) < 0.3).float()
    ours = make_criterion(Config(loss="asymmetric"))(logits, targets)
    theirs = AsymmetricLossMultiLabel()(logits, targets)
    scale = 1 if hasattr(AsymmetricLossMultiLabel(), "reduction") else len(logits)  # it used to be a sum
    torch.testing.assert_close(ours * scale, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours * scale, theirs)))


def test_the_asymmetric_loss_is_finite_at_any_logit():
    logits = torch.tensor([[-200.0, 200.0, -200.0, 200.0]], requires_grad=True)
    loss = make_criterion(Config(loss="asymmetric"))(logits, torch.tensor([[0, 0, 1, 1.0]]))
    assert loss.isfinite() and torch.autograd.grad(loss, logits)[0].isfinite().all()
