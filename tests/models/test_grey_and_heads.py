"""Models with one input channel, and heads that gain classes."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from hub_models import our_logits, save_timm, timms_logits
from support import command, saved, tiny_flags
from torch import nn

from dali_imagenet import load_model
from dali_imagenet.checkpoint.schema import Checkpoint
from dali_imagenet.models import create_model
from dali_imagenet.models.registry import find_architecture
from dali_imagenet.models.weights import load_weights


def test_a_grey_model_sees_colour_images_as_pillow_greys_them(data):
    save_timm("net", in_chans=1)
    paths = sorted(data.glob("val/*/0.jpg"))
    expected = timms_logits("local-dir:net", paths, "L")
    torch.testing.assert_close(our_logits(load_model("net"), paths), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("arch", ["timm:test_resnet", "resnet20"])
def test_bare_grey_weights_need_no_flag(arch):
    if arch == "resnet20":
        model = create_model(arch, 3)
        stem = next(name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
        model.set_submodule(stem, nn.Conv2d(1, 16, 3, padding=1, bias=False))
    else:
        model = timm.create_model("test_resnet", in_chans=1, num_classes=3)
    torch.save(model.eval().state_dict(), "w.pth")
    grey, loaded = torch.randn(2, 1, 32, 32), load_model("w.pth", arch=arch)
    torch.testing.assert_close(loaded.model(grey.expand(-1, 3, -1, -1)), model(grey))


def test_colour_weights_answer_a_grey_image_alike_in_a_grey_model():
    colour, grey = create_model("resnet20", 3).eval(), torch.randn(2, 1, 32, 32)
    model = find_architecture("resnet20").with_keywords({"in_chans": 1}).build(3, 32).eval()
    load_weights(model, Checkpoint("colour", colour.state_dict()), "resnet20", 3, may_replace_head=False)
    torch.testing.assert_close(model(grey), colour(grey.expand(-1, 3, -1, -1)), atol=1e-3, rtol=1e-4)


def test_a_factorys_model_of_one_channel_takes_colour_images():
    Path("mine.py").write_text(
        "from torch import nn\ndef net(num_classes): return nn.Conv2d(1, num_classes, 4)"
    )
    model, grey = create_model("mine.py:net", 3), torch.randn(2, 1, 4, 4)
    torch.testing.assert_close(model(grey.expand(-1, 3, -1, -1)), model(grey))


def test_a_grey_model_trains(data):
    flags = ["-a", "timm:test_resnet", "--model-kwargs", "in_chans=1", "--epochs", 1, "--loader", "torch"]
    assert command(*tiny_flags(data, "run", *flags)) == 0
    assert saved("run")["state_dict"]["conv1.0.weight"].shape[1] == 1


def test_new_classes_keep_the_rows_of_the_known_ones(data):
    assert command(*tiny_flags(data, "old", "--epochs", 1, "--loader", "torch")) == 0
    shutil.copytree(data, "more")
    for split in ("train", "val"):
        shutil.move(f"more/{split}/green", f"more/{split}/amber")
    flags = ["--weights", "old", "--epochs", 1, "--lr", 1e-12, "--loader", "torch"]
    assert command(*tiny_flags("more", "new", *flags)) == 0
    old, new = (saved(run)["state_dict"]["6.weight"] for run in ("old", "new"))
    torch.testing.assert_close(new[1:], old[[0, 2]])  # blue and red
    assert not torch.allclose(new[0], old[1])
