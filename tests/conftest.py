"""Fixtures for all tests: a private environment, a tiny dataset, real images and the simulator."""

import gc
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import REPOSITORY, write_split

# These files import optional packages as they load. Without those, `pytest -m gpu` must still collect.
if not (find_spec("nvidia") and find_spec("nvidia.dali")):
    collect_ignore = ["pipelines/test_dali_graphs.py", "pipelines/test_hybrid_pipes.py"]
    if not find_spec("scipy"):
        collect_ignore.append("pipelines/test_archives.py")
    if not find_spec("sklearn"):
        collect_ignore.append("openset/test_openset.py")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path("~/.cache/huggingface").expanduser())))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("MPLBACKEND", "Agg")
        for name in ("IMAGENET_DIR", "RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_JOB_ID", "SLURM_PROCID"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _gpus_only_where_asked_for(request, monkeypatch):
    """Tests not marked `gpu` start more ranks than there are GPUs, and expect exact CPU results."""
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def _curves_only_where_asked_for(request, monkeypatch):
    """Drawing curves.png takes longer than most test runs, so only tests marked `draws` do it."""
    if request.node.get_closest_marker("draws") is None:
        monkeypatch.setattr("dali_imagenet.hooks.trackers.draw_curves", lambda runs, path: None)


@pytest.fixture(autouse=True)
def _no_launch_that_a_gpu_would_refuse(tmp_path_factory, monkeypatch):
    """Fails a test if the simulator logged a refused kernel launch, from any process."""
    notes = tmp_path_factory.getbasetemp() / "refused-launches.txt"
    monkeypatch.setenv("CUDA_SIM_REFUSALS", str(notes))
    yield
    if notes.exists():
        refusals = notes.read_text()
        notes.unlink()
        pytest.fail(refusals)


@pytest.fixture(scope="session")
def simulator():
    """The prefix that runs a command on simulated GPUs."""
    runner = REPOSITORY / "tests/cuda_sim/run"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"PATH={path}", str(runner)]
    if (done := subprocess.run([*command, "true"], capture_output=True, text=True)).returncode:
        (pytest.fail if os.environ.get("REQUIRE_CUDA_SIM") else pytest.skip)(done.stderr.strip())
    return command


@pytest.fixture(params=["dali", "torch"])
def backend(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        torch.cuda.init()  # before any test hides the GPUs
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, or tests/cuda_sim/run"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch, timm and transformers have imported


@pytest.fixture(scope="session")
def real_images():
    folder = Path(os.environ.get("REAL_IMAGES") or REPOSITORY.parent / "shared" / "images")
    if not (folder / "mini").is_dir():
        report = pytest.fail if os.environ.get("REQUIRE_REAL_IMAGES") else pytest.skip
        report(f"no ImageNet samples in {folder}; set REAL_IMAGES")
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three classes, told apart by colour: 48 training and 26 validation images. Do not modify."""
    folder = tmp_path_factory.mktemp("data")
    write_split(folder / "train", {"blue": 16, "green": 16, "red": 16})
    write_split(folder / "val", {"blue": 9, "green": 9, "red": 8}, seed=1)
    return folder
