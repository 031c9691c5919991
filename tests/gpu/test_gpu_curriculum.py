"""A vision transformer whose input grows, under CUDA graphs."""

import signal

import pytest
from support import after_each_step, assert_same_training, command, signalled

pytestmark = pytest.mark.gpu


def test_each_size_is_replayed_and_a_resume_is_exact(data):
    flags = [
        "-d",
        data,
        "--recipe",
        "deit-s-fast",
        "--crop-size",
        24,
        "--early-crop-sizes",
        16,
        "--epochs",
        2,
    ]
    flags += ["--model-kwargs", "depth=1", "embed_dim=48", "patch_size=8", "--global-batch-size", 12]
    flags += ["--loader", "torch", "--dali-cpu", "--no-triton", "--deterministic", "--val-every", 2]
    replayed = set()

    def note(trainer, phase):
        if phase.name == "train" and hasattr(trainer.train_loader, "epoch") and trainer.is_replaying:
            replayed.add(phase.batch[0].shape[-1])

    with after_each_step(note):
        assert command(*flags, "-c", "whole") == 0
    assert replayed == {16, 24}
    assert signalled(signal.SIGTERM, 3, *flags, "-c", "run") == 143
    assert command(*flags, "-c", "run", "--resume", "auto") == 0
    assert_same_training("whole", "run")
