"""Images with tags on a GPU."""

import pytest
import torch
from colour_tags import write_tagged_dataset
from support import command, evaluated, metrics, saved, tiny, tiny_flags

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "more", ["--mixup 0.4 --cutmix 1 --ema-decay 0.5", "--loss asymmetric --recipe finetune"]
)
def test_tags_train_as_cuda_graphs_and_follow_the_eager_run(more, capsys):
    write_tagged_dataset("data")
    torch.manual_seed(0)
    torch.save(tiny(7).state_dict(), "start.pth")
    flags = ["--multi-label", "--weights", "start.pth", "--global-batch-size", 8, "--loader", "torch"]
    flags += ["--precision", "amp", "--static-loss-scale", 8, *more.split()]
    assert command(*tiny_flags("data", "eager", *flags, "--no-cuda-graph")) == 0
    assert command(*tiny_flags("data", "graphs", *flags, "--cuda-graph")) == 0
    assert "The step runs as CUDA graphs" in capsys.readouterr().out
    weights = saved("graphs")["state_dict"]
    torch.testing.assert_close(weights, saved("eager")["state_dict"], rtol=0.01, atol=2e-3)
    (entry,) = evaluated("graphs/checkpoint.pth.tar", "data/val.csv", "--loader", "torch")["sets"].values()
    assert entry["map"] == pytest.approx(metrics("graphs")[-1]["val_map"], abs=1)
