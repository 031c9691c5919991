"""`dali-imagenet data audit`: what it finds, its files, its page, and training without the rejected rows."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import chromium, is_wider_than_the_window, opened, texts
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from support import REPOSITORY, command, csv_rows, data_command, saved, snapshot, tiny_flags, write_split

from dali_imagenet.audit.suspicion import judge
from dali_imagenet.probing.rows import Features

BLUE = "=<i>blue"  # a formula in a spreadsheet, and a tag in a page
SWAPPED = {
    "train/red/was green.jpg": "green",
    f"train/{BLUE}/was red.jpg": "red",
    "val/green/was blue.jpg": BLUE,
}
STRANGER = "train/red/white.jpg"
LEAK, DUPLICATE = ("train/green/0.jpg", "val/green/small.jpg"), ("train/red/1.jpg", "train/red/again.jpg")


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    assert command(*tiny_flags(data, folder, "--lr", 0.02, "--device", "cpu")) == 0
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "DIR"
    write_split(folder / "train", dict.fromkeys([BLUE, "green", "red"], 21), seed=2)
    write_split(folder / "val", dict.fromkeys([BLUE, "green", "red"], 6), seed=3)
    for path, truth in SWAPPED.items():
        (folder / path.partition("/")[0] / truth / "5.jpg").rename(folder / path)
    Image.new("RGB", (50, 50), "white").save(folder / STRANGER)
    Image.open(folder / LEAK[0]).resize((36, 36)).save(folder / LEAK[1])
    shutil.copy(*(folder / path for path in DUPLICATE))
    return folder


@pytest.fixture(scope="module")
def audited(photos, model):
    before = snapshot(photos)
    assert data_command("audit", photos, "-a", model, "-o", photos.parent / "audit", "--device", "cpu") == 0
    assert snapshot(photos) == before
    return photos.parent / "audit"


def audit(folder, model, *more):
    assert data_command("audit", folder, "-a", model, *more) == 0
    return csv_rows("audit/audit.csv")


def with_issue(rows, issue):
    return {row["path"] for row in rows if issue in row["issues"].split()}


def test_the_swapped_labels_come_first_with_their_true_classes(audited):
    rows = [row for row in csv_rows(audited / "audit.csv") if row["path"] != STRANGER]
    assert {row["path"]: row["suggested"].removeprefix("'") for row in rows[:3]} == SWAPPED
    assert with_issue(rows, "wrong-label") == set(SWAPPED)


def test_the_table_has_every_image_with_its_names_as_text(audited, photos):
    rows = csv_rows(audited / "audit.csv")
    assert list(rows[0])[:5] == ["path", "class", "suggested", "suspicion", "group"]
    assert sorted(photos / row["path"] for row in rows) == sorted(photos.rglob("*.jpg"))
    assert {row["class"] for row in rows} == {f"'{BLUE}", "green", "red"}


def test_it_finds_the_stranger_the_leak_and_the_duplicate(audited):
    rows = csv_rows(audited / "audit.csv")
    assert STRANGER in with_issue(rows, "no-class") and len(with_issue(rows, "no-class")) < 4
    assert (with_issue(rows, "leak"), with_issue(rows, "duplicate")) == (set(LEAK), set(DUPLICATE))
    assert len({row["group"] for row in rows}) == len(rows) - 2


def test_its_files_are_as_private_as_the_dataset(audited):
    assert {path.stat().st_mode & 0o777 for path in audited.iterdir()} == {0o600}


def run_as_typed(block):
    """The lines of a shell example. Training is made small."""
    for line in block.splitlines():
        if line.startswith("dali-imagenet train"):
            assert command(*shlex.split(line, comments=True)[2:], *tiny_flags("", "run", "--test")[2:]) == 0
        else:
            subprocess.run(line, shell=True, check=True)


@pytest.mark.slow
def test_the_docs_train_without_the_rejected_rows(audited, photos, capsys):
    shutil.copytree(photos, "DIR")
    shutil.copytree(audited, "audit")
    lines = Path("audit/audit.csv").read_text().splitlines(keepends=True)
    Path("audit/rejected.csv").write_text("".join(line for line in lines if "/was " in line))
    run_as_typed(re.findall(r"```sh\n(grep.*?)```", (REPOSITORY / "docs/audit.md").read_text(), re.S)[0])
    # Of 65 and 19: three are rejected, and none is left out otherwise.
    assert "63 training and 18 validation images" in "".join(capsys.readouterr())
    assert saved("run")["classes"] == [BLUE, "green", "red"]


@pytest.mark.slow
def test_the_page_of_an_undivided_folder_has_a_command_that_works(photos, model, monkeypatch):
    shutil.copytree(photos / "train", "things")
    Path("things/red").rename("things/train")  # a class, beside others
    rows = audit("things", model)
    assert {row["class"] for row in rows} == {f"'{BLUE}", "green", "train"} and "split" not in rows[0]
    monkeypatch.chdir("audit")
    Path("rejected.csv").write_text("".join(Path("audit.csv").read_text().splitlines(keepends=True)[1:4]))
    run_as_typed(re.search("<pre>(.*)</pre>", Path("audit.html").read_text(), re.S)[1].replace("&gt;", ">"))
    assert len(csv_rows("run/split.csv")) == len(rows) - 3


@pytest.mark.slow
def test_a_test_split_a_tiny_class_and_a_broken_file(photos, model, capsys):
    shutil.copytree(photos / "train", "DIR/train")
    shutil.copytree(photos / "val", "DIR/test")
    write_split(Path("DIR/train"), {"rare": 2}, seed=4)
    Path("DIR/train/red/broken.jpg").write_bytes(b"no image")
    rows = audit("DIR", model)
    assert with_issue(rows, "leak") == {LEAK[0], "test/green/small.jpg"}
    assert [(row["suggested"], row["suspicion"]) for row in rows[-2:]] == [("rare", "0.000000")] * 2
    assert "are not judged: rare" in "".join(capsys.readouterr())
    assert "broken.jpg" in Path("audit/bad_files.txt").read_text()


@pytest.mark.slow
def test_a_pack_is_audited_like_its_files(photos, model):
    assert data_command("pack", photos, "pack") == 0
    assert with_issue(audit("pack", model), "wrong-label") >= set(SWAPPED)


def test_it_refuses_to_write_in_the_dataset(photos, capsys):
    assert data_command("audit", photos, "-o", photos / "out") == 2
    assert f"Give -o {photos}-audit" in capsys.readouterr().err and not (photos / "out").exists()


def test_it_refuses_a_model_that_has_learnt_the_labels(data, model, capsys):
    assert data_command("audit", data, "-a", model) == 2
    assert "has learnt the wrong labels too" in capsys.readouterr().err


def test_it_refuses_a_dataset_with_nothing_to_compare(model, capsys):
    assert data_command("audit", write_split(Path("few"), {"red": 9, "green": 2}), "-a", model) == 2
    assert "needs two classes with at least 3" in capsys.readouterr().err
    assert not Path("audit").exists()


def test_classes_that_the_features_cannot_tell_apart_get_no_clean_bill(model, capsys):
    audit(write_split(Path("alike"), {"first": 15, "second": 15}, seed=5), model)
    assert re.search("likely wrong labels +cannot tell", capsys.readouterr().out)
    assert "cannot tell" in Path("audit/audit.html").read_text()


def noisy_features(sizes, share):
    random, truth = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    values = 2 + random.normal(size=(len(sizes), 32))[truth] * 0.5 + random.normal(size=(len(truth), 32))
    is_wrong = random.random(len(truth)) < share
    return values, (truth + is_wrong) % len(sizes), is_wrong


def judged(values, labels, groups=None):
    features = Features(torch.arange(len(labels)), torch.from_numpy(labels), torch.from_numpy(values).half())
    groups = np.arange(len(labels)) if groups is None else groups
    return judge(features, labels.max() + 1, groups, torch.device("cpu"))


@pytest.mark.slow
def test_it_ranks_wrong_labels_better_than_one_out_of_fold_regression():
    values, labels, is_wrong = noisy_features([150] * 4, 0.15)
    folds = StratifiedKFold(shuffle=True, random_state=0)
    theirs = cross_val_predict(
        LogisticRegression(C=0.03), values - 2, labels, cv=folds, method="predict_proba"
    )
    ours = average_precision_score(is_wrong, judged(values, labels).suspicion)
    assert ours > average_precision_score(is_wrong, -theirs[np.arange(len(labels)), labels])


def test_copies_of_a_wrong_image_do_not_vouch_for_each_other():
    values, labels, _ = noisy_features([40, 40], 0)
    values[:8], labels[:8] = values[labels == 0].mean(0), 1
    assert judged(values, labels, np.where(np.arange(80) < 8, 0, np.arange(80))).is_wrong[:8].all()


def test_a_rare_class_is_not_taken_for_noise():
    values, labels, _ = noisy_features([300, 300, 12], 0)
    assert judged(values, labels).is_wrong[-12:].sum() <= 2


@pytest.mark.integration
def test_in_a_browser_a_user_searches_rejects_and_saves(audited):
    with (
        chromium() as browser,
        opened(browser, audited / "audit.html", width=360, color_scheme="dark") as page,
    ):
        assert not is_wider_than_the_window(page)
        assert set(texts(page, ".wrong code")) - {STRANGER} == set(SWAPPED)
        assert texts(page, ".leaks code") == list(LEAK[::-1])
        page.get_by_label("Search likely wrong labels").fill("<I>blue/was")
        assert texts(page, ".wrong dd") == [BLUE, "red"]
        page.locator(".wrong [data-reject-shown]").click()
        page.locator(".leaks [data-reject-shown]").click()
        page.locator(".strangers").get_by_label(f"Reject {STRANGER}").press("Space")
        assert texts(page, ".rejections span") == ["3 rejected"]
        with page.expect_download() as download:
            page.get_by_role("button", name="Save rejected.csv").press("Enter")
        rejected = Path(download.value.path()).read_text().splitlines()
    assert [line.partition(",")[0] for line in rejected] == [f"train/{BLUE}/was red.jpg", LEAK[0], STRANGER]
    assert set(rejected) < set((audited / "audit.csv").read_text().splitlines())
