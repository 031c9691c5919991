"""Every GPU graph, checked against DALI's operator schemas. Needs no GPU: graphs are defined, not built."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from nvidia.dali import Pipeline, backend, fn

from dali_imagenet.cli.main import main
from dali_imagenet.diagnostics.trials import Check
from dali_imagenet.launch.hardware import deterministic_mode
from dali_imagenet.pipelines import HybridTrainPipe, HybridValPipe, train_loader, val_loader
from dali_imagenet.pipelines.index import DatasetIndex

OUTPUTS = [
    {
        "dtype": torch.float16 if half else torch.float32,
        "channels_last": in_trainer,
        "labels_on_device": in_trainer,
    }
    for half in (False, True)
    for in_trainer in (False, True)
]


def checked_operators(outputs):
    """The operators behind `outputs`, by schema name. Fails on any that is on a device it cannot be on."""
    operators, pending = {}, [node.source for node in outputs]
    while pending:
        operator = pending.pop()
        name, device = getattr(operator._op, "schema_name", "ExternalSource"), operator._op.device
        schema = backend.GetSchema(name)
        assert device in schema.GetSupportedBackends(), f"{name} cannot run on {device}"
        assert not schema.IsDeprecated()
        schema.CheckArgs(operator.spec)
        for position, node in enumerate(operator.inputs):
            # Per-sample arguments are read on the host, and so is all that a mixed operator takes.
            is_data = position < operator.spec.NumRegularInput()
            assert node.device == ("gpu" if device == "gpu" and is_data else "cpu"), (
                f"input {position} of {name}"
            )
            pending.append(node.source)
        operators[name] = operator
    return operators


def placement(pipe):
    with pipe:
        images, labels = pipe.define_graph()
    operators = checked_operators([images, labels])
    devices = {name: operator._op.device for name, operator in operators.items()}
    assert images.device == devices["Resize"] == devices["CropMirrorNormalize"] == "gpu"
    decoders = {name: device for name, device in devices.items() if name.startswith("decoders")}
    return decoders, labels.device, {name: str(operator.spec) for name, operator in operators.items()}


@pytest.mark.parametrize("output", OUTPUTS, ids=str)
@pytest.mark.parametrize(
    ("options", "decoder"),
    [
        ({}, {"decoders__Image": "mixed"}),
        ({"region_decode": True}, {"decoders__ImageSlice": "mixed"}),
        ({"dali_cpu": True}, {"decoders__ImageSlice": "cpu"}),
        ({"dali_cpu": True, "region_decode": False}, {"decoders__Image": "cpu"}),
    ],
)
def test_training_graphs(data, options, decoder, output):
    decoders, labels, specs = placement(HybridTrainPipe(4, 2, 0, data / "train", 224, **options, **output))
    assert decoders == decoder
    assert labels == ("gpu" if output["labels_on_device"] else "cpu")
    assert f"output_layout: {'HWC' if output['channels_last'] else 'CHW'}" in specs["CropMirrorNormalize"]


@pytest.mark.parametrize("output", OUTPUTS, ids=str)
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("dali_cpu", [False, True])
def test_validation_graphs(data, dali_cpu, interpolation, output):
    pipe = HybridValPipe(4, 2, 0, data / "val", 224, 256, dali_cpu, interpolation=interpolation, **output)
    decoders, _, specs = placement(pipe)
    name, device = ("decoders__ImageSlice", "cpu") if dali_cpu else ("decoders__Image", "mixed")
    assert decoders == {name: device}
    assert ("jpeg_fancy_upsampling: True" in specs[name]) != dali_cpu


def test_loaders_on_a_gpu_ask_for_channels_last_in_the_models_dtype(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Check, "failure", lambda *_: None)  # there is no GPU to check
    for make, split in ((train_loader, "train"), (val_loader, "val")):
        pipe = make(data / split, 4, device="cuda:3", dtype=torch.float16)._executor._make_pipe()
        decoders, labels, _ = placement(pipe)
        assert type(pipe) is (HybridTrainPipe if split == "train" else HybridValPipe)
        assert (pipe.device_id, decoders, labels) == (3, {"decoders__Image": "mixed"}, "gpu")
        assert pipe.options.half and pipe.options.channels_last


@pytest.mark.parametrize("options", [{}, {"region_decode": True}, {"dali_cpu": True}], ids=str)
def test_graphs_that_turn_photos(options):
    index = DatasetIndex.of(Path(), ["a"], ["a.jpg"] * 2, np.array([(300, 200)] * 2), [0, 0])
    index.orientations[:] = (1, 6)
    assert "Transpose" in placement(HybridTrainPipe(1, 2, 0, index.upright(), 224, **options))[2]


def test_the_check_catches_a_misplaced_operator():
    with Pipeline(4, 1, device_id=0):
        misplaced = fn.io.file.read(fn.external_source(name="paths").gpu())
    with pytest.raises(AssertionError, match="cannot run on gpu"):
        checked_operators([misplaced])


@pytest.mark.parametrize(("encoding", "decoders"), [("jpeg", {"decoders__Image": "mixed"}), ("raw", {})])
def test_graphs_that_read_packs(data, encoding, decoders):
    assert main(["data", "pack", str(data), "pack", "--encoding", encoding]) == 0
    for pipe in (HybridTrainPipe(4, 2, 0, "pack/train", 224), HybridValPipe(4, 2, 0, "pack/val", 224, 256)):
        assert placement(pipe)[0] == decoders


@pytest.mark.parametrize(
    ("sizes", "hints"), [([(341, 256), (256, 400)], (341, 400)), ([(20000, 90)], (5980, 90))]
)
def test_the_hardware_decoder_preallocates_for_the_indexed_sizes(sizes, hints):
    index = DatasetIndex.of(Path(), ["a"], ["a.jpg"] * len(sizes), np.array(sizes), [0] * len(sizes))
    spec = placement(HybridTrainPipe(1, 2, 0, index, 224))[2]["decoders__Image"]
    assert (
        tuple(int(re.search(rf"preallocate_{side}_hint: (\d+)", spec)[1]) for side in ("width", "height"))
        == hints
    )


def test_deterministic_graphs_use_one_decoder(data):
    with deterministic_mode(True):
        specs = placement(HybridTrainPipe(4, 2, 0, data / "train", 224))[2]
    assert re.search(r"hw_decoder_load: 0(\.0*)?\s", specs["decoders__Image"])


def test_the_graph_has_the_hardware_share_that_was_timed(data, monkeypatch):
    monkeypatch.setattr("dali_imagenet.pipelines.dali_backend.pipes.hardware_share", lambda *_: 0.5)
    specs = placement(HybridTrainPipe(4, 2, 0, data / "train", 224))[2]
    assert re.search(r"hw_decoder_load: 0\.50*\s", specs["decoders__Image"])
