"""Parameters and MACs."""

import json
from pathlib import Path

import pytest
import torchvision
from support import command, tiny_flags

from dali_imagenet.models import create_model
from dali_imagenet.models.size import model_size


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("mobilenet_v2", marks=pytest.mark.slow),
        pytest.param("vit_b_32", marks=pytest.mark.integration),
    ],
)
def test_the_figures_are_those_that_torchvision_publishes(name):
    published = torchvision.models.get_model_weights(name).IMAGENET1K_V1.meta
    size = model_size(create_model(name), 224)
    assert size["parameters"] == published["num_params"]
    assert size["macs"] / 1e9 == pytest.approx(published["_ops"], abs=1e-3)


def test_a_run_reports_them(data, capsys):
    assert command(*tiny_flags(data, "run", "--epochs", 1, "--loader", "torch")) == 0
    parameters, macs = 8 * 28 + 16 + 27, 7 * 7 * 8 * 27 + 24
    assert json.loads(Path("run/model_final.json").read_text())["size"] == {
        "parameters": parameters,
        "macs": macs,
    }
    assert "267 parameters, 10.61 k MACs at 16 px" in capsys.readouterr().out
