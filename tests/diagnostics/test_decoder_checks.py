"""The decoder self-checks: isolation in a subprocess, cached results and fallbacks."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
from support import on_ranks

from dali_imagenet.assembly.data import find_data
from dali_imagenet.config.options import Config
from dali_imagenet.diagnostics import isolation, trials
from dali_imagenet.diagnostics.isolation import CheckFailedError, run_isolated
from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines import checks, train_loader, val_loader
from dali_imagenet.pipelines.checks import DecodingMode, working_mode
from dali_imagenet.pipelines.torch_backend.cpu import HostImages
from dali_imagenet.training.dataset import open_dataset
from dali_imagenet.training.loaders import make_loaders
from dali_imagenet.utils import UserError
from dali_imagenet.utils.preprocessing import Preprocessing

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _no_cached_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "argument", "detail"),
    [
        (signal.raise_signal, int(signal.SIGSEGV), "crashed with SIGSEGV"),
        (os.chdir, "nowhere", "No such file"),
        (time.sleep, 99, "no answer in 3 s"),
    ],
)
def test_a_crash_an_error_and_a_hang_fail_the_check(monkeypatch, check, argument, detail):
    monkeypatch.setattr(isolation, "_TIMEOUT_SECONDS", 3 if check is time.sleep else 60)
    with pytest.raises(CheckFailedError, match=detail):
        run_isolated(check, argument)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "arguments", "is_crash"),
    [
        (signal.raise_signal, [int(signal.SIGFPE)], True),
        (signal.raise_signal, [int(signal.SIGKILL)], False),  # as the kernel's OOM killer does
        (os.system, ["echo std::bad_alloc; kill -ABRT $PPID"], False),
    ],
)
def test_running_out_of_memory_is_no_crash(check, arguments, is_crash):
    with pytest.raises(CheckFailedError) as caught:
        run_isolated(check, *arguments)
    assert caught.value.is_crash == is_crash


@pytest.mark.parametrize("defect", ["shifted", "one black image"])
@pytest.mark.slow
def test_wrong_pixels_fail_the_check(monkeypatch, defect):
    decode = HostImages._decode

    def faulty(self, image_id, *plan):
        image, (left, *rest) = decode(self, image_id, *plan)
        return (
            (image, (max(0.0, left - 2), *rest))
            if defect == "shifted"
            else (image * (image_id != 9), (left, *rest))
        )

    monkeypatch.setattr(isolation, "run_isolated", isolation.run_here)
    check = DecodingMode("torch", on_gpu=False).check
    assert check.run("cpu").passed
    monkeypatch.setattr(HostImages, "_decode", faulty)
    assert not check.run("cpu").passed


def trusted(mode, world=None):
    return working_mode(mode, GPU, world or World(), may_change_backend=True)


def fake_checks(monkeypatch, answer, nvjpeg_decodes=True):
    """Each check's distance, or failure, comes from `answer(backend, on_gpu)`. Returns the checks made."""
    checks = []

    def check(measure, *arguments):
        if measure.__name__ == "nvjpeg_decodes":
            return nvjpeg_decodes
        if measure.__name__ == "speeds_by_hardware_share":
            return []
        backend, on_gpu, *_ = arguments
        checks.append((backend, on_gpu))
        if isinstance(result := answer(backend, on_gpu), Exception):
            raise result
        return result

    monkeypatch.setattr(isolation, "run_isolated", check)
    return checks


def test_training_checks_once_for_a_machine_and_version(monkeypatch):
    checks, mode = fake_checks(monkeypatch, lambda *_: 0.5), DecodingMode("dali")
    assert trusted(mode) == trusted(mode) == mode and len(checks) == 1
    assert trusted(DecodingMode("torch", on_gpu=False)) == DecodingMode("torch", False) and len(checks) == 1
    assert trusted(mode._replace(region=True)).region and len(checks) == 2
    monkeypatch.setattr(trials, "versions", lambda: {"driver": "newer"})
    assert trusted(mode) == mode and len(checks) == 3


@pytest.mark.parametrize(
    ("answer", "is_cached"),
    [
        (50.0, True),
        (CheckFailedError("crashed with SIGSEGV", is_crash=True), True),
        (CheckFailedError("CUDA out of memory"), False),
        (CheckFailedError("no answer in 600 s"), False),
    ],
)
def test_only_wrong_pixels_and_crashes_are_cached(monkeypatch, answer, is_cached):
    fake_checks(monkeypatch, lambda *_: answer)
    assert not trusted(DecodingMode("torch")).on_gpu
    fake_checks(monkeypatch, lambda *_: 0.5)
    assert trusted(DecodingMode("torch")).on_gpu != is_cached


def pretend_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(trials, "versions", dict)


def loaders_on_a_gpu(monkeypatch, data, **settings):
    pretend_a_gpu(monkeypatch)
    config = Config(data=data, batch_size=4, triton=False, **settings)
    dataset = open_dataset(find_data(config, Path("run"), World()), None, None, None, World())
    return make_loaders(config, dataset, Preprocessing(), World(), GPU, torch.float16)


def test_training_falls_back_to_cpu_decoding_with_a_warning(data, monkeypatch, caplog):
    fake_checks(monkeypatch, lambda backend, on_gpu: 50.0 if on_gpu else 0.5)
    loaders = loaders_on_a_gpu(monkeypatch, data)
    for loader in (loaders.train, loaders.val):
        options = loader._executor._make_pipe().options
        assert options.on_gpu and not options.decode_on_gpu
    assert re.search("GPU decoding failed its check.*50.00 of 255.*decoded on the CPU", caplog.text)


@pytest.mark.parametrize("kind", ["train_loader", "val_loader", "HybridTrainPipe", "HybridValPipe"])
@pytest.mark.parametrize("is_right", [True, False])
def test_loaders_and_pipes_outside_a_job_are_checked_too(data, monkeypatch, kind, is_right):
    from dali_imagenet.pipelines import HybridTrainPipe, HybridValPipe

    fake_checks(monkeypatch, lambda backend, on_gpu: 50.0 if on_gpu and not is_right else 0.5)
    pretend_a_gpu(monkeypatch)
    makers = {
        "train_loader": lambda: train_loader(data / "train", 4, device=GPU)._executor._make_pipe(),
        "val_loader": lambda: val_loader(data / "val", 4, device=GPU)._executor._make_pipe(),
        "HybridTrainPipe": lambda: HybridTrainPipe(4, 1, 0, data / "train", 32),
        "HybridValPipe": lambda: HybridValPipe(4, 1, 0, data / "val", 32, 36),
    }
    assert makers[kind]().options.decode_on_gpu == is_right


def test_a_loader_outside_a_job_leaves_out_kernels_that_fail_their_check(data, monkeypatch, caplog):
    monkeypatch.setattr(isolation, "run_isolated", lambda measure, *_: 9.0 * ("kernels" in measure.__name__))
    pretend_a_gpu(monkeypatch)
    loader = train_loader(data / "train", 4, device=GPU, backend="torch")
    assert not loader._executor._on_device._triton
    assert "The Triton kernels failed their check" in caplog.text


@pytest.mark.parametrize(("nvjpeg_decodes", "threads"), [(True, 8), (False, 24)])
def test_dalis_own_fallback_to_the_cpu_is_said_and_gets_all_cores(
    data, monkeypatch, caplog, nvjpeg_decodes, threads
):
    fake_checks(monkeypatch, lambda *_: 0.5, nvjpeg_decodes)
    monkeypatch.setattr("dali_imagenet.assembly.loaders.cores_for_rank", lambda world: 24)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    checks._warn_once.cache_clear()
    assert loaders_on_a_gpu(monkeypatch, data).threads == threads
    assert caplog.text.count("DALI decodes on the CPU") == (not nvjpeg_decodes)


def test_without_a_cache_folder_a_process_checks_only_once(monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    made = fake_checks(monkeypatch, lambda *_: 0.5)
    trusted(DecodingMode("torch")), trusted(DecodingMode("torch"))
    assert len(made) == 1


@pytest.mark.parametrize("dali_cpu", [False, True])
def test_where_dali_cannot_use_the_gpu_auto_takes_the_torch_loader(data, monkeypatch, caplog, dali_cpu):
    too_old = CheckFailedError("CUDA driver version is insufficient")
    fake_checks(monkeypatch, lambda backend, on_gpu: too_old if backend == "dali" else 0.5)
    loaders = loaders_on_a_gpu(monkeypatch, data, dali_cpu=dali_cpu)
    assert loaders.backend == "torch" and (loaders.train._executor._on_device is None) == dali_cpu
    assert "the torch loader takes over" in caplog.text and "decoded on the CPU" not in caplog.text


@pytest.mark.slow
def test_asking_for_dali_where_it_cannot_use_the_gpu_is_a_clear_error(data, monkeypatch):
    """The real check fails here, because the GPU is only mocked."""
    with pytest.raises(UserError, match=r"DALI failed its check on .*not available.*--loader torch"):
        loaders_on_a_gpu(monkeypatch, data, loader="dali", dali_cpu=True)


def _trust_when_the_second_node_fails():
    world, checks = World.current(), []
    trials.socket.gethostname = lambda: f"node{world.rank // 2}"
    isolation.run_isolated = lambda *_: checks.append(1) or 50.0 * world.rank
    return trusted(DecodingMode("torch"), world).on_gpu, len(checks)


@pytest.mark.slow
def test_one_rank_checks_each_node_and_all_fall_back_together():
    assert on_ranks(3, _trust_when_the_second_node_fails) == [(False, 1), (False, 0), (False, 1)]
