"""--probe-head, --freeze-bn and --max-step-change, which make the `finetune` recipe safe."""

import copy
import gzip
import json
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import (
    assert_same_training,
    command,
    metrics,
    saved,
    signalled,
    tiny,
    tiny_flags,
    train_on_ranks,
    write_split,
)
from torch import nn

from dali_imagenet.assembly.trained_model import load_trained
from dali_imagenet.checkpoint.hub import UnavailableError
from dali_imagenet.cli.main import main
from dali_imagenet.models import register_model
from dali_imagenet.probing.trial_step import limit_learning_rate
from dali_imagenet.training import finetuning

FASHION = Path("/usr/share/datasets/fashion-mnist")
EARLIER_RECIPE = {"optimizer": "adamw", "lr": 0.001, "head_lr_scale": 10, "no_decay": "norms-and-biases"}


@pytest.fixture
def recipe():
    """The recipe's flags for a backbone whose BatchNorm has statistics that are not the data's."""
    torch.manual_seed(0)
    model = tiny(7)
    nn.init.normal_(model[1].running_mean)
    torch.save(model.state_dict(), "start.pth")
    return ["--recipe", "finetune", "--weights", "start.pth", "--precision", "fp32", "--loader", "torch"]


def probed(*arguments):
    assert main(["probe", *map(str, arguments), "--precision", "fp32", "--loader", "torch"]) == 0
    return json.loads(Path("results.json").read_text())["linear"]["top1"]


def test_a_run_that_takes_no_steps_is_the_probe(recipe):
    for split, seed in (("train", 0), ("val", 1)):  # two classes are alike, so the score is not 100
        write_split(Path("set", split), {"blue": 16, "navy": 16, "red": 16}, seed)
    assert command(*tiny_flags("set", "run", *recipe, "--lr", 0, "-t")) == 0
    assert metrics("run")[0]["val_top1"] == pytest.approx(
        probed("start.pth", "set", "-a", "tiny", "--crop-size", 16)
    )
    assert 50 < metrics("run")[0]["val_top1"] < 100


def test_batch_norm_keeps_its_statistics_and_its_weights_learn(data, recipe):
    assert command(*tiny_flags(data, "run", *recipe, "--freeze-epochs", 1)) == 0
    start, end = torch.load("start.pth"), saved("run")["state_dict"]
    assert end["1.running_mean"].equal(start["1.running_mean"])
    assert not end["1.weight"].equal(start["1.weight"])


@pytest.mark.parametrize("scale", [1, 0.01])
def test_the_trial_step_finds_the_rate_of_the_wanted_change_and_leaves_the_weights(scale):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.LayerNorm(32, 1e-12), nn.Linear(32, 4))
    model[0].weight.data *= scale  # the same function, but far more sensitive
    images, labels, start = torch.randn(32, 16), torch.arange(32) // 8, copy.deepcopy(model)
    lr = limit_learning_rate(model, torch.optim.Adam(model.parameters()), images, labels, 1.0, 0.1, 5)
    torch.testing.assert_close(model.state_dict(), start.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())

    nn.functional.cross_entropy(model(images[::2]), labels[::2], label_smoothing=0.1).backward()
    torch.optim.Adam(model.parameters(), lr).step()
    before, after = (own(images[1::2]) - own(images[1::2]).mean(1, keepdim=True) for own in (start, model))
    assert ((after - before).norm() / (before - before.mean(0)).norm()).item() == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize(
    ("images", "flags", "limit"), [(8, [], 0.15 / 4), (40, [], 0.15), (8, ["--no-probe-head"], 0.15)]
)
def test_few_images_of_each_class_keep_the_steps_closer_to_the_probe(recipe, images, flags, limit):
    write_split(Path("set/train"), {"blue": images - 2, "red": images + 2})
    write_split(Path("set/val"), {"blue": 2, "red": 2}, seed=1)
    with mock.patch.object(finetuning, "limit_learning_rate", wraps=limit_learning_rate) as trial:
        assert command(*tiny_flags("set", "run", *recipe, *flags, "-t")) == 0
    assert trial.call_args.args[5] == pytest.approx(limit)


def test_a_given_rate_is_used_as_it_is(data, recipe):
    assert command(*tiny_flags(data, "run", *recipe, "--lr", 0.5, "-t")) == 0
    assert saved("run")["settings"]["lr"] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("is_typed_again", [False, True])
def test_it_resumes_exactly_with_the_rate_that_it_chose(data, recipe, is_typed_again):
    flags = [*recipe, "--global-batch-size", 16, "--lr", 0.5, "--max-step-change", 0.1]
    assert command(*tiny_flags(data, "whole", *flags)) == 0
    assert signalled(signal.SIGTERM, 2, *tiny_flags(data, "broken", *flags)) == 143
    again = tiny_flags(data, "broken", *flags, "--resume", "auto")
    assert command(*(again if is_typed_again else ["--resume", "broken", "--loader", "torch"])) == 0
    assert_same_training("whole", "broken")
    assert saved("broken")["settings"]["lr"] < 0.1


@pytest.mark.slow
def test_a_run_and_a_config_from_before_these_settings_do_not_get_them(data, recipe):
    earlier = [f"--{name.replace('_', '-')}={value}" for name, value in EARLIER_RECIPE.items()]
    flags = [*recipe, *earlier, "--no-probe-head", "--no-freeze-bn"]
    assert command(*tiny_flags(data, "whole", *flags)) == command(*tiny_flags(data, "old", *flags, "-t")) == 0
    checkpoint, settings = saved("old"), yaml.safe_load(Path("whole/config.yaml").read_text())
    for name in ("probe_head", "freeze_bn", "max_step_change"):
        del checkpoint["settings"][name], settings[name]
    torch.save(checkpoint, "old/checkpoint.pth.tar")
    Path("old.yaml").write_text(yaml.safe_dump(settings))
    assert command(*tiny_flags(data, "old", *recipe, "--resume", "auto")) == 0
    assert command("--config", "old.yaml", "-c", "again") == 0
    assert_same_training("whole", "old")
    assert_same_training("whole", "again")


def test_a_head_that_knows_the_classes_is_built_on(data, recipe, capsys):
    assert command(*tiny_flags(data, "first", *recipe, "-t")) == 0
    write_split(Path("few/train"), {"blue": 1, "green": 1, "red": 1}, seed=3)
    Path("few/val").symlink_to(data / "val")
    assert command(*tiny_flags("few", "second", *recipe, "--weights", "first", "-t")) == 0
    assert "builds on its loaded rows" in capsys.readouterr().out
    assert metrics("second")[0]["val_top1"] >= metrics("first")[0]["val_top1"] > 90


def test_one_output_starts_from_the_probe_too(recipe):
    write_split(Path("photos"), {"blue": 10, "red": 10})
    flags = [*recipe, "--train-class-num", 1, "--val-split", 0.3, "-t"]
    assert command(*tiny_flags("photos", "run", *flags)) == 0 and metrics("run")[0]["val_top1"] == 100


def test_random_weights_are_trained_without_this_care(data):
    flags = ["--recipe", "finetune", "--no-pretrained", "-a", "resnet20", "--precision", "fp32", "-t"]
    assert command(*tiny_flags(data, "run", *flags, "--loader", "torch")) == 0
    assert not saved("run")["settings"]["freeze_bn"] and saved("run")["settings"]["lr"] == 0.005


@register_model
def fixed_width(num_classes):
    return tiny(9)


@pytest.mark.slow
def test_a_model_without_a_head_is_refused_with_flags_that_work(data, capsys):
    flags = tiny_flags(data, "run", "--recipe", "finetune", "--no-pretrained", "-a", "fixed_width", "-t")
    assert command(*flags) == 2 and "Give --no-probe-head" in capsys.readouterr().err
    assert command(*flags, "--no-probe-head") == 2 and "such as --lr 0.001" in capsys.readouterr().err
    assert command(*flags, "--no-probe-head", "--lr", 0.001) == 0


@register_model
def tiny_without_dropout(num_classes):
    model = tiny(num_classes)
    model[2] = nn.Identity()
    return model


@pytest.mark.integration
def test_two_ranks_fine_tune_as_one_does(data, recipe):
    flags = [*recipe, "-a", "tiny_without_dropout", "--lr", 0.5, "--max-step-change", 0.1]
    assert command(*tiny_flags(data, "one", *flags)) == 0
    train_on_ranks(2, *tiny_flags(data, "two", *flags), function=command_of_this_file)
    assert saved("two")["settings"]["lr"] == saved("one")["settings"]["lr"] < 0.1
    torch.testing.assert_close(saved("two")["state_dict"], saved("one")["state_dict"], rtol=0.01, atol=0.01)


def command_of_this_file(*arguments):
    """A rank that runs it has imported this file, and so knows its models."""
    return command(*arguments)


@pytest.fixture
def dinov2():
    model = "hf-hub:facebook/dinov2-small"
    try:
        load_trained(model, {}, needs_head=False)
    except UnavailableError as error:
        (pytest.fail if os.environ.get("REQUIRE_HUB_MODELS") else pytest.skip)(str(error))
    return model


@pytest.mark.slow
def test_a_few_photographs_of_each_class_leave_dinov2_as_good_as_its_probe(real_images, dinov2):
    """The loss tells on so few validation images, where the accuracy is noise."""
    flags = ["-d", real_images / "mini", "--recipe", "finetune", "-a", dinov2, "--crop-size", 84]
    flags += ["--precision", "fp32", "--loader", "torch", "--val-every", 3]
    assert command(*flags, "-c", "probe", "--epochs", 1, "--lr", 0) == 0
    assert command(*flags, "-c", "run", "--epochs", 3) == 0
    assert metrics("run")[-1]["val_loss"] < 1.1 * metrics("probe")[-1]["val_loss"]


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_recipe_keeps_up_with_the_probe_of_dinov2(dinov2):
    """At a fixed learning rate of 0.001, this backbone falls to chance."""
    pictures, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"t10k-{name}-ubyte.gz").read_bytes())[skip:], np.uint8)
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    for label in (0, 1, 7, 8):
        for number, pixels in enumerate(pictures.reshape(-1, 28, 28)[labels == label][:64]):
            path = Path("set", "train" if number < 24 else "val", f"class{label}", f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    frozen = probed(dinov2, "set", "--crop-size", 28)
    flags = ["--crop-size", 28, "--epochs", 3, "--val-every", 3, "--precision", "fp32", "--loader", "torch"]
    assert command("-d", "set", "-c", "run", "--recipe", "finetune", "-a", dinov2, *flags) == 0
    assert metrics("run")[-1]["val_top1"] >= frozen - 3 and frozen > 70
