"""Curves, TensorBoard, reports, `predict` and `export`."""

import csv
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from support import command, evaluation, metrics, saved, signalled, tiny_flags, write_split
from torchvision.transforms import functional

from dali_imagenet.cli.main import main
from dali_imagenet.models import create_model
from dali_imagenet.utils.tables import as_text


def table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def predicted(capsys, *arguments):
    capsys.readouterr()
    assert main(["predict", *map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_agrees(predictions, rows):
    assert [entry["top"][0]["label"] for entry in predictions] == [int(row["prediction"]) for row in rows]
    confidence = [float(row["confidence"]) for row in rows]
    assert [entry["top"][0]["probability"] for entry in predictions] == pytest.approx(confidence, abs=1e-4)


@pytest.mark.draws
def test_curves_are_current_after_a_stop_and_at_the_end_and_plot_takes_several_runs(data, capsys):
    assert signalled(signal.SIGTERM, 8, *tiny_flags(data, "run")) == 143
    stopped = Path("run/curves.png").read_bytes()
    assert not Path("run/model_final.pth").exists()
    assert command("--resume", "run") == 0
    assert main(["plot", "run", "-o", "one.png"]) == 0
    assert stopped != Path("run/curves.png").read_bytes() == Path("one.png").read_bytes()
    Path("older $run").mkdir()
    shutil.copy("run/log.txt", "older $run")
    assert main(["plot", "run", "older $run", "-o", "two.png"]) == 0
    orange = [
        (np.asarray(Image.open(name).convert("RGB")) == (255, 127, 14)).all(2).any()
        for name in ("one.png", "two.png")
    ]
    assert orange == [False, True]
    assert main(["plot", "."]) == 2 and "not a run's folder" in capsys.readouterr().err


def test_tensorboard_shows_each_step_once_after_going_back(data):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = tiny_flags(data, "run", "--tensorboard", "-p", 1, "--resume", "auto")
    assert signalled(signal.SIGTERM, 3, *flags) == 143
    shutil.copytree("run", "early", ignore=shutil.ignore_patterns("tensorboard"))
    assert signalled(signal.SIGTERM, 5, *flags) == 143
    shutil.copytree("early", "run", dirs_exist_ok=True)  # as if the later steps had been killed unsaved
    assert command(*flags) == 0
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("step/loss")] == list(range(1, 13))
    logged = [record["val_top1"] for record in metrics("run")]
    assert [event.value for event in events.Scalars("val/top1")] == pytest.approx(logged)


def test_reports_agree_with_the_predictions_and_names_stay_text():
    names = ["007", "=cmd()", "a;=b", "red"]
    for split in ("train", "val"):
        write_split(Path("data", split), dict.fromkeys(names, 6))
    assert (
        command(*tiny_flags("data", "run")) == command("-e", "--resume", "run", "--predictions", "p.csv") == 0
    )
    rows, classes, confused = table("p.csv"), table("run/per_class.csv"), table("run/confusions.csv")
    assert [row["class"] for row in classes] == ["'007", "'=cmd()", "a;=b", "red"]
    assert rows[6]["path"] == "'=cmd()/0.jpg" and '"a;=b/0.jpg"' in Path("p.csv").read_text()
    pairs = [(row["label"], row["prediction"]) for row in rows]
    right = [100 * pairs.count((row["label"],) * 2) / 6 for row in classes]
    assert [float(row["top1"]) for row in classes] == pytest.approx(right, abs=1e-5)
    counts = [int(row["count"]) for row in confused]
    assert counts == [pairs.count((row["label"], row["prediction"])) for row in confused]
    assert counts == sorted(counts, reverse=True) and sum(counts) == sum(a != b for a, b in pairs) > 0


def test_what_a_spreadsheet_would_run_or_convert_is_marked():
    marked = [
        "=1",
        "+a",
        "-a",
        "@a",
        " =a",
        "\t=a",
        "'a",
        "1e5",
        "1.10",
        "3-4",
        "1/2",
        "TRUE",
        "MARCH1",
        "1" * 16,
    ]
    assert [as_text(name) for name in marked] == [f"'{name}" for name in marked]
    kept = ["7", "0", "n01440764", "0/12.jpg", "T-shirt/top", "marmot1", "猫"]
    assert [as_text(name) for name in kept] == kept


@pytest.mark.parametrize(
    "flags", ["--val-flip --val-crop-size 20 --interpolation bicubic --mean .3 .4 .5", "--fp16"]
)
def test_predict_agrees_with_evaluate_from_every_file_of_a_run(data, capsys, flags):
    assert command(*tiny_flags(data, "run", "--ema-decay", 0.8, *flags.split())) == 0
    for more, final in (([], "model_final.pth"), (["--use-ema"], "model_final_ema.pth")):
        assert command("-e", "--resume", "run", "--predictions", "p.csv", *more) == 0
        files = [data / "val" / row["path"] for row in table("p.csv")]
        assert_agrees(predicted(capsys, "run", *files, *more), table("p.csv"))
        precision = saved("run")["settings"]["precision"]
        assert_agrees(
            predicted(capsys, f"run/{final}", data / "val", "--precision", precision), table("p.csv")
        )
    assert command("-e", "--weights", "run/model_final.pth", "-d", data, "-c", "again") == 0
    assert evaluation("again")["loss"] == pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-2)


def test_predict_names_bad_files_and_goes_on(data, capsys):
    assert command(*tiny_flags(data, "run", "--epochs", 1)) == 0
    Path("text.jpg").write_text("no picture")
    Image.open(data / "val/red/0.jpg").save("red.gif")
    capsys.readouterr()
    assert main(["predict", "run", "text.jpg", "red.gif", "gone.jpg", "-k", "2"]) == 2
    out, err = capsys.readouterr()
    assert out.splitlines()[0] == "red.gif" and len(out.splitlines()) == 3
    assert [line.split(":")[1].strip() for line in err.splitlines()] == ["text.jpg", "gone.jpg"]
    assert main(["predict", "nowhere", "red.gif"]) == 2


def test_a_description_of_other_weights_is_not_believed(data, capsys):
    assert command(*tiny_flags(data, "run", "--epochs", 1)) == 0
    torch.save(create_model("tiny", 3).state_dict(), "run/model_final.pth")
    (entry,) = predicted(capsys, "run/model_final.pth", data / "val/red/0.jpg", "-a", "tiny")
    assert {top["class"] for top in entry["top"]} == {"0", "1", "2"}
    assert main(["export", "run/model_final.pth", "-o", "run/model_final.pth"]) == 2
    Path("mine.json").write_text("{}")
    assert main(["export", "run", "-o", "mine.pth"]) == 2 and Path("mine.json").read_text() == "{}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "plain"),
    [
        ("-a old_resnet18 --fp16", lambda: torchvision.models.resnet18(num_classes=3)),
        ("-a timm:test_resnet", lambda: timm.create_model("test_resnet", num_classes=3)),
        ("-a resnet20 --blurpool --val-flip", lambda: create_model("resnet20", 3, weights="out/model.pth")),
    ],
)
def test_exports_work_with_nothing_but_their_description(data, capsys, flags, plain):
    assert (
        command(*tiny_flags(data, "run", "--epochs", 1, "--lr", 0.001, "--crop-size", 32, *flags.split()))
        == 0
    )
    assert main(["export", "run", "-o", "out"]) == 0
    import onnxruntime

    described, path = json.loads(Path("out/model.json").read_text()), data / "val/red/0.jpg"
    steps = described["preprocessing"]
    filter_ = functional.InterpolationMode(steps["interpolation"])
    image = functional.center_crop(
        functional.resize(Image.open(path), steps["resize_shorter_side"], filter_), steps["center_crop"]
    )
    images = functional.normalize(functional.to_tensor(image), steps["mean"], steps["std"])[None]
    results = [
        torch.from_numpy(
            onnxruntime.InferenceSession("out/model.onnx").run(None, {"images": images.numpy()})[0]
        )
    ]
    for weights in (
        torch.load("out/model.pth"),
        safetensors.torch.load_file("out/model.safetensors"),
        saved("run", "model_final.pth"),
    ):
        (model := plain().eval()).load_state_dict(weights)
        results.append(
            (model(images) + model(images.flip(3))) / 2 if steps["flip_average"] else model(images)
        )
    (entry,) = predicted(capsys, "run", path, "--precision", "fp32")
    expected = {top["class"]: top["probability"] for top in entry["top"]}
    for logits in results:
        torch.testing.assert_close(logits, results[0], atol=1e-4, rtol=1e-4)
        assert dict(zip(described["classes"], logits[0].softmax(0).tolist(), strict=True)) == pytest.approx(
            expected, abs=0.01
        )


@pytest.mark.slow
def test_fine_tuning_on_photographs_reaches_70_and_predict_names_the_classes(real_images, capsys):
    mini = real_images / "mini"
    flags = ["-a", "timm:resnet18.a1_in1k", "--pretrained", "--epochs", 2, "-b", 16, "--lr", 0.001]
    assert (
        command("-d", mini, "-c", "run", *flags)
        == command("-e", "--resume", "run", "--predictions", "p.csv")
        == 0
    )
    assert evaluation("run")["top1"] >= 70
    predictions = predicted(capsys, "run", mini / "val")
    assert_agrees(predictions, table("p.csv"))
    assert predictions[0]["top"][0]["name"] == table("run/per_class.csv")[0]["name"] == "goldfish"
