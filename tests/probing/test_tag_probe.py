"""The linear probe and k-NN on images with tags."""

import json
from pathlib import Path

import pytest
import torch
from colour_tags import write_tagged_dataset
from support import tiny

from dali_imagenet.cli.main import main
from dali_imagenet.probing.likelihoods import loss_derivatives


def test_the_derivatives_for_tags_are_autograds():
    torch.manual_seed(0)
    logits, tags = torch.randn(5, 2, 4, requires_grad=True), torch.rand(5, 4) < 0.4
    losses, errors, curvatures = loss_derivatives(logits.detach(), tags)
    expected = -torch.distributions.Bernoulli(logits=logits).log_prob(tags[:, None].float()).sum(2)
    (gradient,) = torch.autograd.grad(expected.sum(), logits, create_graph=True)
    (second,) = torch.autograd.grad(gradient.sum(), logits)
    torch.testing.assert_close((losses, errors, curvatures), (expected, gradient, second.sum(2)))


@pytest.mark.slow
def test_probe_gives_the_map_of_both_methods(capsys):
    torch.manual_seed(0)
    torch.save(tiny(7).state_dict(), "start.pth")
    write_tagged_dataset("data")
    flags = "-a tiny --crop-size 16 --loader torch --multi-label"
    assert main(["probe", "start.pth", "data", *flags.split()]) == 0
    results = json.loads(Path("results.json").read_text())
    assert results["linear"]["map"] > 80 and results["knn"]["map"] > 70
    assert "linear mAP" in capsys.readouterr().out
