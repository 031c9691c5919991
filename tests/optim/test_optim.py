"""Schedules, optimizers, losses and the moving average, against torch's and timm's."""

import copy
import signal

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import (
    assert_same_training,
    command,
    evaluation,
    metrics,
    on_ranks,
    saved,
    signalled,
    tiny_flags,
    train_on_ranks,
    trainer_of,
)
from timm.loss import BinaryCrossEntropy, SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler, MultiStepLRScheduler
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from dali_imagenet import Config, Hook, Trainer
from dali_imagenet.distributed.sync_bn import with_sync_batch_norm
from dali_imagenet.engine.ema import ModelEma
from dali_imagenet.jobs.setup import make_task
from dali_imagenet.optim.fused import restore_optimizer, step_unless
from dali_imagenet.optim.registry import make_optimizer, make_schedule, parameter_groups
from dali_imagenet.utils.schedules import progressive_size

STEPS = 7


def our_rates(config, batch=None):
    schedule = make_schedule(config, batch or config.global_batch_size or 256, STEPS)
    return [schedule(epoch + step / STEPS) for epoch in range(config.epochs) for step in range(STEPS)]


def torchs_rates(lr, make, count):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr)
    scheduler, rates = make(optimizer), []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def timms_rates(kind, lr, count, **options):
    scheduler = kind(torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr), **options)
    return [scheduler._get_lr(time)[0] for time in range(count)]


def test_the_recipes_rates_are_those_of_their_sources():
    def v2(optimizer):
        parts = [
            lr_scheduler.LinearLR(optimizer, 0.01, total_iters=5),
            lr_scheduler.CosineAnnealingLR(optimizer, 595),
        ]
        return lr_scheduler.SequentialLR(optimizer, parts, [5])

    a3 = {"t_initial": 95, "lr_min": 1e-6, "warmup_t": 5, "warmup_lr_init": 1e-6, "warmup_prefix": True}
    by_epoch = {
        "torchvision-v1": torchs_rates(0.1, lambda optimizer: lr_scheduler.StepLR(optimizer, 30), 90),
        "torchvision-v2": torchs_rates(0.5, v2, 600),
        "timm-a3": timms_rates(CosineLRScheduler, 0.008, 100, **a3),
        "cifar10": torchs_rates(0.1, lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [82, 123]), 164),
    }
    for name, rates in by_epoch.items():
        assert our_rates(Config(recipe=name)) == pytest.approx(np.repeat(rates, STEPS), rel=1e-6), name
    ffcv = np.interp(np.arange(24 * STEPS) / STEPS, [0, 2, 24], [1.7e-4, 1.7, 0])
    assert our_rates(Config(recipe="fast")) == pytest.approx(ffcv)
    drops = [epoch * STEPS + 1 for epoch in (30, 60, 80)]  # timm drops one step early
    options = {"decay_t": drops, "decay_rate": 0.1, "warmup_t": 5 * STEPS, "warmup_lr_init": 0.1}
    goyal = timms_rates(MultiStepLRScheduler, 3.2, 90 * STEPS, warmup_prefix=False, **options)
    assert our_rates(Config(recipe="large-batch"), 8192) == pytest.approx(goyal)


@pytest.mark.parametrize(("update", "count", "repeats"), [("step", 20 * STEPS, 1), ("epoch", 20, STEPS)])
@pytest.mark.parametrize("name", ["one-cycle", "cosine", "linear"])
def test_schedules_are_torchs_by_step_and_by_epoch(name, update, count, repeats):
    peers = {
        "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.4, count, cycle_momentum=False),
        "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, count, 0.004),
        "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.01, count),
    }
    config = Config(schedule=name, lr=0.4, min_lr=0.004, epochs=20, lr_update=update)
    assert our_rates(config) == pytest.approx(np.repeat(torchs_rates(0.4, peers[name], count), repeats))


def test_the_size_grows_as_in_ffcv():
    assert list(map(progressive_size(160, 192, 17, 20), range(24))) == [160] * 19 + [192] * 5
    assert list(map(progressive_size(96, 224, 0, 4), range(5))) == [96, 128, 160, 192, 224]


@pytest.mark.parametrize("clip", [0, 0.05])
@pytest.mark.parametrize("name", ["sgd", "adamw", "lars", "lamb"])
def test_training_equals_a_plain_loop_with_timms_optimizer(name, clip):
    config = Config(
        optimizer=name, nesterov=name == "sgd", lr=0.02, weight_decay=0.1, no_decay="norms-and-biases"
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))
    peer, batches = (
        copy.deepcopy(model),
        [(torch.randn(8, 3, 2, 2), torch.randint(3, (8,))) for _ in range(6)],
    )
    Trainer(model, make_optimizer(config, model), batches, clip_grad=clip).train_epoch()
    optimizer = create_optimizer_v2(peer, name, lr=0.02, weight_decay=0.1, momentum=0.9)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(peer(images), labels).backward()
        nn.utils.clip_grad_norm_(peer.parameters(), clip or float("inf"))
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), peer.state_dict())


@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_lars_and_lamb_take_up_timms_state_and_skip_an_overflow_whole(name):
    """Released runs saved timm's optimizers."""
    torch.manual_seed(0)
    peer = nn.Sequential(nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40)).to(memory_format=torch.channels_last)
    theirs = create_optimizer_v2(peer, name, lr=0.02, weight_decay=0.1, momentum=0.9)

    def step(model, optimizer, seed, found_inf=0.0):
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) / (1 - found_inf)
        step_unless(torch.tensor(found_inf), optimizer)

    for seed in range(3):
        step(peer, theirs, seed)
    model = copy.deepcopy(peer)
    ours = make_optimizer(
        Config(optimizer=name, lr=0.02, weight_decay=0.1, no_decay="norms-and-biases"), model
    )
    ours.param_groups.reverse()  # timm puts those without decay first
    restore_optimizer(ours, copy.deepcopy(theirs.state_dict()))
    for seed in range(3, 6):
        step(model, ours, seed, found_inf=1.0)
        step(model, ours, seed)
        step(peer, theirs, seed)
    torch.testing.assert_close(model.state_dict(), peer.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_norms_alone_are_spared_as_in_torchvision():
    model = torchvision.models.resnet18()
    norms, others = torchvision.ops._utils.split_normalization_params(model)
    decayed, spared = parameter_groups(model, "norms")
    assert (set(decayed["params"]), set(spared["params"]), spared["weight_decay"]) == (
        set(others),
        set(norms),
        0,
    )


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


def test_losses_are_timms_on_labels_and_on_mixed_targets():
    torch.manual_seed(0)
    logits, labels = torch.randn(6, 5), torch.randint(5, (6,))
    mixed, smoothed = (timm.data.mixup.mixup_target(labels, 5, 0.7, smoothing) for smoothing in (0, 0.1))

    def ours(**settings):
        return make_task(Config(label_smoothing=0.1, **settings), 5, torch.device("cpu")).criterion

    torch.testing.assert_close(
        ours()(logits, labels), timm.loss.LabelSmoothingCrossEntropy(0.1)(logits, labels)
    )
    torch.testing.assert_close(ours()(logits, mixed), SoftTargetCrossEntropy()(logits, smoothed))
    for threshold in (None, 0.2):
        own, peer = ours(loss="bce", bce_threshold=threshold), BinaryCrossEntropy(0.1, threshold)
        torch.testing.assert_close(own(logits, labels), peer(logits, labels))
        torch.testing.assert_close(own(logits, mixed), peer(logits, smoothed))


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixed_targets_say_how_much_of_each_image_is_there(kind):
    labels, shares = torch.arange(4), set()
    images = labels.float().view(4, 1, 1, 1).expand(4, 3, 16, 16)
    mix = make_task(Config(**{kind: 1.0}), 4, torch.device("cpu")).mix
    for seed in range(20):
        torch.manual_seed(seed)
        mixed, targets = mix(images, labels)
        torch.testing.assert_close(mixed.mean((1, 2, 3)), targets @ labels.float())
        shares.add(targets[0, 0].item())
    assert len(shares) > 10


def test_the_average_is_torchs_and_validating_it_leaves_the_model_alone():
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


EVERYTHING = (
    "--schedule cosine --warmup-epochs 0.5 --no-decay --clip-grad 1 --ema-decay 0.9 --mixup 0.2 --cutmix 1"
)
EVERYTHING += (
    " --random-erase 0.5 --repeats 2 --label-smoothing 0.1 --start-crop-size 12 --resize-span 0 0.5 --lr 0.01"
)


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer lamb --loss bce --auto-augment randaugment --loader torch --fp16",
        "--optimizer adamw --auto-augment trivialaugment --loader dali --precision amp",
        "--optimizer lars --crop-padding 2 --loader torch --nsteps-update 2 -b 4",
    ],
)
def test_with_every_option_a_resume_is_exact_and_evaluation_gives_the_logged_figures(data, flags):
    settings = [*EVERYTHING.split(), *flags.split(), "--resume", "auto"]
    assert command(*tiny_flags(data, "whole", *settings)) == 0
    for step, phase in ((2, "train"), (6, "val"), (9, "train")):
        assert signalled(signal.SIGTERM, step, *tiny_flags(data, "run", *settings), phase_name=phase) == 143
    assert command(*tiny_flags(data, "run", *settings)) == 0
    assert_same_training("whole", "run")
    torch.testing.assert_close(
        saved("run")["state_dict_ema"], saved("whole")["state_dict_ema"], rtol=0, atol=0
    )
    loader = settings[settings.index("--loader") + 1]
    for prefix, more in (("val", []), ("ema", ["--use-ema"])):
        assert command("-e", "--resume", "run", "--loader", loader, *more) == 0
        assert evaluation("run")["loss"] == metrics("run")[-1][f"{prefix}_loss"]


def test_what_shapes_the_saved_state_cannot_change_on_a_resume(data, capsys):
    assert command(*tiny_flags(data, "run", "--epochs", 1)) == 0
    for flags in (["--optimizer", "adamw"], ["--no-decay"], ["--blurpool"], ["--recipe", "mnist"]):
        assert command("--resume", "run", "--epochs", 2, *flags) == 2
        assert f"{flags[0]} cannot change within a run" in capsys.readouterr().err
    assert command("-e", "--resume", "run", "--use-ema") == 2
    assert "holds no moving average" in capsys.readouterr().err


def _normed(synced):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), timm.layers.BatchNormAct2d(4), nn.BatchNorm2d(4))
    images, weights = torch.randn(8, 3, 5, 5), torch.randn(8, 4, 5, 5)
    share = [slice(0, 3), slice(3, 8)][torch.distributed.get_rank()] if synced else slice(None)
    model = with_sync_batch_norm(model) if synced else model
    (model(images[share]) * weights[share]).sum().backward()
    return [parameter.grad for parameter in model.parameters()], dict(model.state_dict())


@pytest.mark.slow
def test_sync_bn_on_uneven_shares_is_batch_norm_on_the_whole(data):
    (first, state), (second, _) = on_ranks(2, _normed, True)
    gradients, expected = _normed(False)
    torch.testing.assert_close(
        [a + b for a, b in zip(first, second, strict=True)], gradients, atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(state, expected)
    settings = [
        "-a",
        "resnet20",
        "--sync-bn",
        "--global-batch-size",
        48,
        "-b",
        48,
        "--epochs",
        1,
        "--ema-decay",
        0.5,
    ]
    train_on_ranks(2, *tiny_flags(data, "two", *settings))
    assert command(*tiny_flags(data, "one", *settings)) == 0
    torch.testing.assert_close(saved("two")["state_dict"], saved("one")["state_dict"], atol=2e-3, rtol=0)


def test_a_run_that_starts_from_an_average_resumes_with_the_same_command(data):
    assert command(*tiny_flags(data, "first", "--ema-decay", 0.9)) == 0
    flags = tiny_flags(data, "run", "--weights", "first/model_best.pth.tar", "--use-ema", "--lr", 0)
    assert command(*flags, "--resume", "auto") == command(*flags, "--resume", "auto", "--epochs", 3) == 0
    average = saved("first", "model_best.pth.tar")["state_dict_ema"]
    assert torch.equal(saved("run")["state_dict"]["0.weight"], average["0.weight"])
