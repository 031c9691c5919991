"""apex's loops, its command lines, and the sequence models, on a GPU."""

import pytest
import torch
from apex_loops import LEVELS, assert_follows, batch, gan, gradients, network, train
from sequence_data import SPEECH_FLAGS, TEXT_FLAGS, write_speech, write_text
from support import command, metrics, on_ranks, tiny_flags
from torch.nn.functional import cross_entropy

from dali_imagenet.apex import amp, parallel
from dali_imagenet.launch.environment import read_placement
from dali_imagenet.launch.hardware import select_device
from dali_imagenet.launch.process_group import init_distributed

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", LEVELS, ids=str)
def test_each_opt_level_follows_fp32(options):
    assert_follows(train(options, "cuda", fused=True), train(None, "cuda", fused=True), options["opt_level"])


def test_a_gan_with_three_loss_scales_follows_fp32():
    assert_follows(gan("O2", "cuda"), gan(None, "cuda"), "O2")


def test_zeroed_half_gradients_take_a_scale_that_half_cannot_hold():
    layer = torch.nn.Linear(2, 1).cuda()
    layer, optimizer = amp.initialize(layer, torch.optim.SGD(layer.parameters(), 0), opt_level="O2")
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        with amp.scale_loss(layer(torch.ones(2, device="cuda")).sum() / 8, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 2**16, "unskipped": 2}


def _gradients_of_half_a_batch():
    with init_distributed(read_placement(), may_use_gpu=True) as world:
        device = select_device("cuda", world)
        model = parallel.convert_syncbn_model(network()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=64)
        model = parallel.DistributedDataParallel(model, allreduce_always_fp32=True)
        inputs, labels = (whole.chunk(2)[world.rank] for whole in batch(0, device))
        with amp.scale_loss(cross_entropy(model(inputs), labels), optimizer) as scaled:
            scaled.backward()
        return gradients(amp.master_params(optimizer)).cpu()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_at_o2_with_synchronized_batch_norm_get_the_whole_batchs_gradient():
    model, (inputs, labels) = network(), batch(0)
    cross_entropy(model(inputs), labels).backward()
    for gradient in on_ranks(2, _gradients_of_half_a_batch, join_group=False):
        torch.testing.assert_close(gradient, gradients(model.parameters()), atol=1e-3, rtol=0)


def test_the_job_at_o3_replays_as_graphs_and_follows_fp32(data, capsys):
    for level in ("O0", "O3"):
        flags = tiny_flags(data, level, "-a", "tiny_plain", "--opt-level", level, "--lr", 0.02, "--epochs", 1)
        assert command(*flags, "--loader", "torch", "--no-triton", "--cuda-graph") == 0
        assert "passed their self-check" in capsys.readouterr().out
    assert metrics("O3")[0]["train_loss"] == pytest.approx(metrics("O0")[0]["train_loss"], abs=5e-3)


@pytest.mark.parametrize("modality", ["text", "speech"])
def test_the_sequence_models_follow_the_cpu(modality, tmp_path):
    if modality == "text":
        flags = [
            *TEXT_FLAGS,
            "-d",
            write_text(tmp_path / "ptb"),
            "--model-kwargs",
            "hidden_size=16",
            "dropout=0",
        ]
        flags += ["--num-steps", 7, "-b", 20]
    else:
        for package in ("soundfile", "rapidfuzz"):
            pytest.importorskip(package)
        flags = [*SPEECH_FLAGS, "-d", write_speech(tmp_path) / "sphinx", "-b", 8, "--lr", 0.002]
    runs = {
        "cpu": ["--device", "cpu"],
        "fp32": ["--deterministic"],
        "amp": ["--precision", "amp"],
        "fp16": ["--fp16"],
    }
    for name, more in runs.items():
        assert command(*flags, "--epochs", 1, "--static-loss-scale", 8, "-c", name, *more) == 0
        for loss in ("train_loss", "val_loss"):
            assert metrics(name)[0][loss] == pytest.approx(metrics("cpu")[0][loss], rel=1e-2)
