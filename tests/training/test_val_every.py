"""--val-every, and what reads the epochs that it leaves without a score."""

import signal
from pathlib import Path

import pytest
import torch
from support import (
    assert_same_training,
    command,
    metrics,
    saved,
    signalled,
    tiny_flags,
    train_on_ranks,
    trainer_of,
)

from dali_imagenet import Config, Hook, load_model, run
from dali_imagenet.checkpoint.ranking import Ranking
from dali_imagenet.config.dialects.command_line import read_command_line
from dali_imagenet.config.flags import parse_train_flags
from dali_imagenet.run_dir.logs import read_history


class Scores(Hook):
    """Gives each validation the next of these top-1 scores."""

    def __init__(self, *scores):
        self._scores = iter(scores)

    def on_phase_end(self, trainer, phase):
        if phase.name == "val":
            phase.figures["top1"] = float(next(self._scores))


class StopsAtOnce(Hook):
    def on_epoch_end(self, trainer, record):
        trainer.request_stop()


def flags(data, folder, *more):
    return tiny_flags(data, folder, "--loader", "torch", "-b", 24, *more)


def config(data, **settings):
    sizes = {"crop_size": 16, "batch_size": 24}
    return Config(data=data, checkpoint="run", arch="tiny", loader="torch", **sizes, **settings)


def scored(history, key="val_loss"):
    return [record["epoch"] for record in history if key in record]


def test_it_validates_every_n_epochs_and_the_last_and_learns_the_same(data, capsys):
    more = ["--epochs", 3, "--ema-decay", 0.5, "--best-metric", "top5"]
    assert command(*flags(data, "run", *more, "--val-every", 2)) == 0
    printed = capsys.readouterr()
    assert scored(metrics("run")) == scored(metrics("run"), "ema_top1") == [2, 3]
    assert scored(read_history(Path("run/log.txt"))) == [2, 3]
    assert "epoch 1/3: lr" in printed.out and "has failed" not in printed.err
    assert command(*flags(data, "each", *more)) == 0
    for key in ("state_dict", "state_dict_ema"):
        torch.testing.assert_close(saved("run")[key], saved("each")[key], rtol=0, atol=0)


def test_the_best_is_a_validated_epoch_and_patience_counts_validations(data):
    results = run(config(data, epochs=20, val_every=2, early_stopping=2), [Scores(10, 90, 20, 30)])
    assert results["top1"] == 90
    assert (saved("run", "model_best.pth.tar")["epoch"], saved("run")["epoch"]) == (4, 8)


def test_a_run_that_a_hook_stops_between_validations_is_scored(data):
    assert run(config(data, epochs=9, val_every=5), [Scores(70), StopsAtOnce()])["top1"] == 70
    assert [record["val_top1"] for record in metrics("run")] == [70]
    assert saved("run", "model_best.pth.tar")["epoch"] == 1 and Path("run/model_final.pth").exists()
    assert command("--resume", "run", "--loader", "torch", "-t") == 0
    assert not list(Path("run").glob("earlier*"))


def test_a_plateau_schedule_in_a_hook_sees_each_score_once():
    class Plateau(Hook):
        def on_epoch_end(self, trainer, record):
            if "val_loss" in record:
                scheduler.step(record["val_loss"])

    trainer = trainer_of(sizes=(4,), val_every=3, hooks=[Plateau()])
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizer)
    assert scored(trainer.fit(7)) == [3, 6, 7] and scheduler.last_epoch == 3


def test_timms_flag_for_it_is_taken():
    assert read_command_line(parse_train_flags(["--val-interval", "5"]), {}).layers.given.val_every == 5


def test_scores_from_before_a_new_validation_set_do_not_count_while_there_is_no_new_one():
    history = [{"epoch": 1, "val_loss": 0.1}, {"epoch": 2, "best_since": 1}]
    assert Ranking.of({}).best(history) is None
    assert Ranking.of({}).validations_without_gain(history) == 0


@pytest.mark.slow
def test_a_resume_is_exact_and_a_run_without_a_score_stands_for_its_last_weights(data):
    more = ["--epochs", 4, "--val-every", 3, "--resume", "auto", "--keep-checkpoints", 4]
    assert command(*flags(data, "whole", *more)) == 0
    assert signalled(signal.SIGTERM, 3, *flags(data, "run", *more)) == 143
    assert not Path("run/model_best.pth.tar").exists()
    assert torch.equal(load_model("run").model[0].weight, saved("run")["state_dict"]["0.weight"])
    assert signalled(signal.SIGTERM, 6, *flags(data, "run", *more), phase_name="val") == 143
    assert command(*flags(data, "run", *more)) == 0
    assert_same_training("whole", "run")
    assert not list(Path("run").glob("earlier*"))
    assert command(*flags(data, "run", *more, "--resume", 1)) == 0  # back to an epoch without a score
    assert_same_training("whole", "run")


@pytest.mark.slow
def test_a_run_that_is_shortened_to_an_epoch_without_a_score_gets_one_or_is_refused(data, capsys):
    more = ["--epochs", 4, "--val-every", 4, "--keep-checkpoints", 1]
    assert signalled(signal.SIGTERM, 3, *flags(data, "run", *more)) == 143
    assert command("--resume", "run", "--epochs", 1) == 2
    assert "Give --epochs 2." in capsys.readouterr().err
    assert command("-c", "run", "--resume", 1, "--epochs", 1) == 0
    assert scored(metrics("run")) == [1] and saved("run")["step"] == 2


@pytest.mark.slow
def test_tensorboard_gets_only_the_scores_that_there_are(data):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert command(*flags(data, "run", "--epochs", 3, "--val-every", 2, "--tensorboard")) == 0
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("val/top1")] == [4, 6]
    assert len(events.Scalars("train/top1")) == 3


@pytest.mark.integration
def test_on_two_ranks_it_learns_the_same(data):
    for folder, every in (("run", 3), ("each", 1)):
        train_on_ranks(2, *flags(data, folder, "-b", 12, "--epochs", 3, "--val-every", every))
    torch.testing.assert_close(saved("run")["state_dict"], saved("each")["state_dict"], rtol=0, atol=0)
