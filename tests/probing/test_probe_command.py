"""`dali-imagenet probe`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import command, command_on_ranks, csv_rows, tiny, tiny_flags, write_split

from dali_imagenet.cli.main import main
from dali_imagenet.models import create_model

SMALL = ["-a", "resnet20", "--crop-size", 16, "--precision", "fp32", "--loader", "torch"]


def probe(*arguments):
    return main(["probe", *map(str, arguments)])


def results(folder="."):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Random weights with no head. Their features tell the colours apart."""
    torch.manual_seed(0)
    weights = create_model("resnet20", 3).state_dict()
    path = tmp_path_factory.mktemp("weights") / "backbone.pth"
    torch.save({key: value for key, value in weights.items() if value.shape[:1] != (3,)}, path)
    return path


def test_models_are_ranked_and_the_best_is_at_the_top(data, backbone, capsys):
    torch.save({key: value * 0 for key, value in torch.load(backbone).items()}, "blind.pth")
    assert probe("blind.pth", backbone, data, *SMALL, "-o", "out") == 0
    found, lines = results("out"), capsys.readouterr().out.splitlines()
    assert [entry["model"]["name"] for entry in found["models"]] == [str(backbone), "blind.pth"]
    assert found["linear"]["top1"] > 90 and found["knn"]["top1"] > 80 and found["samples"] == 26
    assert found["models"][1]["linear"]["top1"] < 40
    assert f"{backbone} {found['linear']['top1']:.2f} {found['knn']['top1']:.2f}".split() in map(
        str.split, lines
    )


def test_the_validation_labels_do_not_choose_the_penalty(data, backbone):
    shutil.copytree(data, "set")
    for old, new in (("red", "spare"), ("blue", "red"), ("spare", "blue")):
        Path("set/val", old).rename(Path("set/val", new))
    assert probe(backbone, data, *SMALL, "-o", "right") == probe(backbone, "set", *SMALL, "-o", "wrong") == 0
    right, wrong = results("right")["linear"], results("wrong")["linear"]
    assert wrong["top1"] < 50
    assert (wrong["penalty"], wrong["cross_validated_top1"]) == (
        right["penalty"],
        right["cross_validated_top1"],
    )


@pytest.mark.slow
def test_only_new_or_changed_images_are_read_again(backbone, capsys):
    photos = write_split(Path("photos"), {"blue": 10, "red": 10})

    def cached(*flags):
        capsys.readouterr()
        assert probe(backbone, photos, *SMALL, "--index-cache", "cache", *flags) == 0
        lines = capsys.readouterr().out.splitlines()
        return sum(int(line.split()[4]) for line in lines if line.endswith("are in the cache."))

    assert cached() == 0 and results()["data"]["val"] == 4
    first = results()
    assert cached() == 20 and results() == first and Path("results.1.json").exists()
    assert cached("--val-split", 0.5, "--split-seed", 1) == 20
    write_split(photos, {"red": 1}, seed=7)
    assert cached() == 19
    for path in Path("cache/features").glob("*/*.npz"):
        path.write_bytes(path.read_bytes()[:-200])
    assert cached() == 0
    assert cached("--crop-size", 20) == 0


@pytest.mark.slow
def test_a_run_is_scored_only_on_what_it_held_out(capsys):
    photos = write_split(Path("photos"), {"blue": 10, "red": 10})
    for seed in (1, 2):
        flags = ["--val-split", 0.3, "--split-seed", seed, "-t", "--loader", "torch"]
        assert command(*tiny_flags(photos, f"run{seed}", *flags)) == 0
    assert probe("run1", photos, "--loader", "torch") == 0
    assert results()["samples"] == sum(row["split"] == "val" for row in csv_rows("run1/split.csv")) == 6
    assert probe("run1", "run2", photos) == 2 and "no one split is fair" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nan.pth", "photos"], "features that are NaN"),
        (["nan.pth", "absent.pth", "photos"], "no checkpoint absent.pth"),
        (["nan.pth", "photos", "-o", "photos/out"], "Name another folder with -o"),
        (["nan.pth", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_is_named_and_leaves_no_result(arguments, message, capsys):
    write_split(Path("photos"), {"blue": 4, "red": 4})
    torch.save({key: value * torch.nan for key, value in tiny().state_dict().items()}, "nan.pth")
    assert probe(*arguments, "-a", "tiny", "--crop-size", 16, "--loader", "torch") == 2
    assert message in capsys.readouterr().err and not list(Path().rglob("results.json"))


@pytest.mark.integration
def test_two_ranks_score_as_one_does(data, backbone):
    assert probe(backbone, data, *SMALL, "-o", "one", "--index-cache", "first") == 0
    arguments = (backbone, data, *SMALL, "-o", "two", "--index-cache", "second")
    statuses, errors = command_on_ranks(2, *arguments, function=probe)
    assert statuses == [0, 0], errors
    assert results("two") == results("one") and len(list(Path("second/features").glob("*/*.npz"))) == 4
