"""What is particular to the loader without DALI. test_loaders.py holds what both must do."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import SCRIPT, concatenated, encoded, metrics, pixel_distance, python, write_split
from torchvision.io import decode_jpeg

from dali_imagenet.pipelines import train_loader, val_loader
from dali_imagenet.pipelines.decode import formats
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.sampler import TrainPlan, ValPlan
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.torch_backend import cpu, cuda
from dali_imagenet.pipelines.torch_backend.cuda import DeviceImages
from dali_imagenet.pipelines.torch_backend.resample import resample
from dali_imagenet.utils import UserError
from dali_imagenet.utils.preprocessing import INTERPOLATIONS


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.slow
def test_both_loaders_give_the_same_photographs_in_the_same_order(real_images):
    def batches(backend):
        yield from train_loader(real_images / "sample200/val", 50, seed=3, backend=backend).epoch(2)
        yield from val_loader(real_images / "sample200/val", backend=backend)

    (ours, *our_rest), (dalis, *dalis_rest) = (
        concatenated(batches("torch")),
        concatenated(batches("dali")),
    )
    assert all(map(torch.equal, our_rest, dalis_rest))
    distances = list(map(pixel_distance, ours, dalis))
    assert np.median(distances) < 0.2 and np.mean(distances) < 0.3 and max(distances) < 4


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_resampling_is_pillows_for_any_box(interpolation):
    random = np.random.default_rng(0)
    for _ in range(150):
        width, height, size = (int(n) for n in np.exp(random.uniform(0, 4.5, 3)))
        left, top = random.integers(0, (width, height)).tolist()
        right, bottom = random.integers((left + 1, top + 1), (width + 1, height + 1)).tolist()
        confined, flip = (random.random(2) < 0.5).tolist()
        pixels = np.asarray(noise(width, height))
        padded = np.full((size + 2, 3 * size), -1, np.float32)
        box = tuple(map(float, (left, top, right - left, bottom - top)))
        ones = np.ones(3, np.float32)
        kind = INTERPOLATIONS.index(interpolation)
        resample(pixels.reshape(height, -1), box, confined, flip, kind, ones, 0 * ones, padded[1:-1])
        assert (padded[[0, -1]] == -1).all()

        ours = padded[1:-1].reshape(size, size, 3)[:, :: -1 if flip else 1]
        if interpolation == "nearest":  # Pillow's fixed-point arithmetic decides exact ties its own way
            rows, columns = (np.floor(box[i] + (np.arange(size) + 0.5) * (box[i + 2] / size)) for i in (1, 0))
            assert (ours == pixels[rows.astype(int)][:, columns.astype(int)]).mean() > 0.9
            continue
        for channel in range(3):  # in floats, where Pillow does not round between its two passes
            source, region = (
                Image.fromarray(pixels[..., channel].astype(np.float32)),
                (left, top, right, bottom),
            )
            source, region = (source.crop(region), None) if confined else (source, region)
            expected = source.resize((size, size), Image.Resampling[interpolation.upper()], region)
            assert abs(ours[..., channel] - np.asarray(expected).clip(0, 255)).max() < 0.51


@pytest.mark.parametrize(
    ("options", "is_cut"),
    [
        ({"subsampling": 0}, True),
        ({"subsampling": 1, "optimize": True}, True),
        ({"subsampling": 2, "comment": b"\xff\xc0\xff\xda"}, True),
        ({"progressive": True}, False),
        pytest.param(
            {"restart_marker_rows": 1},
            False,
            marks=pytest.mark.skipif(Image.__version__.startswith("10.1."), reason="needs Pillow 10.2"),
        ),
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_top_of_a_jpeg_is_what_pillow_decodes(options, is_cut, mode):
    content = encoded(noise(45, 70).convert(mode), **options)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    for needed in range(1, 71):
        pixels = formats.decode_top(content, (45, 70), needed + 2, 1)
        assert len(pixels) == (min(needed + 2, 70) if is_cut else 70)
        assert np.array_equal(pixels[:needed], expected[:needed])


def test_a_jpeg_that_is_cut_short_anywhere_is_left_to_pillow():
    content = encoded(noise(45, 70))
    for length in range(len(content)):
        assert formats.decode_top(content[:length], (45, 70), 8, 1) is None


def test_without_simplejpeg_the_pixels_are_the_same(data, monkeypatch):
    expected = concatenated(train_loader(data / "train", 16, 24, backend="torch").epoch(0))
    monkeypatch.setattr(formats, "simplejpeg", None)
    assert all(
        map(
            torch.equal,
            concatenated(train_loader(data / "train", 16, 24, backend="torch").epoch(0)),
            expected,
        )
    )


def test_large_crops_are_decoded_smaller_but_never_below_the_output(tmp_path, monkeypatch):
    (tmp_path / "train/a").mkdir(parents=True)
    for number, size in enumerate([(150, 131), (333, 401), (1001, 803), (1500, 1203)]):
        noise(12, 12, number).resize(size, Image.Resampling.BICUBIC).save(tmp_path / f"train/a/{number}.jpg")
    whole = train_loader(tmp_path / "train", 4, 72, backend="torch", region_decode=False)
    expected = torch.cat([concatenated(whole.epoch(epoch))[0] for epoch in range(8)])
    seen = []
    monkeypatch.setattr(cpu, "resample", lambda *given: (seen.append(given[:2]), resample(*given)))
    loader = train_loader(tmp_path / "train", 4, 72, backend="torch")
    images = torch.cat([concatenated(loader.epoch(epoch))[0] for epoch in range(8)])
    assert max(map(pixel_distance, images, expected)) < 3
    planned = np.vstack([TrainPlan(loader.index).samples(epoch, np.arange(4)).boxes for epoch in range(8)])
    shrunk = [box for _, box in seen if list(box[2:]) not in planned[:, 2:].tolist()]
    assert len(shrunk) > 16 and min(min(box[2:]) for box in shrunk) >= 72


def test_memory_is_used_again_but_never_while_anything_holds_it(data):
    loader = train_loader(data / "train", 2, 16, backend="torch", threads=1)
    copies, addresses = zip(
        *((images.clone(), images.data_ptr()) for images, _, _ in loader.epoch(0)), strict=True
    )
    assert len(set(addresses)) <= 6 < len(addresses)
    views = [images[1, 2].numpy() for images, _, _ in loader.epoch(0)]
    assert all(np.array_equal(view, copy[1, 2]) for view, copy in zip(views, copies, strict=True))


def pixels_of_the_gpu_path(plan, output):
    """Runs the GPU's code path on the CPU."""
    samples = plan.samples(0, np.arange(len(plan.index)))
    images = DeviceImages(plan.index, output.as_pixels(), torch.device("cpu"), 2, isinstance(plan, TrainPlan))
    with mock.patch.object(cuda, "decode_jpegs", lambda jpegs, _: decode_jpeg(jpegs, "RGB")):
        return images.batch(samples, images.read(samples)), samples


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("training", [True, False])
def test_the_gpu_path_gives_the_cpu_paths_pixels(tmp_path, interpolation, training):
    folder = write_split(tmp_path / "split", {"red": 12}) / "red"
    image = Image.open(folder / "0.jpg")
    image.save(folder / "png.jpg", format="PNG")
    image.convert("L").save(folder / "grey.jpg")
    image.convert("CMYK").save(folder / "cmyk.jpg")
    index, output = open_index(folder.parent), OutputSpec(32, interpolation)
    pixels, samples = pixels_of_the_gpu_path(TrainPlan(index) if training else ValPlan(index, 32, 37), output)
    expected = np.empty((15, 32, 32, 3), np.uint8)
    cpu.HostImages(index, output, training, 1).fill_uint8(expected, samples)
    assert abs(pixels.permute(0, 2, 3, 1).float().numpy() - expected).max() <= 1


@pytest.mark.parametrize("tail", [b"", b"\xff\xd9"])
def test_the_gpu_path_names_a_broken_file(tmp_path, tail):
    index = open_index(write_split(tmp_path / "split", {"red": 3}))
    victim = tmp_path / "split/red/1.jpg"
    content = victim.read_bytes()
    victim.write_bytes(content.replace(b"\xff\xdb", b"\xff\xfe") if tail else content[:-200])
    with pytest.raises(UserError, match=r"red/1\.jpg"):
        pixels_of_the_gpu_path(TrainPlan(index), OutputSpec(16))


@pytest.mark.slow
def test_training_and_benchmarks_need_no_dali(data, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/sitecustomize.py").write_text("import sys; sys.modules['nvidia.dali'] = None")
    small = ["-a", "resnet20", "-b", 8]

    def run(*arguments, **options):
        return python(*arguments, PYTHONPATH=tmp_path / "hidden", **options)

    assert "torch loader" in run(SCRIPT, "-d", data, "-c", "run", "--test", *small).stdout
    assert metrics("run")[0]["val_samples"] == 26
    assert "##Perf" in run(SCRIPT, "--synthetic", "--test", *small).stdout
    assert "bare loop" in run("-m", "dali_imagenet", "bench", "step", "--rounds", 1, *small).stdout
    bench = run("-m", "dali_imagenet", "bench", "loader", "-d", data, "--rounds", 1, "--crop-size", 16)
    assert "over torchvision Pillow" in bench.stdout
    refused = run(SCRIPT, "-d", data, "--loader", "dali", *small, check=False)
    assert refused.returncode == 2 and "--loader torch" in refused.stderr
