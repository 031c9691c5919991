"""Training on images with tags."""

import signal
from pathlib import Path

import pytest
import torch
from colour_tags import TAG_FLAGS, TAGS, write_tagged, write_tagged_dataset
from support import (
    assert_same_training,
    command,
    csv_rows,
    evaluated,
    metrics,
    saved,
    signalled,
    tiny,
    tiny_flags,
    train_on_ranks,
)

from dali_imagenet import Config, load_model, run
from dali_imagenet.cli.main import main
from dali_imagenet.run_dir.logs import read_history

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return write_tagged_dataset(tmp_path_factory.mktemp("tagged"))


def flags(data, folder, *more):
    return tiny_flags(data, folder, *TAG_FLAGS, *more)


def test_a_run_learns_tags_with_bce_and_is_ranked_by_map(tagged, backend, capsys):
    assert command(*flags(tagged, "run", "--loader", backend, "--epochs", 3)) == 0
    history, output = metrics("run"), capsys.readouterr().out
    best = max(history, key=lambda record: record["val_map"])
    assert best["val_map"] > 75 and f"##mAP {history[-1]['val_map']:.6f}" in output
    assert "top-1" not in output.lower()
    assert saved("run")["settings"]["loss"] == "bce"
    assert saved("run", "model_best.pth.tar")["epoch"] == best["epoch"]
    assert read_history(Path("run/log.txt"))[0]["val_map"] == pytest.approx(history[0]["val_map"])
    rows = csv_rows("run/model_final.csv")
    assert sum(float(row["ap"]) for row in rows) / 3 == pytest.approx(best["val_map"])


@slow
@pytest.mark.parametrize(("step", "phase"), [(8, "train"), (12, "val")])
def test_a_stopped_run_resumes_to_the_same_weights_and_thresholds(tagged, step, phase):
    more = ["--mixup", 0.4, "--cutmix", 1, "--ema-decay", 0.7, "--loss", "asymmetric", "--resume", "auto"]
    assert command(*flags(tagged, "whole", *more)) == 0
    assert signalled(signal.SIGTERM, step, *flags(tagged, "cut", *more), phase_name=phase) == 143
    assert command(*flags(tagged, "cut", *more)) == 0
    assert_same_training("whole", "cut")
    for name in ("model_final.json", "model_final_ema.json", "model_final.csv"):
        assert Path("cut", name).read_text() == Path("whole", name).read_text()


@slow
def test_the_ema_weights_have_thresholds_of_their_own(tagged):
    assert command(*flags(tagged, "run", "--ema-decay", 0.9)) == 0
    last = saved("run")
    assert last["thresholds"] != last["thresholds_ema"]
    assert load_model("run/checkpoint.pth.tar").thresholds == last["thresholds"]
    assert load_model("run/checkpoint.pth.tar", use_ema=True).thresholds == last["thresholds_ema"]
    assert load_model("run/model_final_ema.pth").thresholds == last["thresholds_ema"]
    assert load_model("run/model_final.pth").thresholds == load_model("run").thresholds


@slow
def test_two_ranks_validate_as_one_evaluates(tagged):
    train_on_ranks(2, *flags(tagged, "run", "--epochs", 1))
    (entry,) = evaluated("run", tagged / "val.csv", "--loader", "torch")["sets"].values()
    for name in ("map", "micro_f1", "macro_f1", "loss", "samples"):
        assert metrics("run")[0][f"val_{name}"] == pytest.approx(entry[name])


@slow
def test_the_finetune_recipe_starts_from_a_probe_of_the_tags(tagged):
    torch.manual_seed(0)
    torch.save(tiny(7).state_dict(), "start.pth")
    settings = {"data": tagged, "arch": "tiny", "weights": "start.pth", "crop_size": 16, "loader": "torch"}
    results = run(Config(recipe="finetune", multi_label=True, epochs=1, checkpoint="run", **settings))
    assert results["map"] > 80 and results["micro_f1"] > 65


@slow
def test_a_class_without_validation_images_is_named_and_left_out(capsys):
    write_tagged("data", "train", 16, 0)
    write_tagged("data", "val", 9, 1, TAGS[:2])
    assert command(*flags("data", "run", "--epochs", 1)) == 0
    assert "left out of mAP and macro F1: red" in capsys.readouterr().out
    *scored, empty = csv_rows("run/model_final.csv")
    assert empty["ap"] == ""
    assert metrics("run")[0]["val_map"] == pytest.approx(sum(float(row["ap"]) for row in scored) / 2)


@slow
@pytest.mark.parametrize(
    "given",
    [
        "--loss cross-entropy",
        "--class-balance loss",
        "--class-balance sample",
        "--teacher resnet18",
        "--best-metric top1",
        "--train-class-num 5",
        "--synthetic",
    ],
)
def test_a_setting_without_meaning_is_refused_by_name(tagged, given, capsys):
    assert command(*flags(tagged, "run", *given.split())) == 2
    error = capsys.readouterr().err.lower()
    assert given.split()[0].removeprefix("--") in error
    assert not Path("run/checkpoint.pth.tar").exists()


@slow
def test_compare_goes_by_map(tagged, capsys):
    for loss in ("bce", "asymmetric"):
        assert command(*flags(tagged, loss, "--loss", loss, "--epochs", 1)) == 0
    assert main(["compare", "bce", "asymmetric", "--table", "table.csv"]) == 0
    assert "best mAP" in capsys.readouterr().out
    assert float(csv_rows("table.csv")[0]["best_mean"]) == pytest.approx(metrics("bce")[0]["val_map"])
