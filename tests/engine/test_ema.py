"""The EMA of the weights, against torch's AveragedModel."""

import pytest
import torch
from support import (
    command,
    saved,
    tiny_flags,
    trainer_of,
)
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from dali_imagenet import Hook, Trainer
from dali_imagenet.engine.ema import ModelEma


def test_the_ema_is_torchs_and_validating_it_leaves_the_model_alone():
    class Peer(Hook):
        def on_start(self, trainer):
            self.average = AveragedModel(
                trainer.model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True
            )

        def on_step(self, trainer, phase):
            if phase.name == "train" and trainer.step % 2 == 1:
                self.average.update_parameters(trainer.model)

    trainer, without = trainer_of(ema=ModelEma(0.8, every=2), hooks=[peer := Peer()]), trainer_of()
    record = trainer.fit(3)[-1]
    assert record["val_loss"] == without.fit(3)[-1]["val_loss"] != record["ema_loss"]
    for key, tensor in peer.average.module.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(trainer.ema.weights[key], tensor)
    scored = Trainer(peer.average.module, val_loader=trainer.val_loader).validate()
    assert record["ema_loss"] == pytest.approx(scored["loss"])


def test_a_run_that_starts_from_an_ema_resumes_with_the_same_command(data):
    assert command(*tiny_flags(data, "first", "--ema-decay", 0.9)) == 0
    flags = tiny_flags(data, "run", "--weights", "first/model_best.pth.tar", "--use-ema", "--lr", 0)
    assert command(*flags, "--resume", "auto") == command(*flags, "--resume", "auto", "--epochs", 3) == 0
    ema = saved("first", "model_best.pth.tar")["state_dict_ema"]
    assert torch.equal(saved("run")["state_dict"]["0.weight"], ema["0.weight"])
