"""The precision modes under the Trainer: dtypes, `auto`, clipping and overflows."""

import math

import pytest
import torch
from support import (
    tiny_plain,
    trainer_of,
)

from dali_imagenet import Hook
from dali_imagenet.precision.half import warn_once_of_slow_cpu
from dali_imagenet.precision.modes import choose_precision


@pytest.mark.parametrize(
    ("precision", "weight", "activation"),
    [
        ("fp16", torch.float16, torch.float16),
        ("amp", torch.float32, torch.float16),
        ("bf16", torch.float32, torch.bfloat16),
    ],
)
def test_half_precision_on_a_cpu_is_real_and_warns_once(precision, weight, activation, caplog, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    warn_once_of_slow_cpu.cache_clear()
    trainer, reference = trainer_of(tiny_plain, precision=precision), trainer_of(tiny_plain)
    torch.testing.assert_close(
        trainer.state_dict()["state_dict"], reference.model.state_dict(), rtol=0, atol=0
    )
    seen = set()
    trainer.model[0].register_forward_hook(
        lambda layer, _, output: seen.add((layer.weight.dtype, output.dtype))
    )
    trainer.fit(2), reference.fit(2)
    assert seen == {(weight, activation)} and caplog.text.count("slow") == 1
    torch.testing.assert_close(
        trainer.state_dict()["state_dict"], reference.model.state_dict(), rtol=0, atol=5e-3
    )


@pytest.mark.parametrize(
    ("device", "capable", "expected"),
    [("cpu", False, "fp32"), ("cpu", True, "bf16"), ("cuda", False, "amp"), ("cuda", True, "bf16")],
)
def test_auto_asks_the_hardware(device, capable, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: capable)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0) if capable else (7, 5))
    assert choose_precision("auto", torch.device(device)).name == expected


@pytest.mark.parametrize("precision", ["amp", "fp16"])
def test_clipping_sees_unscaled_gradients(precision):
    moved = []
    for mode in ("fp32", precision):
        trainer = trainer_of(sizes=(8,), precision=mode, clip_grad=0.01)
        trainer.optimizer.param_groups[0]["weight_decay"] = 0
        if trainer.precision.scaler:
            trainer.precision.scaler.scale.fill_(256)
        before = trainer.state_dict()["state_dict"]
        trainer.train_epoch()
        after = trainer.state_dict()["state_dict"]
        moved.append(
            torch.cat([(after[k] - before[k]).flatten() for k, _ in trainer.model.named_parameters()])
        )
    assert [change.norm().item() for change in moved] == pytest.approx([0.1 * 0.01] * 2, rel=1e-2)


@pytest.mark.parametrize("precision", ["fp16", "amp"])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_forward_overflow_is_skipped_and_leaves_statistics_and_the_logged_loss_finite(precision, bad_step):
    states, recorder = [], Hook()
    recorder.on_step = lambda trainer, _: states.append(trainer.state_dict())
    trainer = trainer_of(sizes=[8] * 4, precision=precision, hooks=[recorder])
    trainer.train_loader[bad_step][0].mul_(1e6)
    states.append(trainer.state_dict())
    assert math.isfinite(trainer.train_epoch()["loss"])
    before, after, later = (state["state_dict"] for state in states[bad_step : bad_step + 3])
    for key in ("0.weight", "1.running_mean", "1.running_var"):
        assert torch.equal(before[key], after[key]) and later[key].isfinite().all()
    assert not torch.equal(after["1.running_var"], later["1.running_var"])
    if bad_step == 0:
        assert not any(state["momentum_buffer"].any() for state in states[1]["optimizer"]["state"].values())
