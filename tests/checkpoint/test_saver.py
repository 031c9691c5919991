"""Saving checkpoints: when, in the background, on a full disk, after damage, and never after divergence."""

import math
import os
import re
import resource
import signal
import threading
import time
import zipfile
from pathlib import Path

import pytest
import torch
from support import (
    after_each_step,
    assert_same_training,
    command,
    command_on_ranks,
    metrics,
    saved,
    signalled,
    snapshot,
    tiny_flags,
    wait_until,
)

from dali_imagenet.checkpoint.schema import Format3

LATEST = Path("run/checkpoint.pth.tar")


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        tensor = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    path.write_bytes(path.read_bytes().replace(tensor, bytes([tensor[0] ^ 1]) + tensor[1:]))


DAMAGES = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "one bit": flip_a_weight,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("step", [8, None], ids=["mid-epoch", "epoch's end"])
@pytest.mark.slow
def test_auto_falls_back_from_a_damaged_file_and_keeps_it(data, capsys, damage, step):
    assert command(*tiny_flags(data, "whole", "--epochs", 3)) == 0
    signalled(signal.SIGTERM, step, *tiny_flags(data, "run"))
    DAMAGES[damage](LATEST)
    damaged = LATEST.read_bytes()
    assert command("--resume", LATEST, "--epochs", 3) == 2
    capsys.readouterr()
    assert command(*tiny_flags(data, "run", "--resume", "auto", "--epochs", 3)) == 0
    assert f"warning: Damaged: {LATEST}. Continuing from run/" in capsys.readouterr().err
    assert_same_training("whole", "run")
    assert Path("run/earlier-1", LATEST.name).read_bytes() == damaged


def test_auto_never_starts_from_scratch_over_checkpoints_that_it_cannot_read(data, capsys):
    assert command(*tiny_flags(data, "run")) == 0
    torch.save({**saved("run"), "format_version": 99}, LATEST)
    assert command(*tiny_flags(data, "run", "--resume", "auto")) == 2 and "Upgrade" in capsys.readouterr().err
    for path in Path("run").glob("*.tar"):
        DAMAGES["cut"](path)
    before = snapshot("run")
    assert command(*tiny_flags(data, "run", "--resume", "auto")) == 2 and "damaged" in capsys.readouterr().err
    assert snapshot("run") == before


def _fill_the_disk(*arguments):
    def fill(trainer, phase):
        if trainer.step == 8:
            wait_until(lambda: metrics("run"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with after_each_step(fill):
        return command(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_stops_every_rank_and_leaves_the_last_checkpoint(data, ranks):
    flags = tiny_flags(data, "run", "-b", 8 // ranks, "--epochs", 50, "--checkpoint-every", 9)
    statuses, errors = command_on_ranks(ranks, *flags, function=_fill_the_disk)
    assert (
        statuses == [2] * ranks
        and errors.count("error: Cannot write run/checkpoint.pth.tar: File too large") == 1
    )
    assert saved("run")["step"] == 6 and not list(Path("run").glob(".*"))
    assert command("-c", "run", "--resume", "auto", "--epochs", 2) == 0 and len(metrics("run")) == 2


def test_snapshots_are_pruned_and_resumed_by_number(data):
    def kept(folder):
        return {path.name: saved(folder, path.name)["epoch"] for path in Path(folder).glob("epoch-*")}

    assert command(*tiny_flags(data, "run", "--epochs", 11, "--keep-checkpoints", 3, "-b", 24)) == 0
    assert kept("run") == {f"epoch-{epoch}.pth.tar": epoch for epoch in (9, 10, 11)}
    assert command("-c", "run", "--resume", 9, "--test") == 0
    assert set(kept("run").values()) == {9, 10} and set(kept("run/earlier-1").values()) == {10, 11}
    assert command("-c", "run", "--resume", "latest") == 0 and len(metrics("run")) == 11
    assert command(*tiny_flags(data, "run", "--test")) == 0 and kept("run") == {}


def nan_loss_from(step):
    def poison(trainer, phase):
        if trainer.step == step and phase.name == "train":
            trainer.model.register_forward_hook(lambda _, __, logits: logits * math.nan)

    return after_each_step(poison)


def overflowing_gradients_from(step):
    def poison(trainer, phase):
        if trainer.step == step and phase.name == "train":
            trainer.model[0].weight.register_hook(lambda gradient: gradient * math.inf)

    return after_each_step(poison)


@pytest.mark.parametrize(
    ("poison", "flags", "message"),
    [
        (nan_loss_from, "", "the loss is NaN|is no longer finite"),
        (nan_loss_from, "--checkpoint-every 1 -p 1000", "is no longer finite"),
        (nan_loss_from, "--fp16 --checkpoint-every 1", "the last 3. steps all overflowed.*has fallen to 1"),
        (overflowing_gradients_from, "--precision amp", "has fallen to 1"),
        (overflowing_gradients_from, "--fp16 --static-loss-scale 8", "loss scale is 8.*--dynamic-loss-scale"),
    ],
)
@pytest.mark.slow
def test_a_run_that_can_no_longer_learn_stops_and_keeps_its_last_good_checkpoint(
    data, capsys, poison, flags, message
):
    with poison(49):
        assert command(*tiny_flags(data, "run", "-b", 1, "--lr", 0.01, "--epochs", 9, *flags.split())) == 2
    assert re.search(f"error: Training diverged in epoch 2: .*({message})", capsys.readouterr().err)
    assert saved("run")["step"] in (48, 49) and len(metrics("run")) == 1
    assert command("--resume", "run", "--test") == 0 and math.isfinite(metrics("run")[1]["val_loss"])


def test_in_short_epochs_a_nan_loss_is_caught_before_the_save(data):
    with nan_loss_from(7):
        assert command(*tiny_flags(data, "run", "--fp16")) == 2
    assert saved("run")["step"] == 6


def test_a_diverged_epoch_never_replaces_a_checkpoint(data, capsys):
    assert command(*tiny_flags(data, "run")) == 0
    before = Path("run/checkpoint.pth.tar").read_bytes()
    assert command("--resume", "run", "--epochs", 3, "--lr", 1e30) == 2
    assert "diverged in epoch 3" in capsys.readouterr().err
    assert Path("run/checkpoint.pth.tar").read_bytes() == before and len(metrics("run")) == 2
    assert command("--resume", "run", "--epochs", 3) == 0 and metrics("run")[-1]["lr"] == 0.1


def test_saves_come_by_steps_and_by_the_clock(data, monkeypatch):
    steps = []
    monkeypatch.setattr(
        "dali_imagenet.run_dir.saver.Saver.start", lambda _, state: steps.append(state["step"])
    )
    assert command(*tiny_flags(data, "run", "--checkpoint-every", 5)) == 0
    assert steps == [5, 6, 10, 12]
    steps.clear()
    monkeypatch.setattr(
        "dali_imagenet.hooks.checkpoints.time", clock := type("Clock", (), {"time": time.time})
    )
    clock.monotonic = lambda: 0

    def tick(trainer, phase):
        clock.monotonic = lambda: trainer.step * 250

    with after_each_step(tick):
        assert command(*tiny_flags(data, "run", "--test", "-b", 6)) == 0
    assert steps == [3, 6, 8]


def test_the_loop_continues_while_a_save_is_written(data, monkeypatch):
    has_gone_on, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *arguments: has_gone_on.wait(60) and save(*arguments))
    weights = {}

    def note(trainer, phase):
        weights[trainer.step] = trainer.model[0].weight.detach().clone()
        if trainer.step == 6:
            has_gone_on.set()

    with after_each_step(note):
        assert command(*tiny_flags(data, "run", "--test", "--checkpoint-every", 4)) == 0
    assert torch.equal(saved("run", "checkpoint.previous.pth.tar")["state_dict"]["0.weight"], weights[4])


def test_a_checkpoint_has_the_keys_of_its_schema_and_no_others(data):
    assert command(*tiny_flags(data, "run", "--test", "--ema-decay", 0.9, "--val-split", 0.2)) == 0
    assert saved("run").keys() == Format3.__annotations__.keys() - {
        "task",
        "first_class_number",
        "best_since",
        "teacher",
        "objective",
        *("thresholds", "thresholds_ema", "tuned_on", "class_scores", "class_scores_ema"),  # only with tags
    }
