"""report.html: its figures, its pictures, who may read it, and its use in a browser."""

import base64
import html
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import chromium, is_wider_than_the_window, opened, texts
from PIL import Image
from scipy import stats
from support import command_on_ranks, csv_rows, evaluate
from torch import nn

from dali_imagenet.evaluation.intervals import balanced_interval, mean_interval, proportion_interval
from dali_imagenet.evaluation.metrics import Predictions
from dali_imagenet.evaluation.mistakes import Mistakes
from dali_imagenet.models import register_model
from dali_imagenet.pages.pictures import data_urls

ODD = "<img src=x onerror=alert(1)>'\"&"
CLASSES = [ODD, "green", "red"]
COLOURS = {ODD: (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}


@register_model
def by_channel(num_classes):
    return nn.Sequential(nn.AvgPool2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def paint(path, colour):
    """A wide picture, whose black ends the centre crop cuts off."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (96, 32))
    image.paste(colour, (24, 0, 72, 32))
    image.save(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three red images are labelled green, and one green image is labelled red."""
    folder = tmp_path_factory.mktemp("report")
    for name, colour in COLOURS.items():
        for number in range(12):
            paint(folder / f"val/{name}/{number}.png", colour)
    for name, red in {"faint": 90, "strong": 250, f"middle{ODD}": 170}.items():
        paint(folder / f"val/green/{name}.png", (red, 20, 20))
    paint(folder / "val/red/green.png", (20, 120, 20))
    torch.save({"3.weight": torch.eye(3).flip(0), "3.bias": torch.zeros(3)}, folder / "weights.pth")
    (folder / "classes.json").write_text(json.dumps(CLASSES))
    return folder


def arguments(folder, *more):
    model = [folder / "weights.pth", *more, "-a", "by_channel", "--class-map", folder / "classes.json"]
    return [*model, "--crop-size", 16, "--device", "cpu"]


@pytest.fixture(scope="module")
def report(folder):
    shutil.copytree(folder / "val/red", folder / "reds/red")
    sets = [folder / "val", folder / "reds"]
    assert evaluate(*arguments(folder, *sets, "-o", folder, "--predictions", folder / "rows.csv")) == 0
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def cards(report):
    """The pictures of each card, by its path."""
    found = re.findall(r"<figure.*?</figure>", Path(report).read_text(), re.DOTALL)
    return {
        html.unescape(re.search("<code>(.*)</code>", card)[1]): [
            Image.open(io.BytesIO(base64.b64decode(url))) for url in re.findall('base64,([^"]*)', card)
        ]
        for card in found
    }


def test_a_picture_is_the_crop_that_the_model_saw(report):
    pixels = np.asarray(cards(report)["green/strong.png"][0], float)
    assert pixels.shape == (16, 16, 3)
    assert np.abs(pixels - (250, 20, 20)).max() < 8


def test_it_holds_the_mistakes_and_few_other_pictures(report):
    mistakes = {"green/faint.png", "green/strong.png", f"green/middle{ODD}.png", "red/green.png"}
    assert set(cards(report)) == {*mistakes, f"{ODD}/0.png", f"{ODD}/1.png"}


def test_it_has_no_outside_link(report):
    assert not re.search(r"https?:|href=\"(?!data:|#)", report.read_text())


@pytest.mark.parametrize(("mode", "expected"), [(0o700, 0o600), (0o750, 0o640)])
def test_it_has_no_more_readers_than_the_images(folder, monkeypatch, mode, expected):
    # pytest's own folders are private, and would hide the difference.
    monkeypatch.setattr(Path, "parents", property(lambda path: ()))
    shutil.copytree(folder / "val", "val")
    Path("val/red").chmod(mode)
    assert evaluate(*arguments(folder, "val")) == 0
    assert Path("report.html").stat().st_mode & 0o777 == expected


def test_an_earlier_report_keeps_the_number_of_its_results(folder):
    Path("results.1.json").write_text("the first")
    Path("results.json").write_text("the second")
    Path("report.html").write_text("the second")
    assert evaluate(*arguments(folder, folder / "val")) == 0
    assert Path("results.2.json").read_text() == Path("report.2.html").read_text() == "the second"


def test_a_name_that_is_not_utf8_is_shown_escaped(folder):
    shutil.copytree(folder / "val", "val")
    Path("val/red/green.png").rename(os.fsdecode(b"val/red/\xe9\x1b.png"))
    assert evaluate(*arguments(folder, "val")) == 0
    assert r"red/\udce9\x1b.png" in cards("report.html")


def test_predictions_cannot_take_its_name(folder, capsys):
    assert evaluate(*arguments(folder, folder / "val", "--predictions", "report.html")) == 2
    assert "would overwrite" in capsys.readouterr().err


def _evaluate_on_a_rank(*given):
    """A rank imports the module of its function, and so registers the model."""
    return evaluate(*given)


@pytest.mark.slow
def test_two_ranks_show_the_same_pictures(folder, report):
    given = arguments(folder, folder / "val", "-o", Path.cwd(), "-b", 4)
    statuses, errors = command_on_ranks(2, *given, function=_evaluate_on_a_rank)
    assert statuses == [0, 0], errors
    assert cards("report.html").keys() == cards(report).keys()


@pytest.mark.parametrize(("right", "count"), [(0, 1), (7, 7), (36, 40), (38_000, 50_000)])
def test_the_interval_of_an_accuracy_is_wilsons(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert proportion_interval(right / count, count)[1:] == pytest.approx(tuple(expected), abs=1e-6)


def test_the_other_intervals_hold_the_truth_nineteen_times_in_twenty():
    random, counts, truths = np.random.default_rng(0), np.array([200, 40, 10]), np.array([0.95, 0.8, 0.7])
    balanced = [balanced_interval(random.binomial(counts, truths) / counts, counts) for _ in range(1000)]
    means = [mean_interval(own.mean(), own, 400) for own in random.exponential(size=(1000, 400))]
    assert 0.93 < np.mean([low <= truths.mean() <= high for _, low, high in balanced]) < 0.98
    assert 0.93 < np.mean([low <= 1 <= high for _, low, high in means]) < 0.98


def test_each_of_imagenets_classes_gets_its_three_most_confident_mistakes():
    random, labels = np.random.default_rng(0), np.arange(50_000) % 1000
    best, confidence = random.integers(0, 1000, (50_000, 1)), random.random(50_000, np.float32)
    mistakes = Mistakes(Predictions(np.arange(50_000), labels, best, confidence, confidence))
    shown = mistakes.choose(list(mistakes.of_pair)[:100], 3000)
    wrong = np.flatnonzero((labels == 7) & (best[:, 0] != 7))
    assert shown.of_class[7] == wrong[np.argsort(-confidence[wrong])][:3].tolist()
    assert len(shown.of_class) == 1000 and len(shown.rows()) < 3500


def test_pictures_that_do_not_compress_still_fit_their_budget():
    noise = list(np.random.default_rng(0).integers(0, 256, (100, 64, 64, 3), np.uint8))
    assert 50_000 < sum(map(len, data_urls(noise, 100_000))) <= 100_000


@pytest.mark.integration
def test_a_browser_shows_the_scores_and_sorts_and_searches_the_classes(browser, report):
    with opened(browser, report) as page:
        assert texts(page, ".tile")[0].split() == ["Top-1", "90.00%", "76.95", "to", "96.04"]
        assert texts(page, ".classes .name") == ["green", "red", ODD]
        page.get_by_role("button", name="Accuracy").click()
        assert texts(page, ".classes .name") == [ODD, "red", "green"]
        page.locator(".classes").get_by_role("button", name="Images").click()
        assert texts(page, ".classes tbody td:nth-child(4)") == ["12", "13", "15"]
        page.get_by_role("searchbox", name="Search classes").fill("RED")
        assert texts(page, ".classes .name") == ["red"]
        page.locator("nav button").last.click()
        assert texts(page, ".tile strong")[0] == "92.31%"
        assert texts(page, ".matrix thead th") == ["red", "(another class)"]


@pytest.mark.integration
def test_a_click_on_a_class_a_pair_or_a_cell_shows_its_pictures(browser, report):
    reds = ["green/strong.png", f"green/middle{ODD}.png", "green/faint.png"]
    with opened(browser, report) as page:
        assert texts(page, ".pairs .name") == ["green → red", "red → green"]
        for name, paths in [
            ("green → red", reds),
            ("green as red: 3", reds),
            ("green", [*reds, "red/green.png"]),
        ]:
            page.get_by_role("button", name=name, exact=True).click()
            assert texts(page, "dialog code") == paths
            assert texts(page, "dialog dd")[0] == "green" and texts(page, "dialog dd")[1].startswith("red ")
            heat_map = page.locator("dialog img[alt^=Heat]").first
            assert heat_map.evaluate("image => image.decode().then(() => image.naturalWidth)") == 16
            page.get_by_role("button", name="Close").click()


@pytest.mark.integration
def test_it_works_by_keyboard_on_a_dark_phone(browser, folder, report):
    with opened(browser, report, width=360, color_scheme="dark") as page:
        assert not is_wider_than_the_window(page)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 20, 24)"
        page.get_by_role("searchbox", name="Search classes").focus()
        for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):  # past the three headings that a phone shows
            page.keyboard.press(key)
        assert texts(page, "dialog h2") == ["green"]
        for key in ("Escape", "Tab", "Enter"):
            page.keyboard.press(key)
        assert texts(page, "dialog h2") == ["red"]
        page.keyboard.press("Escape")

        page.get_by_role("slider").press("End")
        threshold, kept, accuracy = map(float, re.findall(r"\d+\.\d+", texts(page, "output")[0]))
    rows = [row for row in csv_rows(folder / "rows.csv") if row["set"].endswith("val")]
    hits = [row["label"] == row["prediction"] for row in rows if float(row["confidence"]) >= threshold]
    assert (kept, accuracy) == pytest.approx((100 * len(hits) / len(rows), 100 * np.mean(hits)), abs=0.06)


@pytest.mark.integration
def test_a_long_list_of_classes_is_shown_on_request(browser):
    for number in range(40):
        paint(Path(f"val/class {number}/0.png"), (6 * number, 0, 0))
    torch.save({"3.weight": torch.eye(40, 3), "3.bias": torch.zeros(40)}, "weights.pth")
    Path("classes.json").write_text(json.dumps([f"class {number}" for number in range(40)]))
    assert evaluate(*arguments(Path(), "val")) == 0
    with opened(browser, "report.html") as page:
        assert len(texts(page, ".classes .name")) == 12 and not texts(page, ".matrix")
        page.get_by_label("Search classes").fill("class 39")
        assert texts(page, ".classes .name") == ["class 39"]
        page.get_by_label("Search classes").fill("")
        page.locator(".classes").get_by_role("button", name="Show all").click()
        page.get_by_role("button", name="Class", exact=True).click()
        assert texts(page, ".classes .name") == [f"class {number}" for number in range(40)]
