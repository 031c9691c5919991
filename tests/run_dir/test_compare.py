"""`compare`: groups of seeds, their differences, and tables for a paper."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from scipy import stats
from support import command, csv_rows, data_command, tiny_flags

from dali_imagenet.cli.main import main

BASE, GAIN = [70.0, 70.4, 70.1], [71.9, 72.6, 72.2]
ODD_NAME = "[a]_b|c&d%e#f$g{h}~i^j\\input <b>*x*`y`--z"


@pytest.fixture(autouse=True)
def _no_drawing(request, monkeypatch):
    if request.node.get_closest_marker("draws") is None:
        monkeypatch.setattr("dali_imagenet.cli.plot.draw_groups", lambda groups, path: None)


def write_run(name, scores, ranks=1, **settings):
    """A run's folder without its checkpoints. A score of None is an epoch that was not validated."""
    Path(name).mkdir()
    Path(name, "config.yaml").write_text(
        yaml.safe_dump({"epochs": len(scores), "checkpoint": name} | settings)
    )
    lines = []
    for epoch, top1 in enumerate(scores, start=1):
        record = {"epoch": epoch, "train_loss": 1.0, "world_size": ranks}
        record |= {} if top1 is None else {"val_loss": 1.0, "val_top1": top1, "val_samples": 1000}
        lines.append(json.dumps(record) + "\n")
    Path(name, "metrics.jsonl").write_text("".join(lines))
    return name


def write_group(name, best, **settings):
    """Each run's last epoch scores 1 below its best."""
    return [
        write_run(f"{name}-{n}", [None, top1, top1 - 1], seed=n, **settings) for n, top1 in enumerate(best)
    ]


def compared(capsys, *arguments):
    capsys.readouterr()
    assert main(["compare", *arguments]) == 0
    return capsys.readouterr().out


def rows(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def test_groups_have_their_mean_spread_count_and_settings(capsys):
    shown = rows(compared(capsys, *write_group("base", BASE), *write_group("mix", GAIN, mixup=0.2)))
    assert shown[0] == ["base-*", "mix-*"]
    assert ["best top-1", "70.17 ± 0.21", "72.23 ± 0.35"] in shown
    assert ["last top-1", "69.17 ± 0.21", "71.23 ± 0.35"] in shown
    assert ["runs", "3", "3"] in shown
    assert [row for row in shown if row[0].startswith("--")] == [
        ["--seed", "0, 1, 2", "0, 1, 2"],
        ["--mixup", "0", "0.2"],
    ]


def test_the_interval_is_scipys_for_welchs_test(capsys):
    runs = [*write_group("base", BASE), *write_group("mix", [*GAIN, 73.5], lr=1e-7)]
    assert "mix-* against base-*: best top-1 is higher" in compared(capsys, *runs, "--table", "t.csv")
    base, mix = csv_rows("t.csv")
    interval = stats.ttest_ind([*GAIN, 73.5], BASE, equal_var=False).confidence_interval()
    assert [float(mix[f"best_difference_{end}"]) for end in ("low", "high")] == pytest.approx(
        interval, abs=1e-5
    )
    assert (base["best_difference"], mix["runs"], float(mix["lr"])) == ("", "4", 1e-7)


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([70.9, 69.8, 70.7], "within the noise"),
        ([60, 60, 60], "is lower"),
        ([99], "cannot tell with one seed"),
    ],
)
def test_it_claims_no_more_than_the_seeds_show(capsys, scores, verdict):
    assert verdict in compared(capsys, *write_group("base", BASE), *write_group("new", scores, lr=1))


def test_a_repeated_seed_is_no_evidence_and_starts_another_group(capsys):
    assert rows(compared(capsys, *write_group("old", BASE), *write_group("new", GAIN)))[0] == [
        "old-*",
        "new-*",
    ]


def test_an_unfinished_run_and_one_on_more_ranks_stay_out_of_the_mean(capsys):
    others = write_run("part", [None, 9], seed=3, epochs=3), write_run("wide", [9, 9, 9], ranks=8, seed=4)
    shown = rows(compared(capsys, *write_group("base", BASE), *others))
    assert ["epochs finished", "3", "2 of 3", "3"] in shown
    assert ["ranks", "1", "1", "8"] in shown


def test_runs_that_stopped_early_at_different_epochs_are_a_group(capsys):
    settings = {"epochs": 9, "early_stopping": 1}
    runs = write_run("a1", [5, 4], seed=1, **settings), write_run("a2", [5, 7, 6], seed=2, **settings)
    assert ["epochs finished", "2, 3"] in rows(compared(capsys, *runs))


def test_without_checkpoints_the_data_settings_tell_validation_sets_apart(capsys):
    runs = [write_run(f"s{n}", [50], val_split=0.1, split_seed=n) for n in (0, 1)]
    shown = compared(capsys, *runs)
    assert "Validation set 2: 1,000 samples. From --val-split 0.1 --split-seed 1" in shown
    assert "against" not in shown


def test_a_run_with_no_score_yet_and_a_log_alone_get_no_difference(capsys):
    runs = write_run("done", [50]), write_run("young", [None], epochs=5), write_run("bare", [60])
    Path("bare/config.yaml").unlink()
    shown = compared(capsys, *runs)
    assert ["best top-1", "50.00", "-"] in rows(shown) and ["best top-1", "60.00"] in rows(shown)
    assert "difference" not in shown and "not known what these were validated on" in shown


@pytest.mark.slow
def test_runs_on_other_validation_images_are_never_ranked_together(data, capsys):
    shutil.copytree(data, "set")
    quick = ["--loader", "torch", "-t", "-b", 48]
    assert command(*tiny_flags("set", "before", *quick)) == 0
    assert data_command("pack", "set", "pack") == 0
    assert command(*tiny_flags("pack", "packed", *quick)) == 0
    Path("set/val/red/0.jpg").rename("set/val/blue/99.jpg")  # the same folder, count and settings
    assert command(*tiny_flags("set", "after", *quick, "--seed", 1)) == 0
    shown = compared(capsys, "before", "after", "packed", "--table", "t.csv")
    assert "packed against before" in shown and "after against" not in shown
    sets = {row["group"]: row["validation_set"] for row in csv_rows("t.csv")}
    assert sets == {"before": "1", "packed": "1", "after": "2"}


@pytest.mark.slow
def test_it_tells_two_settings_apart_over_three_real_seeds(data, capsys):
    runs = {f"lr{lr}-{seed}": (lr, seed) for lr in (0, 0.3) for seed in range(3)}
    for name, (lr, seed) in runs.items():
        more = ["--lr", lr, "--seed", seed, "--best-metric", "loss", "--loader", "torch", "--val-every", 2]
        assert command(*tiny_flags(data, name, *more)) == 0
    assert "lr0.3-* against lr0-*: best loss is lower; last loss is lower." in compared(capsys, *runs)


def test_names_stay_text_in_markdown_and_csv(capsys):
    markdown = pytest.importorskip("markdown_it").MarkdownIt("js-default", {"html": True})
    runs = write_run(ODD_NAME, [50]), write_run("=1+1", [60], lr=1)
    for name in ("t.md", "t.csv"):
        compared(capsys, *runs, "--table", name)
    page = ElementTree.fromstring(f"<p>{markdown.render(Path('t.md').read_text())}</p>")
    assert [row[0].text for row in page.iter("tr")] == ["group", ODD_NAME, "=1+1"]
    assert [row["group"] for row in csv_rows("t.csv")] == [ODD_NAME, "'=1+1"]


def test_latex_has_its_special_characters_escaped(capsys):
    compared(capsys, *write_group("a", BASE), *write_group(ODD_NAME, [1, 2], lr=1), "--table", "t.tex")
    latex = Path("t.tex").read_text()
    assert r"{[}a{]}\_b\textbar{}c\&d\%e\#f\$g\{h\}" in latex and r"\input" not in latex
    assert r"70.17 $\pm$ 0.21" in latex and "$-$68.67" in latex


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_table_compiles(capsys):
    compared(capsys, *write_group("(a)", BASE), *write_group(ODD_NAME, GAIN, lr=1), "--table", "t.tex")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t.tex}\end{document}"
    Path("paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, stdin=subprocess.DEVNULL)


def test_a_table_needs_a_known_suffix_and_keeps_an_earlier_file(capsys):
    run = write_run("run", [50])
    assert main(["compare", run, "--table", "t.txt"]) == 2 and ".csv, .md or .tex" in capsys.readouterr().err
    Path("t.md").write_text("mine")
    compared(capsys, run, "--table", "t.md")
    assert Path("t.1.md").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.draws
def test_a_group_is_drawn_as_one_line_with_a_band():
    assert main(["plot", *write_group("base", BASE), write_run("one", [1, 2], lr=1), "-o", "p.svg"]) == 0
    svg = Path("p.svg").read_text()
    assert ">base-* (3 runs)<" in svg
    assert svg.count("fill: #1f77b4; fill-opacity: 0.2") == 3  # both losses, and the top-1
    assert "fill: #ff7f0e; fill-opacity" not in svg
