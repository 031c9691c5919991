"""The real thing. Tests that need DALI or a second GPU skip on their own."""

import math

import pytest
import torch
from support import (
    command,
    command_on_ranks,
    evaluation,
    grey_levels_apart,
    metrics,
    on_ranks,
    tiny_flags,
    tiny_plain,
)

from dali_imagenet import Trainer
from dali_imagenet.apex import FP16_Optimizer, network_to_half
from dali_imagenet.launch.devices import claim_device
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.process_group import joined
from dali_imagenet.pipelines import train_loader, val_loader

pytestmark = pytest.mark.gpu
PRECISIONS = ["fp32", "fp16", "amp", "bf16"]


@pytest.fixture
def dali():
    pytest.importorskip("nvidia.dali")


def _trainer(precision, device):
    torch.manual_seed(0)
    model = tiny_plain().to(device, memory_format=torch.channels_last)
    batches = [(torch.randn(8, 3, 16, 16).to(device), torch.randint(3, (8,)).to(device)) for _ in range(20)]
    return Trainer(
        model, torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True), batches, precision=precision
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_follows_fp32_on_the_cpu(precision):
    expected = _trainer("fp32", "cpu").train_epoch()["loss"]
    assert _trainer(precision, "cuda").train_epoch()["loss"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_step_never_waits_for_the_device(precision):
    trainer = _trainer(precision, "cuda")
    trainer.train_epoch()
    images, labels = trainer.train_loader[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.precision.zero_grad()
        with trainer.precision.autocast():
            loss = trainer.task.step(trainer.model, (images, labels)).loss
        trainer.precision.backward(loss)
        trainer.precision.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(loss.item())


def test_a_first_step_that_overflows_leaves_zero_momentum():
    model = network_to_half(tiny_plain().cuda())
    optimizer = FP16_Optimizer(
        torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True), dynamic_loss_scale=True
    )
    optimizer.backward(model(torch.randn(4, 3, 16, 16, device="cuda")).sum() * math.inf)
    optimizer.step()
    assert optimizer.overflow and optimizer.loss_scale == 2**15
    assert optimizer.state and not any(state["momentum_buffer"].any() for state in optimizer.state.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dali_cpu", [False, True])
def test_gpu_pixels_match_cpu_pixels(dali, data, dtype, dali_cpu):
    def batches(**options):
        yield from train_loader(data / "train", 8, 32, region_decode=False, **options).epoch(1)
        yield from val_loader(data / "val", 8, 32, 36, **options)

    on_gpu = batches(device="cuda", dtype=dtype, dali_cpu=dali_cpu)
    for (images, labels, ids), expected in zip(on_gpu, batches(), strict=True):
        assert images.is_cuda and labels.is_cuda and images.dtype == dtype
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(labels.cpu(), expected[1]) and torch.equal(ids, expected[2])
        assert grey_levels_apart(images, expected[0]) < 1.5


@pytest.mark.parametrize("precision", [*PRECISIONS, "auto"])
def test_a_run_learns_resumes_and_evaluates(dali, data, precision):
    assert command(*tiny_flags(data, "run", "--device", "cuda", "--precision", precision)) == 0
    assert command("--resume", "run", "--epochs", 6) == 0
    assert command("--resume", "run", "--evaluate") == 0
    assert evaluation("run")["top1"] == metrics("run")[-1]["val_top1"] > 90


def _weights_after_an_epoch_over_nccl():
    with joined(read_placement(), may_use_gpu=True) as world:
        trainer = _trainer("fp16", claim_device("cuda", world))
        trainer.train_loader = trainer.train_loader[world.rank :: world.size]
        trainer.train_epoch()
        return trainer.state_dict()["state_dict"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_replicas_stay_equal_over_nccl():
    first, second = on_ranks(2, _weights_after_an_epoch_over_nccl, join_group=False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_more_ranks_than_gpus_is_refused(data):
    ranks = torch.cuda.device_count() + 1
    statuses, errors = command_on_ranks(ranks, *tiny_flags(data, "run"))
    assert statuses == [2] * ranks and "on the same GPU" in errors
