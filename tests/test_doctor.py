import os
import re
import shlex
import signal
import time

import pytest
import torch
from support import command, on_ranks

from dali_imagenet.cli.main import main
from dali_imagenet.config.options import Config
from dali_imagenet.doctor import decoding, examination, isolation
from dali_imagenet.doctor.decoding import DecodingMode, trusts_decoder
from dali_imagenet.doctor.isolation import CheckFailedError, run_isolated
from dali_imagenet.job import loading
from dali_imagenet.job.dataset import open_dataset
from dali_imagenet.parallel.world import World
from dali_imagenet.pipelines import host_images
from dali_imagenet.utils.preprocessing import Preprocessing

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _no_remembered_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.slow
def test_the_doctor_ends_with_flags_that_train(data, capsys):
    assert main(["doctor", "-d", str(data), "-a", "resnet20"]) == 0
    report = capsys.readouterr().out
    for finding in (
        r"DALI +2\.",
        "--loader dali +ok",
        "--loader torch +ok",
        "all-reduce, 2 .* s",
        r"resnet20 +\d",
    ):
        assert re.search(finding, report), report
    flags = shlex.split(report.splitlines()[-1].removeprefix("Flags to use:"))
    assert command("-d", data, "--test", *flags) == 0


def test_a_loader_that_fails_is_reported_and_not_suggested(monkeypatch, capsys):
    def crashing_in_dali(check, *arguments, ranks=1):
        if "dali" in arguments:
            raise CheckFailedError("crashed with SIGSEGV")
        return 1.0

    for module in (decoding, examination):
        monkeypatch.setattr(module, "run_isolated", crashing_in_dali)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert re.search("--loader dali +FAILED: crashed", report) and "--loader torch" in report.splitlines()[-1]
    assert "The loader will hold the model back" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "argument", "finding"),
    [
        (signal.raise_signal, int(signal.SIGSEGV), "crashed with SIGSEGV"),
        (os.chdir, "nowhere", "No such file"),
        (time.sleep, 99, "no answer in 3 s"),
    ],
)
def test_a_crash_an_error_and_a_hang_are_findings(monkeypatch, check, argument, finding):
    monkeypatch.setattr(isolation, "_PATIENCE_SECONDS", 3 if check is time.sleep else 60)
    with pytest.raises(CheckFailedError, match=finding):
        run_isolated(check, argument)


@pytest.mark.parametrize("fault", ["shifted", "one black image"])
@pytest.mark.slow
def test_wrong_pixels_fail_the_check(monkeypatch, fault):
    decode = host_images.HostImages._decode

    def faulty(self, image_id, box):
        image, (left, *rest) = decode(self, image_id, box)
        return (
            (image, (max(0.0, left - 2), *rest))
            if fault == "shifted"
            else (image * (image_id != 9), (left, *rest))
        )

    monkeypatch.setattr(decoding, "run_isolated", lambda check, *arguments: check(*arguments))
    mode, cpu = DecodingMode("torch", on_gpu=False), torch.device("cpu")
    assert decoding.check_decoder(mode, cpu).is_sound
    monkeypatch.setattr(host_images.HostImages, "_decode", faulty)
    assert not decoding.check_decoder(mode, cpu).is_sound


def test_training_checks_once_for_a_machine_and_version(monkeypatch):
    checks = []
    monkeypatch.setattr(decoding, "run_isolated", lambda *arguments: checks.append(arguments) or 0.5)
    for _ in range(2):
        assert trusts_decoder(DecodingMode("dali"), GPU, World())
    assert len(checks) == 1 and not trusts_decoder(None, GPU, World())
    assert trusts_decoder(DecodingMode("dali", region=True), GPU, World()) and len(checks) == 2
    monkeypatch.setattr(decoding, "versions", lambda: {"driver": "newer"})
    assert trusts_decoder(DecodingMode("dali"), GPU, World()) and len(checks) == 3


@pytest.mark.slow
def test_training_falls_back_to_cpu_decoding_with_a_warning(data, monkeypatch, caplog):
    """The real check fails here, for want of the GPU that the run believes it has."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(decoding, "versions", dict)
    config = Config(batch_size=4)
    dataset = open_dataset(config, data, None, False, World())
    loaders = loading.make_loaders(config, dataset, Preprocessing(), World(), GPU, torch.float16)
    for loader in (loaders.train, loaders.val):
        options = loader._executor._make_pipe().options
        assert options.on_gpu and not options.decode_on_gpu
    assert re.search("GPU decoding failed its check.*not available.*decoded on the CPU", caplog.text)


def _trust_when_the_second_node_fails():
    world, checks = World.current(), []
    decoding.socket.gethostname = lambda: f"node{world.rank // 2}"
    decoding.run_isolated = lambda *_: checks.append(1) or 50.0 * world.rank
    return trusts_decoder(DecodingMode("dali"), GPU, world), len(checks)


@pytest.mark.slow
def test_one_rank_checks_each_node_and_all_fall_back_together():
    assert on_ranks(3, _trust_when_the_second_node_fails) == [(False, 1), (False, 0), (False, 1)]
