"""Synchronized BatchNorm, against plain BatchNorm on the whole batch."""

import pytest
import timm
import torch
from support import (
    command,
    on_ranks,
    saved,
    tiny_flags,
    train_on_ranks,
)
from torch import nn

from dali_imagenet.distributed.sync_bn import with_sync_batch_norm


def _normed(synced):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), timm.layers.BatchNormAct2d(4), nn.BatchNorm2d(4))
    images, weights = torch.randn(8, 3, 5, 5), torch.randn(8, 4, 5, 5)
    share = [slice(0, 3), slice(3, 8)][torch.distributed.get_rank()] if synced else slice(None)
    model = with_sync_batch_norm(model) if synced else model
    (model(images[share]) * weights[share]).sum().backward()
    return [parameter.grad for parameter in model.parameters()], dict(model.state_dict())


@pytest.mark.slow
def test_sync_bn_on_uneven_shares_is_batch_norm_on_the_whole(data):
    (first, state), (second, _) = on_ranks(2, _normed, True)
    gradients, expected = _normed(False)
    torch.testing.assert_close(
        [a + b for a, b in zip(first, second, strict=True)], gradients, atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(state, expected)
    settings = [
        "-a",
        "resnet20",
        "--sync-bn",
        "--global-batch-size",
        48,
        "-b",
        48,
        "--epochs",
        1,
        "--ema-decay",
        0.5,
    ]
    train_on_ranks(2, *tiny_flags(data, "two", *settings))
    assert command(*tiny_flags(data, "one", *settings)) == 0
    torch.testing.assert_close(saved("two")["state_dict"], saved("one")["state_dict"], atol=2e-3, rtol=0)
