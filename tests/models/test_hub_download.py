"""Downloads, from a Hub on loopback: the cache, offline mode, tokens, and each way to fail."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from hub_models import (
    CLASSES,
    DINO,
    our_logits,
    point_at,
    save_timm,
    save_transformers,
    serving,
    timms_logits,
)
from huggingface_hub import constants
from support import SCRIPT, command, evaluated, predicted, python, saved

from dali_imagenet import load_model
from dali_imagenet.cli.main import main
from dali_imagenet.utils.errors import UserError


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    save_timm(root / "net", global_pool="max")
    for name in ("gated", "weightless"):
        shutil.copytree(root / "net", root / name)
    (root / "weightless/model.safetensors").unlink()
    (root / "empty").mkdir()
    return root


@pytest.fixture
def hub(repositories, monkeypatch, tmp_path):
    with serving(repositories) as server:
        point_at(monkeypatch, server.server_port, tmp_path / "cache")
        yield server


@pytest.mark.parametrize("name", ["hf-hub:owner/net", "owner/net", "hf-hub:owner/net@v1"])
def test_a_hub_name_gives_the_model(hub, data, name):
    loaded, paths = load_model(name), sorted(data.glob("val/*/0.jpg"))
    assert loaded.classes == CLASSES
    torch.testing.assert_close(our_logits(loaded, paths), timms_logits(f"local-dir:{hub.root}/net", paths))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf-hub:owner/gated", "owner/gated is gated. Accept its terms"),
        ("hf-hub:owner/typo", "has no model owner/typo"),
        ("owner/typo", "There is no checkpoint owner/typo. The Hugging Face Hub has no model"),
        ("hf-hub:owner/net@v2", "has no revision v2"),
        ("hf-hub:owner/empty", "has no config.json"),
        ("hf-hub:owner/weightless", "has no model.safetensors"),
        ("hf-hub:a/b/c", "is not a name on the Hugging Face Hub"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_message(hub, data, capsys, name, message):
    assert main(["predict", name, str(data / "val/red")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_results_name_no_file_for_a_download(hub, data):
    assert evaluated("owner/net", data / "val", "--loader", "torch")["model"]["file"] is None


def test_the_token_opens_a_gated_model(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert load_model("owner/gated").classes == CLASSES


def test_offline_mode_takes_the_cache_and_asks_nothing(hub, monkeypatch):
    load_model("owner/net")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model("owner/net").classes == CLASSES
    with pytest.raises(UserError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        load_model("owner/gated")
    assert hub.requests == []


def test_an_unreachable_hub_leaves_the_cache(hub, monkeypatch, tmp_path, capsys, data):
    load_model("owner/net")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        point_at(monkeypatch, closed.getsockname()[1], tmp_path / "cache")
        assert load_model("owner/net").classes == CLASSES
        capsys.readouterr()
        assert main(["predict", "hf-hub:owner/gated", str(data / "val/red")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot be reached" in line


def test_a_mistyped_run_is_not_sent_to_the_hub(hub):
    Path("runs").mkdir()
    with pytest.raises(UserError, match="For a model on the Hub, give hf-hub:runs/flowers"):
        load_model("runs/flowers")
    assert hub.requests == []


@pytest.mark.slow
def test_a_run_needs_the_hub_only_to_begin(hub, data, capsys):
    flags = [
        "-d",
        data,
        "-c",
        "run",
        "-a",
        "owner/net",
        "--pretrained",
        "--resume",
        "auto",
        "--loader",
        "torch",
    ]
    assert command(*flags, "--epochs", 1) == 0
    shutil.rmtree("cache")
    hub.requests.clear()
    assert command(*flags, "--epochs", 2) == 0
    assert saved("run")["epoch"] == 2
    assert len(predicted(capsys, "run", data / "val/red/0.jpg", "--loader", "torch")) == 1
    assert main(["export", "run", "-o", "out", "--format", "safetensors"]) == 0
    assert hub.requests == []
    assert "base_model: owner/net" in Path("out/README.md").read_text()
    assert json.loads(Path("out/config.json").read_text())["model_args"]["global_pool"] == "max"


@pytest.mark.integration
def test_one_rank_downloads_and_two_train(hub, data):
    first = save_transformers(
        hub.root / "dino", "Dinov2Model", fields=DINO
    )  # its mask token gets no gradient
    flags = ["-d", data, "-c", "run", "-a", "owner/dino", "--pretrained", "--epochs", 1, "--loader", "torch"]
    python(SCRIPT, *flags, "--nproc", 2, "-b", 8, "--fp16", "--grad-checkpointing", OMP_NUM_THREADS=1)
    files = ("config.json", "model.safetensors", "preprocessor_config.json")
    assert sorted(hub.requests) == [(verb, file) for verb in ("GET", "HEAD") for file in files]
    assert not saved("run")["state_dict"]["dinov2.layernorm.weight"].equal(first.layernorm.weight)
