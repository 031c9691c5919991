"""`--evaluate`: its metrics, labels and CSV reports."""

import shutil
from pathlib import Path

import pytest
import torch
from support import (
    command,
    csv_rows,
    evaluation,
    metrics,
    saved,
    tiny_flags,
    write_split,
)


def test_reports_agree_with_the_predictions_and_names_stay_text():
    names = ["007", "=cmd()", "a;=b", "red"]
    for split in ("train", "val"):
        write_split(Path("data", split), dict.fromkeys(names, 6))
    assert (
        command(*tiny_flags("data", "run")) == command("-e", "--resume", "run", "--predictions", "p.csv") == 0
    )
    rows, classes, confused = csv_rows("p.csv"), csv_rows("run/per_class.csv"), csv_rows("run/confusions.csv")
    assert [row["class"] for row in classes] == ["'007", "'=cmd()", "a;=b", "red"]
    assert rows[6]["path"] == "'=cmd()/0.jpg" and '"a;=b/0.jpg"' in Path("p.csv").read_text()
    pairs = [(row["label"], row["prediction"]) for row in rows]
    right = [100 * pairs.count((row["label"],) * 2) / 6 for row in classes]
    assert [float(row["top1"]) for row in classes] == pytest.approx(right, abs=1e-5)
    counts = [int(row["count"]) for row in confused]
    assert counts == [pairs.count((row["label"], row["prediction"])) for row in confused]
    assert counts == sorted(counts, reverse=True) and sum(counts) == sum(a != b for a, b in pairs) > 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_evaluating_gives_the_logged_metrics_from_val_alone(data, precision):
    assert command(*tiny_flags(data, "run", "--precision", precision, "--lr", 0.01, "--test")) == 0
    shutil.copytree(data / "val", "elsewhere/held_out")
    assert (
        command("-e", "--resume", "run", "-d", "elsewhere", "-v", "held_out", "--predictions", "out/p.csv")
        == 0
    )
    (record,) = metrics("run")
    assert evaluation("run") == {name: record[f"val_{name}"] for name in ("top1", "top5", "loss", "samples")}
    rows = csv_rows("out/p.csv")
    assert list(rows[0]) == ["path", "label", "prediction", "confidence"]
    assert (len(rows), rows[0]["path"], rows[-1]["label"]) == (26, "blue/0.jpg", "2")
    assert 100 * sum(row["label"] == row["prediction"] for row in rows) / 26 == pytest.approx(
        record["val_top1"]
    )
    assert all(1 / 3 <= float(row["confidence"]) <= 1 for row in rows)


def test_labels_follow_the_checkpoint_or_a_class_map(data):
    Path("map.txt").write_text("red\nblue\ngreen\n")
    assert command(*tiny_flags(data, "run", "--class-map", "map.txt", "--epochs", 3)) == 0
    assert saved("run")["classes"] == ["red", "blue", "green"]
    Path("map.txt").unlink()
    write_split(Path("only/val"), {"green": 4})
    assert command("-e", "--resume", "run", "-d", "only", "--predictions", "p.csv") == 0
    assert evaluation("run")["top1"] == 100 and "green/0.jpg,2,2," in Path("p.csv").read_text()

    Path("only/val/green").rename("only/val/vert")
    Path("map.txt").write_text("rouge\nbleu\nvert\n")
    assert command("-e", "--resume", "run", "-d", "only", "--class-map", "map.txt") == 0
    assert evaluation("run")["top1"] == 100


@pytest.mark.parametrize("weights", ["checkpoint.pth.tar", "bare.pth"])
@pytest.mark.parametrize("is_trained", [True, False])
def test_the_open_set_folder_is_scored_only_if_training_has_it_as_a_class(weights, is_trained):
    write_split(Path("data/train"), {"red": 8, "n99999999" if is_trained else "green": 8})
    write_split(Path("data/val"), {"red": 3, "n99999999": 4})
    assert command(*tiny_flags("data", "run", "--epochs", 1)) == 0
    torch.save(saved("run")["state_dict"], "run/bare.pth")
    assert command(*tiny_flags("data", "scores", "--evaluate", "--weights", f"run/{weights}")) == 0
    assert evaluation("scores")["samples"] == metrics("run")[0]["val_samples"] == (7 if is_trained else 3)
