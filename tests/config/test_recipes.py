"""The built-in recipes: their listing, their values and their precedence."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
import yaml
from support import command, metrics, saved, tiny_flags, train_on_ranks
from torchvision.models import ResNet50_Weights

from dali_imagenet import Config, run
from dali_imagenet.cli.main import main
from dali_imagenet.config.recipe_files import RECIPES


def settings_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_the_listing_states_source_and_result_and_a_printed_recipe_is_a_config(capsys, data):
    assert main(["recipes"]) == 0
    *entries, _ = capsys.readouterr().out.split("\n\n")
    assert [entry.split()[0] for entry in entries] == list(RECIPES) and len(RECIPES) == 22
    for entry in entries:
        assert "Source:" in entry and ("Reproduced: not" in entry or "Published: nothing" in entry)
    assert main(["recipes", "mnist"]) == 0
    Path("own.yaml").write_text(capsys.readouterr().out)
    assert command(*tiny_flags(data, "run", "--config", "own.yaml", "--epochs", 1)) == 0
    assert settings_of("run")["schedule"] == "one-cycle"
    assert main(["recipes", "torchvision_v2"]) == command("--recipe", "torchvision_v2") == 2
    assert capsys.readouterr().err.count("Did you mean torchvision-v2") == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECIPES if Config(recipe=name).modality == "image"])
@pytest.mark.integration
def test_every_recipe_trains_its_own_model_at_its_own_sizes_on_photographs(name, real_images):
    for split, count in (("train", 4), ("val", 1)):
        for folder in sorted((real_images / "mini" / split).iterdir())[:2]:
            Path("data", split, folder.name).mkdir(parents=True)
            for image in sorted(folder.iterdir())[:count]:
                Path("data", split, folder.name, image.name).symlink_to(image)
    assert command("-d", "data", "-c", "run", "--recipe", name, "--epochs", 2, "--global-batch-size", 4) == 0
    assert saved("run")["step"] == 4 and saved("run")["arch"] == Config(recipe=name).arch
    assert all(math.isfinite(record["train_loss"]) for record in metrics("run"))


def test_results_and_sizes_are_those_that_torchvision_and_timm_record():
    for version in ("v1", "v2"):
        weights, recipe = ResNet50_Weights[f"IMAGENET1K_{version.upper()}"], f"torchvision-{version}"
        assert f"{weights.meta['_metrics']['ImageNet-1K']['acc@1']:.1f}%" in RECIPES[recipe].read_text()
        assert [Config(recipe=recipe).val_size or 256] == weights.transforms().resize_size
    a3, published = Config(recipe="timm-a3"), timm.get_pretrained_cfg("resnet50.a3_in1k")
    assert (a3.crop_size, a3.val_crop_size) == (published.input_size[-1], published.test_input_size[-1])
    assert (a3.val_size, a3.interpolation) == (int(224 / published.crop_pct), published.interpolation)


def test_a_recipe_is_overridden_by_the_file_the_checkpoint_and_the_flags(data):
    Path("own.yaml").write_text("recipe: cifar10\nmomentum: 5e-1\nweight_decay: 0.3\nlr_milestones: [1]\n")
    assert command(*tiny_flags(data, "run", "--config", "own.yaml", "--wd", 0.01)) == 0
    names = ("recipe", "crop_padding", "momentum", "weight_decay", "crop_size", "val_size", "lr_milestones")
    assert [settings_of("run")[name] for name in names] == ["cifar10", 4, 0.5, 0.01, 16, 18, [1]]
    assert command("--recipe", "cifar10", "--resume", "run", "--epochs", 3) == 0
    assert settings_of("run")["momentum"] == 0.5
    assert command("--config", "run/config.yaml", "-c", "again") == 0
    assert Path("again/log.txt").read_text() == Path("run/log.txt").read_text()


def test_from_python_a_default_value_overrides_the_recipe_too(data):
    config = Config(recipe="torchvision-v2", epochs=100, mixup=0, lr=0.1)
    assert (config.epochs, config.mixup, config.cutmix, config.lr_batch_size) == (100, 0, 1, None)
    assert replace(config, seed=1).cutmix == 1 and Config(dataset="mnist").flip is False
    run(replace(config, data=data, checkpoint="run", arch="tiny", epochs=1, crop_size=16))
    names = ("mixup", "cutmix", "lr_batch_size", "val_crop_size")
    assert [settings_of("run")[name] for name in names] == [0, 1, None, 224]


@pytest.mark.slow
def test_with_more_ranks_the_batch_is_held_or_the_learning_rate_scaled_and_both_are_printed(data, capfd):
    flags = tiny_flags(data, "run", "--epochs", 1, "--warmup-epochs", 0)
    for ranks in (1, 3):
        train_on_ranks(ranks, *flags, "--recipe", "large-batch", "--no-zero-init-residual")
        assert metrics("run")[0]["lr"] == pytest.approx(0.1 * 8 * ranks / 256)
        train_on_ranks(ranks, *flags, "--recipe", "cifar10", "--global-batch-size", 16)
        assert (saved("run")["global_batch"], metrics("run")[0]["lr"]) == (16, 0.0125)
    assert command(*flags, "--recipe", "cifar10", "--global-batch-size", 16) == 0
    assert "rate of 0.0125, scaled from 0.1 for a batch of 128" in capfd.readouterr().out
    assert command(*flags, "--recipe", "timm-a3") == 0
    assert "rate is meant for a global batch of 2048" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deit-s", "deit-s-fast", "vit-s16", "convnext-t", "mosaic-mild"])
def test_a_recipe_scaled_down_by_flags_leaves_its_warm_up(name, data, caplog):
    flags = ["--epochs", 1, "--crop-size", 32, "--global-batch-size", 16, "--precision", "fp32"]
    assert command("-d", data, "-c", "run", "--recipe", name, *flags) == 0
    assert metrics("run")[0]["lr"] > 1e-5 and "within its" not in caplog.text


def test_torchvisions_ema_is_rescaled_as_its_script_does_and_a_run_keeps_it(data):
    flags = tiny_flags(
        data, "run", "--recipe", "torchvision-v2", "--epochs", 7, "--global-batch-size", 16, "-t"
    )
    for more in ([], ["--resume", "run", "--epochs", 9]):
        assert command(*flags, *more) == 0
        assert 1 - settings_of("run")["ema_decay"] == pytest.approx(2e-5 * 16 * 32 / 7, rel=1e-3)
    assert command(*flags, "--ema-decay", 0.5) == 0 and settings_of("run")["ema_decay"] == 0.5


def test_a_resumed_run_takes_nothing_from_a_recipe_that_has_changed(data):
    assert command(*tiny_flags(data, "run", "--recipe", "deit-s", "--drop-path", 0, "-t")) == 0
    content = saved("run")
    del content["settings"]["erase_mode"], content["settings"]["drop_path"]  # as before they existed
    content["settings"]["mixup"] = 0.3
    torch.save(content, "run/checkpoint.pth.tar")
    assert command("--resume", "run") == 0
    assert [settings_of("run")[name] for name in ("erase_mode", "drop_path", "mixup")] == ["zero", None, 0.3]
