"""A pack's images on a GPU, cut or whole: the pixels, and how a run chooses."""

import io
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import command, concatenated, data_command, encoded, pixel_distance, tiny_flags

from dali_imagenet.diagnostics import isolation
from dali_imagenet.pipelines import train_loader, val_loader
from dali_imagenet.pipelines.decode.batches import BatchReader
from dali_imagenet.pipelines.tools.pixel_distances import draw_photographs
from dali_imagenet.training import cutting, loaders

pytestmark = pytest.mark.gpu


@pytest.fixture
def _pack():
    Path("drawn").mkdir()
    draw_photographs(Path("drawn"), 16)
    for number, path in enumerate(sorted(Path("drawn").iterdir())):
        folder = Path("files", "train" if number < 8 else "val", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    assert data_command("pack", "files", "pack") == 0


@pytest.mark.usefixtures("_pack")
@pytest.mark.parametrize("triton", [True, False])
def test_cut_images_give_the_pixels_of_their_files(backend, triton):
    def images(source):
        options = {"backend": backend, "device": "cuda", "triton": triton}
        training = train_loader(f"{source}/train", 8, 32, **options)
        return concatenated([*training.epoch(0), *val_loader(f"{source}/val", 8, 32, 64, **options)])[0]

    assert max(map(pixel_distance, images("pack"), images("files"))) < 0.5


@pytest.mark.usefixtures("_pack")
@pytest.mark.parametrize(
    ("case", "expected"),
    [("cut is faster", True), ("whole is faster", False), ("deterministic", True), ("wrong pixels", False)],
)
def test_a_run_cuts_if_that_is_right_and_faster(case, expected, monkeypatch, capsys, tmp_path):
    def negatives(*arguments):
        parts = read(*arguments)
        if not arguments[0].index.is_cut:
            return parts
        images = (Image.fromarray(255 - np.asarray(Image.open(io.BytesIO(part)))) for part in parts.contents)
        return parts._replace(contents=[np.frombuffer(bytearray(encoded(i)), np.uint8) for i in images])

    def recording(index, *arguments, **options):
        chosen.append(index.is_cut)
        return train_loader(index, *arguments, **options)

    chosen, ticks, read = [], count(1), BatchReader.read
    power = 0.5 if case in ("whole is faster", "deterministic") else 2  # the cut images are timed first
    monkeypatch.setattr(cutting, "perf_counter", lambda: next(ticks) ** power)
    monkeypatch.setattr(cutting, "_TIMED_BATCHES", 1)
    monkeypatch.setattr(loaders, "train_loader", recording)
    if case == "wrong pixels":
        monkeypatch.setattr(BatchReader, "read", negatives)
        monkeypatch.setattr(isolation, "run_isolated", isolation.run_here)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    flags = ["--device", "cuda", "--loader", "torch", "--no-triton", "--no-cuda-graph", "-b", 4, "--test"]
    flags += ["--deterministic"] * (case == "deterministic")
    assert command(*tiny_flags("pack", "run", *flags)) == 0
    printed = "".join(capsys.readouterr())
    assert chosen[-1] == expected and ("Using the faster" in printed) == ("faster" in case)
    assert ("Cut JPEGs failed their check" in printed) == (case == "wrong pixels")
    outside_a_job = val_loader("pack/val", device="cuda", backend="torch", triton=False)
    assert outside_a_job.index.is_cut == (case != "wrong pixels")
