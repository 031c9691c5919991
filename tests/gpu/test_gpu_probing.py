"""`probe` and the `finetune` recipe on a GPU."""

import json
from pathlib import Path

import pytest
import torch
from support import command, saved, tiny, tiny_flags

from dali_imagenet.cli.main import main

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _backbone():
    torch.manual_seed(0)
    torch.save(tiny(7).state_dict(), "start.pth")


def test_a_gpu_probes_as_a_cpu_does(data):
    scores = []
    for device in ("cpu", "cuda"):
        flags = f"-a tiny --crop-size 16 --precision fp32 --loader torch --dali-cpu --device {device}"
        assert main(["probe", "start.pth", str(data), *flags.split(), "-o", device]) == 0
        results = json.loads(Path(device, "results.json").read_text())
        scores.append([results[method]["top1"] for method in ("linear", "knn")])
    assert scores[1] == pytest.approx(scores[0], abs=4) and scores[1][0] > 90


def test_the_recipe_runs_as_cuda_graphs_and_follows_the_eager_run(data, capsys):
    flags = ["--recipe", "finetune", "--weights", "start.pth", "--global-batch-size", 8, "--loader", "torch"]
    flags += ["--precision", "amp", "--static-loss-scale", 8]
    assert command(*tiny_flags(data, "eager", *flags, "--no-cuda-graph")) == 0
    assert command(*tiny_flags(data, "graphs", *flags, "--cuda-graph")) == 0
    assert "The step runs as CUDA graphs" in capsys.readouterr().out
    weights = saved("graphs")["state_dict"]
    torch.testing.assert_close(weights, saved("eager")["state_dict"], rtol=0.01, atol=2e-3)
    assert weights["1.running_mean"].equal(torch.load("start.pth")["1.running_mean"])
