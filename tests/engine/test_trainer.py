import copy
from unittest import mock

import pytest
import torch
from support import tiny_plain, trainer_of
from torch.nn.functional import cross_entropy
from torchvision.models import GoogLeNetOutputs, InceptionOutputs

from dali_imagenet import Hook
from dali_imagenet.engine.task import ImageClassification
from dali_imagenet.precision.half import warn_once_of_slow_cpu
from dali_imagenet.precision.modes import choose_precision


def test_it_learns_what_a_plain_loop_learns():
    trainer = trainer_of(tiny_plain, sizes=(8, 8, 3))
    model = copy.deepcopy(trainer.model).to(memory_format=torch.contiguous_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)
    for images, labels in trainer.train_loader * 2:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    record = trainer.fit(2)[-1]
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    images, labels = map(torch.cat, zip(*trainer.val_loader, strict=True))
    assert record["val_loss"] == pytest.approx(cross_entropy(model(images), labels).item())
    assert record["val_top1"] == pytest.approx(100 * (model(images).argmax(1) == labels).sum().item() / 19)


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


def test_hooks_see_each_event_in_order_and_the_start_only_once():
    hook = mock.create_autospec(Hook, instance=True)
    trainer = trainer_of(sizes=(4, 4), hooks=[hook])
    trainer.fit(1)
    phase = ["on_phase_start", "on_step", "on_step", "on_phase_end"]
    assert [call[0] for call in hook.method_calls] == ["on_start", *phase, *phase, "on_epoch_end", "on_end"]
    resumed = trainer_of(hooks=[hook])
    resumed.load_state_dict(trainer.state_dict())
    resumed.fit(2)
    assert hook.on_start.call_count == 1 and hook.on_epoch_end.call_count == 2


def test_the_schedule_is_asked_at_every_step():
    schedule = mock.Mock(return_value=0.01)
    trainer_of(sizes=(4, 4), schedule=schedule).fit(2)
    assert [call.args[0] for call in schedule.call_args_list] == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(
    ("output", "losses"),
    [
        (lambda logits: logits, 1),
        (lambda logits: (torch.zeros(4, 7), logits), 1),
        (lambda logits: InceptionOutputs(logits, logits), 1.4),
        (lambda logits: GoogLeNetOutputs(logits, logits, logits), 1.6),
    ],
)
def test_auxiliary_heads_add_their_weighted_loss(output, losses):
    model = torch.nn.Linear(3, 3)
    images, labels = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    plain = cross_entropy(model(images), labels).item()
    model.register_forward_hook(lambda _, __, logits: output(logits))
    assert ImageClassification().step(model, (images, labels)).loss.item() == pytest.approx(losses * plain)
