"""Scoring, using and exporting a model of tags."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import chromium, opened, texts
from colour_tags import TAG_FLAGS, TAGS, true_tags, write_tagged_dataset
from hub_models import save_timm, save_transformers
from PIL import Image
from support import command, csv_rows, data_command, evaluate, evaluated, predicted, saved, tiny_flags

from dali_imagenet import load_model
from dali_imagenet.cli.main import main
from dali_imagenet.run_dir.tag_tables import write_tag_answers

metrics = pytest.importorskip("sklearn.metrics")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return write_tagged_dataset(tmp_path_factory.mktemp("tagged"))


@pytest.fixture(scope="module")
def run(tagged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert (
        command(*tiny_flags(tagged, folder, *TAG_FLAGS, "--val-size", 24, "--device", "cpu")) == 0
    )  # no resize
    return folder


def entry_of(model, name, *more):
    (entry,) = evaluated(model, name, "--loader", "torch", *more)["sets"].values()
    return entry


def answers(model, folder):
    """From `predict -o`: the true tags, the probabilities and the given tags, each images x classes."""
    assert main(["predict", str(model), str(folder), "-o", "out.csv", "--loader", "torch"]) == 0
    rows = csv_rows("out.csv")
    assert list(rows[0]) == ["path", "labels", *TAGS]
    return (
        true_tags(folder.with_suffix(".csv"), [row["path"] for row in rows]),
        np.array([[float(row[name]) for name in TAGS] for row in rows]),
        np.array([[name in row["labels"].split(";") for name in TAGS] for row in rows]),
    )


def test_evaluate_equals_sklearn_on_the_output_of_predict(run, tagged):
    truth, probabilities, given = answers(run, tagged / "test")
    entry = entry_of(run, tagged / "test.csv")
    assert entry["thresholds"] == "stored"
    assert (given == (probabilities > saved(run, "model_best.pth.tar")["thresholds"])).all()
    assert entry["map"] == pytest.approx(100 * metrics.average_precision_score(truth, probabilities))
    for average in ("micro", "macro"):
        assert entry[f"{average}_f1"] == pytest.approx(100 * metrics.f1_score(truth, given, average=average))
    recalls = [entry["classes"][name]["recall"] for name in TAGS]
    assert recalls == pytest.approx(100 * metrics.recall_score(truth, given, average=None))


@slow
def test_the_images_that_tuned_the_thresholds_are_scored_without_them(run, tagged):
    truth, probabilities, given = answers(run, tagged / "val")
    entry = entry_of(run, tagged / "val.csv")
    assert entry["thresholds"] == "0.5"
    plain, tuned = (
        100 * metrics.f1_score(truth, own, average="macro") for own in (probabilities > 0.5, given)
    )
    assert entry["macro_f1"] == pytest.approx(plain) and plain < tuned


@slow
def test_a_renamed_copy_of_a_tuning_image_is_recognized(run, tagged):
    shutil.copytree(tagged / "test", "other/test")
    shutil.copy(tagged / "test.csv", "other")
    shutil.copy(tagged / "val/val3.png", "other/test/test0.png")
    assert "1 of these images tuned" in entry_of(run, "other/test.csv")["thresholds_note"]


@slow
def test_exported_weights_know_the_tuning_images_only_beside_their_run(run, tagged):
    assert entry_of(run / "model_final.pth", tagged / "test.csv")["thresholds"] == "stored"
    assert entry_of(run / "model_final.pth", tagged / "val.csv")["thresholds"] == "0.5"
    for suffix in (".pth", ".json"):
        shutil.copy(run / f"model_final{suffix}", ".")
    entry = entry_of("model_final.pth", tagged / "test.csv")
    assert entry["thresholds"] == "0.5" and "not held out if" in entry["thresholds_note"]


@slow
def test_train_evaluate_writes_each_classs_scores_and_the_predictions(run, tagged):
    flags = ["--evaluate", "--resume", run, "-c", "out", "--predictions", "answers.csv", "--loader", "torch"]
    assert command("-d", tagged, *flags) == 0
    rows = csv_rows("answers.csv")
    truth = true_tags(tagged / "val.csv", [row["path"] for row in rows])
    ap = metrics.average_precision_score(
        truth, [[float(row[name]) for name in TAGS] for row in rows], average=None
    )
    assert [float(row["ap"]) for row in csv_rows("out/per_class.csv")] == pytest.approx(100 * ap)


def inputs(loaded, paths):
    return torch.stack([loaded.transform(Image.open(path)) for path in paths])


@slow
def test_load_model_answers_as_predict_does(run, tagged, capsys):
    entries, loaded = predicted(capsys, run, tagged / "test", "--loader", "torch"), load_model(run)
    images = inputs(loaded, [entry["path"] for entry in entries])
    expected = np.array([list(entry["probabilities"].values()) for entry in entries])
    assert loaded.probabilities(images).numpy() == pytest.approx(expected, abs=1e-5)
    assert loaded.tags(images) == [entry["labels"] for entry in entries]


@slow
def test_every_export_has_the_thresholds(run, tagged):
    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", str(run), "-o", "export"]) == 0
    loaded = load_model(run)
    for name in ("export", "export/model.pth", "export/model.safetensors"):
        assert load_model(name).thresholds == loaded.thresholds
    assert "| mAP |" in Path("export/README.md").read_text()

    images = inputs(loaded, sorted((tagged / "test").iterdir()))
    session = runtime.InferenceSession("export/model.onnx")
    probabilities, tags = session.run(["probabilities", "tags"], {"images": images.numpy()})
    assert probabilities == pytest.approx(loaded.probabilities(images).numpy(), abs=1e-5)
    assert [list(np.array(TAGS)[row]) for row in tags] == loaded.tags(images)
    assert json.loads(session.get_modelmeta().custom_metadata_map["thresholds"]) == loaded.thresholds


@slow
@pytest.mark.parametrize("thresholds", [[0.5], [0.5, 0.5, 7], "high"])
def test_edited_thresholds_are_checked(run, tagged, thresholds, capsys):
    shutil.copy(run / "model_final.pth", ".")
    description = json.loads((run / "model_final.json").read_text())
    Path("model_final.json").write_text(json.dumps(description | {"thresholds": thresholds}))
    assert main(["predict", "model_final.pth", str(tagged / "test/test0.png")]) == 2
    assert "3 numbers from 0 to 1" in capsys.readouterr().err


def test_names_in_the_table_of_answers_stay_text_and_stay_apart():
    classes = ["path", "=1+1", "a;b"]
    write_tag_answers(Path("out.csv"), ["path"], classes, [0.5] * 3, [(["x.jpg"], np.ones(3, np.float32))])
    (row,) = csv_rows("out.csv")
    assert list(row) == ["path", "labels", "path (class)", "'=1+1", "a;b"]
    assert row["labels"] == "path|=1+1|a;b"


@slow
@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("evaluate {run} {data}/test.csv --restrict-classes on", "--restrict-classes on"),
        ("train -d {data} --evaluate --openset --resume {run} -c out", "--openset"),
        ("predict {run} {data}/test --openset out", "--openset"),
        ("predict {run} {data}/test -o out.csv -k 2", "-k"),
        ("data audit {data} --multi-label", "`data audit`"),
        ("train -d {plain} -a tiny --crop-size 16 -c out --teacher {run}", "--teacher"),
    ],
)
def test_what_needs_one_class_refuses_by_name(run, tagged, data, words, name, capsys):
    assert main(words.format(run=run, data=tagged, plain=data).split()) == 2
    error = capsys.readouterr().err
    assert name in error and "tags" in error


@slow
def test_a_model_of_tags_is_scored_on_class_folders_and_on_a_pack(run, tagged, data):
    assert entry_of(run, data / "val")["classes"]["red"]["images"] == 8
    assert data_command("pack", tagged, "pack", "--multi-label") == 0
    assert entry_of(run, "pack/val")["thresholds"] == "0.5"


@slow
def test_the_report_shows_each_classs_missed_and_false_tags(run, tagged):
    truth, _, given = answers(run, tagged / "test")
    assert evaluate(run, tagged / "test.csv", "--loader", "torch") == 0
    with chromium() as browser, opened(browser, "report.html") as page:
        for label, name in enumerate(TAGS):
            missed, false = (
                int((one & ~other)[:, label].sum()) for one, other in ((truth, given), (given, truth))
            )
            page.get_by_role("button", name=name, exact=True).click()
            kinds = texts(page, "dialog figure dt:nth-of-type(2)")
            assert kinds == ["Missed"] * min(missed, 8) + ["False"] * min(false, 8)
            page.keyboard.press("Escape")
    assert (truth != given).any()


@slow
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_code_of_the_model_card_gives_the_tags(tagged, library):
    {"timm": save_timm, "transformers": save_transformers}[library]("net")
    flags = ["-a", "./net", "--pretrained", "--freeze", "--epochs", 1, "-b", 16]
    assert command("-d", tagged, "-c", "run", *TAG_FLAGS, *flags) == 0
    assert main(["export", "run", "-o", "FOLDER", "--format", "safetensors"]) == 0
    assert json.loads(Path("FOLDER/config.json").read_text())["problem_type"] == "multi_label_classification"
    shutil.copy(tagged / "test/test0.png", "photo.jpg")
    code, found = Path("FOLDER/README.md").read_text().split("```")[1].removeprefix("python"), {}
    exec(code, found)
    loaded = load_model("FOLDER")
    images = inputs(loaded, ["photo.jpg"])
    assert library in code and found["thresholds"] == load_model("run").thresholds
    assert found["probabilities"] == pytest.approx(loaded.probabilities(images)[0].tolist(), abs=1e-3)
    assert [TAGS[number] for number in found["tags"]] == loaded.tags(images)[0]
