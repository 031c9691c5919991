"""The user docs are the promise of what keeps working, so their examples are run."""

import argparse
import re
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import timm.utils
import torch
from colour_tags import write_tagged
from sequence_data import write_speech, write_text
from support import REPOSITORY, command, tiny_flags

from dali_imagenet.cli.main import main
from dali_imagenet.config.dialects.command_line import read_command_line
from dali_imagenet.config.flags import parse_train_flags

PAGES = {path.stem: path.read_text() for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]}
# test_installing.py, test_extending.py and test_ray.py run the examples of three pages; the rest have none.
TESTED_ELSEWHERE = {"README", "getting-started", "extending", "ray", "architecture", "limits", "testing"}
SMALL = "-a tiny --crop-size 16 -b 8 --global-batch-size 8 --no-pretrained"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(block):
    """The arguments of each `dali-imagenet` command. Without its launcher, train_imagenet.py is `train`."""
    for line in block.replace("\\\n", " ").splitlines():
        if found := re.search(r"dali-imagenet (.*)|train_imagenet\.py(.*)", line.partition(" > ")[0]):
            yield shlex.split(found[1] or f"train {found[2]}", comments=True)


def shrunk(arguments):
    """A `train` for one epoch on one rank, with a tiny model unless it continues a run."""
    if arguments[:2] == ["data", "audit"]:
        return [*arguments, "-a", "RUN"]
    if arguments[0] != "train":
        return arguments
    line = re.sub(r"--nproc \d+", "", shlex.join(arguments))
    if not re.search("--resume (?!auto)", line):
        line += " -b 2 --model-kwargs hidden_size=8" if "--dnn" in line else f" {SMALL}"
    return shlex.split(f"{line} --test")


@pytest.fixture
def _placeholders(data):
    """The files that the examples name."""
    shutil.copytree(data, "DIR")
    shutil.copytree(data / "train", "photos")
    shutil.copy(data / "val/red/0.jpg", "photo.jpg")


def write_timms_run():
    model = timm.create_model("test_resnet", num_classes=3)
    args = argparse.Namespace(model="test_resnet", img_size=32, batch_size=16, epochs=2, sched="none")
    Path("timm-run").mkdir()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    timm.utils.CheckpointSaver(model, optimizer, args, checkpoint_dir="timm-run").save_checkpoint(0, 50.0)


def write_sequence_data():
    pytest.importorskip("soundfile")
    shutil.copy(write_text(Path("PTB")) / "ptb.valid.txt", "PTB/ptb.test.txt")
    (write_speech(Path("sounds")) / "sphinx").rename("AN4")


def write_tagged_photos():
    for folder, split, count in (("tagged", "images", 40), ("test", "images", 9)):
        write_tagged(folder, split, count, seed=count)
        Path(folder, "images.csv").rename(Path(folder, "labels.csv"))


PREPARATIONS = {
    "audit": lambda: command(*tiny_flags("photos", "RUN", "--test", "--val-split", 0.2)),
    "evaluation": lambda: command(*tiny_flags("DIR", "RUN", "--test")),
    "multi-label": write_tagged_photos,
    "other-trainers": write_timms_run,
    "sequences": write_sequence_data,
}


@pytest.mark.slow
@pytest.mark.draws
@pytest.mark.usefixtures("_placeholders")
@pytest.mark.parametrize("page", sorted(PAGES.keys() - TESTED_ELSEWHERE - {"python"}))
def test_the_first_example_of_a_page_runs(page):
    if page in PREPARATIONS:
        PREPARATIONS[page]()
    examples = list(commands(blocks(page, "sh")[0]))
    assert examples and [main(shrunk(arguments)) for arguments in examples] == [0] * len(examples)


@pytest.mark.usefixtures("_placeholders")
def test_the_first_python_example_runs(capsys):
    exec(blocks("python", "python")[0].replace('"resnet50"', '"tiny", crop_size=16, batch_size=8, epochs=1'))
    assert len(list(map(float, capsys.readouterr().out.splitlines()[-1].split()))) == 3


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_train_command_is_accepted_and_every_import_works(page):
    pytest.importorskip("nvidia.dali")
    for block in blocks(page, "sh"):
        for name, *arguments in commands(block):
            if name == "train" and "--help" not in arguments:
                flags = parse_train_flags(arguments)
                settings = {name: flags[name] for name in flags.keys() - {"nproc", "ray", "config"}}
                assert read_command_line(settings, {}).layers.given
    for block in blocks(page, "python"):
        for statement in re.findall(r"^from dali_imagenet\S* import [\w, ]+", block, re.MULTILINE):
            exec(statement, {})


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_to_a_file_and_a_heading(page):
    folder = REPOSITORY if page == "README" else REPOSITORY / "docs"
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (folder / target).exists(), target
        text = (folder / target).read_text() if target and anchor else PAGES[page]
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings
        ]
