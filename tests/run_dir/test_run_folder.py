"""The run folder: its lock, its logs, and the files of earlier runs."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support import (
    after_each_step,
    command,
    command_on_ranks,
    log_text,
    metrics,
    saved,
    snapshot,
    tiny_flags,
)


@pytest.mark.slow
def test_a_second_run_is_refused_the_folder_but_an_evaluation_is_not(data):
    outcomes = []

    def intrude(trainer, phase):
        if trainer.step == 12 and phase.name == "train":
            for more in ([], ["--resume", "auto"], ["-e", "--resume", "auto"]):
                outcomes.append(command_on_ranks(1, *tiny_flags(data, Path("run").absolute(), *more)))

    with after_each_step(intrude):
        assert command(*tiny_flags(data, "run")) == 0
    assert [statuses for statuses, _ in outcomes] == [[2], [2], [0]]
    assert f"Another run (process {os.getpid()} on " in outcomes[0][1]
    assert len(metrics("run")) == 2 and not list(Path("run").glob("earlier*"))


def test_a_file_system_without_links_or_locks(data, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr("fcntl.flock", unsupported)
    assert command(*tiny_flags(data, "run")) == 0 and "has no locks" in capsys.readouterr().err
    assert saved("run", "checkpoint.previous.pth.tar")["epoch"] == 1


@pytest.mark.parametrize("kept_bytes", [0, -5], ids=["lost", "cut short"])
def test_logs_of_a_killed_run_are_restored_from_its_checkpoint(data, kept_bytes):
    assert command(*tiny_flags(data, "run")) == 0
    before = log_text("run")
    for name in ("log.txt", "metrics.jsonl"):
        Path("run", name).write_bytes(Path("run", name).read_bytes()[:kept_bytes])
    assert command("--resume", "run", "--epochs", 3) == 0
    assert log_text("run").startswith(before) and [record["epoch"] for record in metrics("run")] == [1, 2, 3]


def test_logs_that_say_more_than_the_checkpoint_are_kept(data):
    assert command(*tiny_flags(data, "run", "--test")) == 0
    shutil.copy("run/checkpoint.pth.tar", "first_epoch")
    assert command("--resume", "run", "--epochs", 3) == 0
    shutil.copy("first_epoch", "run/checkpoint.pth.tar")
    assert command("--resume", "run") == 0
    assert (len(metrics("run")), len(metrics("run/earlier-1"))) == (2, 3)


def test_a_new_run_moves_the_earlier_one_aside(data, capsys):
    assert command(*tiny_flags(data, "run")) == 0
    before = {path.name: content for path, content in snapshot("run").items()}
    for _ in range(2):
        assert command(*tiny_flags(data, "run", "--test")) == 0
    assert {path.name: content for path, content in snapshot("run/earlier-1").items()} == before
    assert len(metrics("run")) == len(metrics("run/earlier-2")) == 1
    assert "run/earlier-1" in capsys.readouterr().out
