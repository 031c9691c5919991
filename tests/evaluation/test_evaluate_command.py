"""`dali-imagenet evaluate`: its labels, protocols, ranks and bad input."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    command,
    command_on_ranks,
    csv_rows,
    evaluate,
    evaluated,
    evaluation,
    metrics,
    pillow_input,
    predicted,
    tiny_flags,
    write_split,
)
from torch import nn
from torchvision.transforms import functional

from dali_imagenet.cli.main import main
from dali_imagenet.evaluation.corruptions import ALEXNET_ERRORS
from dali_imagenet.evaluation.metrics import Predictions, calibration_error
from dali_imagenet.models import register_model
from dali_imagenet.models.imagenet import imagenet_wordnet_ids, subset_wordnet_ids
from dali_imagenet.models.registry import find_architecture
from dali_imagenet.pipelines import val_loader

WORDNET_IDS = imagenet_wordnet_ids()
RED, GREEN = 125, 9  # the labels that `colours` gives to these colours
COLOURS = ["colours.pth", "-a", "by_colour", "--crop-size", 8]


@register_model
def by_colour(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


@pytest.fixture
def colours():
    """Weights with 1,000 outputs and no class names."""
    weight = torch.zeros(1000, 3)
    weight[[RED, GREEN]] = torch.tensor([[9.0, -9, 0], [-9, 9, 0]])
    torch.save({"2.weight": weight, "2.bias": torch.zeros(1000)}, "colours.pth")


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert command(*tiny_flags(data, folder, "--lr", 0.02, "--ema-decay", 0.9, "--device", "cpu")) == 0
    return folder


def paint(folder, colour_of, size=(12, 10)):
    for name, colour in colour_of.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, colour).save(Path(folder, name, f"{colour}.jpg"))
    return folder


def only(results):
    (entry,) = results["sets"].values()
    return entry


def test_a_run_scores_as_it_logged_and_as_with_train_evaluate(run, data, backend, capsys):
    run = run / "checkpoint.pth.tar"
    results = evaluated(run, data / "val", "--loader", backend, "-b", 8, "--no-use-ema")
    assert command("-e", "--resume", run, "-c", "old", "--loader", backend, "--no-use-ema") == 0
    assert json.loads(Path("old/evaluation.json").read_text()) == {
        **{name: only(results)[name] for name in ("top1", "top5", "loss", "samples")},
        "model": results["model"],
        "set": {"data": str(data), "split": "val", "path": str(data / "val")},
    }
    assert results["model"] == {
        **{"name": str(run), "file": str(run), "arch": "tiny", "ema": False},
        **{"trainer": None, "epoch": 2, "outputs": 3, "precision": "fp32"},
    }
    assert f"{only(results)['top1']:.2f}" in capsys.readouterr().out
    averaged = evaluated(run, data / "val", "--use-ema")
    assert averaged["model"]["ema"] and only(averaged)["loss"] == pytest.approx(
        metrics(run.parent)[-1]["ema_loss"]
    )
    assert json.loads(Path("results.1.json").read_text()) == results


@pytest.mark.slow
def test_any_layout_gives_the_same_result(run, data):
    shutil.copytree(data / "val", "listed")
    files = sorted(Path("listed").glob("*/*"))
    Path("listed.csv").write_text(
        "".join(f"{file.relative_to('listed')},{file.parent.name}\n" for file in files)
    )
    assert main(["data", "pack", str(data), "packed"]) == 0
    first, *others = evaluated(run, data / "val", "listed.csv", "packed/val")["sets"].values()
    assert [entry["loss"] for entry in others] == pytest.approx([first["loss"]] * 2, rel=1e-3)


@pytest.mark.slow
def test_ranks_score_each_image_once_also_where_one_has_none(run, data):
    sets = [data / "val", write_split(Path("two"), {"red": 2})]
    expected = evaluated(run, *sets, "--predictions", "one.csv")["sets"]
    flags = ["-o", "out", "-b", 4, "--predictions", "three.csv"]
    statuses, errors = command_on_ranks(3, run, *sets, *flags, function=evaluate)
    assert statuses == [0] * 3, errors
    for name, entry in json.loads(Path("out/results.json").read_text())["sets"].items():
        rounded = {key: pytest.approx(expected[name][key], rel=1e-5) for key in ("loss", "ece")}
        assert entry == expected[name] | rounded
    assert [row["path"] for row in csv_rows("three.csv")] == [row["path"] for row in csv_rows("one.csv")]
    statuses, errors = command_on_ranks(2, run, write_split(Path("new"), {"pink": 2}), function=evaluate)
    assert statuses == [2, 2] and errors.count("pink") == 1


def test_numbered_folders_are_imagenets_labels_unless_a_class_map_orders_them(colours, capsys):
    paint("set/val", {str(RED): "red", str(GREEN): "lime"})
    entry = only(evaluated(*COLOURS, "set/val"))
    assert (
        entry["top1"] == 100 and "ImageNet-V2" in entry["labels"] and "--class-map" in capsys.readouterr().out
    )
    assert command("-e", "--weights", *COLOURS, "-d", "set", "-c", "old") == 0
    assert evaluation("old")["top1"] == 100
    Path("text.txt").write_text("\n".join(sorted(map(str, range(1000)))))
    assert only(evaluated(*COLOURS, "set/val", "--class-map", "text.txt"))["top1"] == 0


def test_numbers_that_may_be_the_sets_own_need_a_class_map(colours, capsys):
    paint("set/val", {"0": "red", "1": "lime"})
    Path("listed.txt").write_text("set/val/0/red.jpg 1\nset/val/1/lime.jpg 2\n")
    assert evaluate(*COLOURS, "set/val") == evaluate(*COLOURS, "listed.txt") == 2
    assert command("-e", "--weights", *COLOURS, "-d", "set", "-c", "old") == 2
    assert capsys.readouterr().err.count("the set's own numbering") == 3
    Path("numbers.txt").write_text("".join(f"{number}\n" for number in range(1000)))
    assert evaluate(*COLOURS, "set/val", "listed.txt", "--class-map", "numbers.txt") == 0


@pytest.mark.parametrize("names", [("2", "10"), ("10", "2"), (WORDNET_IDS[7], WORDNET_IDS[70])])
def test_both_commands_refuse_if_a_wide_head_was_trained_on_these_folders_alone(colours, names, capsys):
    weights = torch.load("colours.pth")
    torch.save({key: value[[RED, GREEN, *[0] * 998]] for key, value in weights.items()}, "colours.pth")
    paint("set/val", dict(zip(names, ("red", "lime"), strict=True)))
    assert (
        evaluate(*COLOURS, "set/val") == command("-e", "--weights", *COLOURS, "-d", "set", "-c", "old") == 2
    )
    assert capsys.readouterr().err.count("would score 100.00") == 2 and not Path("results.json").exists()


def test_an_export_does_not_turn_assumed_names_into_known_ones(colours, capsys):
    assert main(["export", *map(str, COLOURS), "-o", "wide.pth"]) == 0
    assert main(["predict", "wide.pth", paint("one", {"a": "red"})]) == 0
    assert capsys.readouterr().err.count("called by their numbers") == 2
    torch.save({"2.weight": torch.eye(3)[:2], "2.bias": torch.zeros(2)}, "colours.pth")
    assert main(["export", *map(str, COLOURS), "-o", "narrow.pth"]) == 0
    assert only(evaluated("narrow.pth", paint("set", {"a": "red", "b": "lime"})))["top1"] == 100


@pytest.mark.parametrize(
    ("side", "flags", "expected"),
    [
        (299, [], ("unscaled", 0)),
        (299, ["--crop-mode", "squash"], ("squash", 100)),
        (400, [], ("center", 100)),
    ],
)
def test_only_imagenet_cs_own_images_are_left_unscaled(colours, side, flags, expected):
    """The central 224 px are more red than green, and the whole image is green."""
    image, margin = Image.new("RGB", (side, side), "lime"), (side - 180) // 2
    image.paste("red", (margin, margin, margin + 180, margin + 180))
    Path("fog/1", WORDNET_IDS[GREEN]).mkdir(parents=True)
    image.save(Path("fog/1", WORDNET_IDS[GREEN], "0.png"))
    entry = only(evaluated(*COLOURS, "fog", *flags))
    assert (entry["crop_mode"], entry["top1"]) == expected
    assert entry["is_imagenet_c"] == (side == 299)


@pytest.mark.parametrize("others", [{}, {"500": "blue"}])
def test_a_model_of_some_wordnet_ids_is_scored_on_their_folders_of_v2(others):
    torch.save({"2.weight": torch.eye(3)[:2], "2.bias": torch.zeros(2)}, "colours.pth")
    Path("map.txt").write_text(f"{WORDNET_IDS[RED]}\n{WORDNET_IDS[GREEN]}\n")
    assert main(["export", *map(str, COLOURS), "--class-map", "map.txt", "-o", "two.pth"]) == 0
    entry = only(evaluated("two.pth", paint("v2", {str(RED): "red", str(GREEN): "lime", **others})))
    assert (entry["top1"], entry["samples"]) == (100, 2)
    assert evaluate("two.pth", paint("own", {"0": "red", "1": "lime"})) == 2


def test_logits_that_overflow_give_no_score_and_the_advice_works(capsys):
    torch.save({"2.weight": 60_000 * torch.eye(3)[:2], "2.bias": torch.zeros(2)}, "colours.pth")
    paint("set/val", {"a": "red", "b": "lime"}), paint("set/train", {"a": "red", "b": "lime"})
    words = [*map(str, COLOURS), "--precision", "fp16"]
    assert evaluate(*words, "set/val") == main(["predict", *words, "set/val/a"]) == 2
    assert command("-e", "--weights", *words, "-d", "set", "-c", "out") == 2
    assert command("-e", "--openset", "--weights", *words, "-d", "set", "-c", "out") == 2
    printed = capsys.readouterr()
    assert printed.err.count("give --precision fp32") == 4 and "##Top-1" not in printed.out
    assert not Path("results.json").exists() and not Path("out").exists()
    assert only(evaluated(*COLOURS, "set/val", "--precision", "fp32"))["top1"] == 100


def test_predict_gives_imagenets_names_only_to_outputs_that_have_them(colours, capsys):
    words = [*COLOURS[1:], paint("one", {"a": "red"})]
    assert predicted(capsys, "colours.pth", *words)[0]["top"][0]["name"] == str(RED)
    assert main(["predict", "colours.pth", *map(str, words)]) == 0
    advice = shlex.split(capsys.readouterr().err.partition("ImageNet's, give ")[2].splitlines()[0])
    assert predicted(capsys, "colours.pth", *words, *advice)[0]["top"][0]["class"] == WORDNET_IDS[RED]


def test_predictions_never_replace_the_results(colours, data, capsys):
    assert evaluate(*COLOURS, data / "val", "--predictions", "results.json") == 2
    assert "would overwrite" in capsys.readouterr().err


def test_a_download_of_torchvisions_has_its_published_preprocessing():
    resnet, googlenet = find_architecture("resnet50"), find_architecture("googlenet")
    assert [resnet.published_for_file(name).val_size for name in ("resnet50-11ad3fa6.pth", "w.pth")] == [
        232,
        256,
    ]
    assert googlenet.published_for_file("googlenet-1378be20.pth").std == (0.5,) * 3
    assert not googlenet.leaves_statistics_open("googlenet-1378be20.pth")


@pytest.mark.slow
def test_a_bare_googlenet_needs_its_statistics(data, capsys):
    torch.save(find_architecture("googlenet").build(3, 64).state_dict(), "w.pth")
    flags = ["w.pth", data / "val", "-a", "googlenet", "--crop-size", 64]
    assert evaluate(*flags) == 2 and "transform_input" in capsys.readouterr().err
    assert evaluate(*flags, "--mean", 0.5, 0.5, 0.5, "--std", 0.5, 0.5, 0.5) == 0


@pytest.mark.parametrize("subset", ["a", "r"])
@pytest.mark.slow
def test_imagenet_a_and_r_are_masked(colours, subset, capsys):
    names = subset_wordnet_ids(subset)
    weights = torch.load("colours.pth")
    weights["2.bias"][[WORDNET_IDS.index(names[7]), 0]] = torch.tensor([100.0, 200])  # class 0 is in neither
    torch.save(weights, "colours.pth")
    paint("set/val", dict.fromkeys(names, "grey"))
    assert only(evaluated(*COLOURS, "set/val"))["top1"] == 0.5
    assert (
        command("-e", "--weights", *COLOURS, "-d", "set", "-c", "old") == 0
        and evaluation("old")["top1"] == 0.5
    )
    assert only(evaluated(*COLOURS, "set/val", "--restrict-classes", "off"))["top1"] == 0
    shutil.rmtree(Path("set/val", names[0]))
    weights["2.bias"][WORDNET_IDS.index(names[0])] = 150  # the published mask keeps the missing class
    torch.save(weights, "stronger.pth")
    assert only(evaluated(*COLOURS, "set/val"))["top1"] == pytest.approx(100 / 199)
    assert only(evaluated("stronger.pth", *COLOURS[1:], "set/val"))["top1"] == 0
    paint("set/val", {WORDNET_IDS[0]: "grey"})
    assert evaluate(*COLOURS, "set/val") == 2 and "--restrict-classes on" in capsys.readouterr().err
    assert only(evaluated(*COLOURS, "set/val", "--restrict-classes", "on"))["top1"] == 0.5


@pytest.mark.slow
def test_imagenet_c_has_an_error_for_each_part_and_an_mce(colours, capsys):
    for name in [*ALEXNET_ERRORS, "spatter"]:
        for severity in range(1, 6):
            is_hard = severity > 3 or name in ("fog", "spatter")
            paint(
                f"c/{name}/{severity}",
                {WORDNET_IDS[RED]: "red", WORDNET_IDS[GREEN]: "red" if is_hard else "lime"},
                (224, 224),
            )
    entry = only(evaluated(*COLOURS, "c", "--loader", "torch"))
    assert entry["corruptions"]["snow"]["errors"] == {"1": 0, "2": 0, "3": 0, "4": 50, "5": 50}
    errors = {name: 50 if name == "fog" else 20 for name in ALEXNET_ERRORS}
    assert entry["mce"] == pytest.approx(
        np.mean([100 * errors[name] / ALEXNET_ERRORS[name] for name in errors])
    )
    assert (entry["mean_error"], entry["samples"]) == (22, 160) and "mCE 2" in capsys.readouterr().out
    part = only(evaluated(*COLOURS, "c/fog"))
    assert part["mce"] is None and part["corruptions"]["fog"]["ce"] == pytest.approx(5000 / 81.9324)
    assert "gets no mCE" in capsys.readouterr().err


def test_imagenet_cs_images_are_cropped_and_not_resized(backend):
    Path("split/a").mkdir(parents=True)
    for side in (224, 299):
        pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(f"split/a/{side}.png")
    ((images, _, _),) = val_loader("split", 2, crop_mode="unscaled", interpolation="bicubic", backend=backend)
    for image, side in zip(images, (224, 299), strict=True):
        expected = pillow_input(functional.center_crop(Image.open(f"split/a/{side}.png"), 224))
        torch.testing.assert_close(image, expected, atol=1e-4, rtol=0)


def test_calibration_error_is_its_definition():
    random = np.random.default_rng(0)
    confidence = np.append(random.random(997), [1, 1, 0.2]).astype(np.float32)
    is_right, expected = random.random(1000) < np.sin(3 * confidence), 0
    for lower, upper in zip(np.arange(15) / 15, np.arange(1, 16) / 15, strict=True):
        inside = (confidence > lower) & (confidence <= upper)
        expected += inside.mean() * abs(is_right[inside].mean() - confidence[inside].mean())
    predictions = Predictions(np.arange(1000), np.ones(1000), is_right[:, None], confidence, np.zeros(1000))
    assert calibration_error(predictions) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "trained", "tested"),
    [
        ("resnet50.a1_in1k", (224, 235, "center"), (288, 288, "center")),
        ("convnext_tiny.in12k_ft_in1k_384", (384, 384, "squash"), None),
    ],
)
def test_preprocessing_comes_from_the_weights(name, trained, tested):
    architecture = find_architecture(f"timm:{name}")
    chosen = architecture.published(True), architecture.published_for_testing()
    assert [own and (own.crop_size, own.val_size, own.crop_mode) for own in chosen] == [trained, tested]


@pytest.mark.parametrize(
    ("bad", "message"),
    [("new", "pink"), ("empty", "empty"), ("gone", "no folder gone"), ("whole", "whole/val")],
)
def test_a_bad_set_is_refused_before_any_is_scored(run, data, bad, message, capsys):
    write_split(Path("new"), {"red": 1, "pink": 1})
    Path("empty").mkdir()
    write_split(Path("whole/val"), {"red": 1})
    assert evaluate(run, data / "val", bad) == 2
    assert message in capsys.readouterr().err and not Path("results.json").exists()


def test_a_head_of_another_width_and_an_unknown_model_are_refused(data, capsys):
    torch.save(by_colour(5).state_dict(), "colours.pth")
    assert evaluate(*COLOURS, data / "val") == 2 and "has 5 outputs" in capsys.readouterr().err
    assert evaluate("resnet81", data / "val") == 2 and "resnet18" in capsys.readouterr().err


def test_finished_sets_are_kept_when_a_later_one_fails(run, data, capsys):
    Path("broken/red").mkdir(parents=True)
    Path("broken/red/0.jpg").write_text("no picture")
    assert evaluate(run, data / "val", "broken", "--max-bad-files", 0) == 2
    assert only(json.loads(Path("results.json").read_text()))["samples"] == 26
    assert "top-1" in capsys.readouterr().out
