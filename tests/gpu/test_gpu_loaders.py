"""The loaders on a GPU. Tests that need DALI skip on their own."""

import shutil
import threading
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from augmentation import augmented, smooth_image
from PIL import Image
from support import concatenated, pixel_distance
from torchvision.transforms import v2

from dali_imagenet import pipelines
from dali_imagenet.diagnostics import isolation
from dali_imagenet.pipelines import Augmentation, checks, kernels, train_loader, val_loader
from dali_imagenet.pipelines.torch_backend.cuda import DeviceImages
from dali_imagenet.utils.device import CAPTURE_LOCK

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dali_cpu", "triton", "dtype"),
    [
        *((False, True, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        *((True, True, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        (False, False, torch.float16),
    ],
)
def test_gpu_pixels_match_cpu_pixels(backend, data, dtype, dali_cpu, triton):
    def batches(**options):
        yield from train_loader(data / "train", 8, 32, region_decode=backend == "torch", **options).epoch(
            1, 32
        )
        yield from val_loader(data / "val", 8, 32, 36, **options).epoch(0, 14)

    on_gpu = batches(device="cuda", dtype=dtype, dali_cpu=dali_cpu, backend=backend, triton=triton)
    for (images, labels, ids), expected in zip(on_gpu, batches(backend=backend), strict=True):
        assert images.is_cuda and labels.is_cuda and images.dtype == dtype
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(labels.cpu(), expected[1]) and torch.equal(ids, expected[2])
        assert pixel_distance(images, expected[0]) < 1.5


@pytest.mark.parametrize(("dali_cpu", "triton"), [(False, True), (False, False), (True, True)])
@pytest.mark.parametrize("mode", ["squash", "border", "unscaled"])
def test_each_crop_mode_gives_the_cpus_pixels(backend, data, mode, dali_cpu, triton):
    def images(**options):
        return next(val_loader(data / "val", 6, 32, 34, crop_mode=mode, backend=backend, **options).epoch(0))[
            0
        ]

    on_gpu = images(device="cuda", dtype=torch.float16, dali_cpu=dali_cpu, triton=triton)
    assert on_gpu.dtype == torch.float16 and max(map(pixel_distance, on_gpu, images())) < 1.5


@pytest.mark.parametrize("triton", [True, False])
def test_augmented_pixels_match_cpu_pixels(backend, data, triton):
    more = Augmentation(auto_augment="randaugment", random_erase=0.5, crop_padding=2)
    options = {"augmentation": more, "backend": backend, "dali_cpu": True}
    expected = next(train_loader(data / "train", 16, 32, **options).epoch(0))[0]
    images = next(train_loader(data / "train", 16, 32, device="cuda", triton=triton, **options).epoch(0))[0]
    assert pixel_distance(images, expected) < 1


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("size", [(4032, 3024), (3, 9000), (1, 1)], ids=str)
def test_the_torch_loader_takes_any_size(size, triton):
    Path("split/a").mkdir(parents=True)
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9), np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save("split/a/0.jpg", quality=95)

    def images(**options):
        options |= {"backend": "torch", "interpolation": "bicubic"}
        training = train_loader("split", 1, 32, crop_area=(0.9, 1), **options)
        return concatenated([*training.epoch(0), *val_loader("split", 1, 32, 36, **options)])[0]

    assert pixel_distance(images(device="cuda", triton=triton), images()) < 1.5


@pytest.mark.parametrize("size", [(2, 2), (640, 560)], ids=str)
def test_an_image_that_changes_its_size_is_named_and_replaced(backend, data, size):
    shutil.copytree(data / "val", "split")
    options = {"device": "cuda", "backend": backend}
    training, validation = (
        train_loader("split", 13, 16, **options),
        val_loader("split", 13, 16, 18, **options),
    )
    Image.open("split/red/3.jpg").resize(size).save("split/red/3.jpg")
    for loader, total in ((training, 26), (validation, 25)):
        paths = [loader.path(number) for number in concatenated(loader.epoch(0))[2]]
        ((path, reason),) = loader.bad_files
        assert path == "red/3.jpg" and "changed since it was indexed" in reason
        assert len(paths) == total and path not in paths


def test_without_a_working_triton_the_plain_path_serves(data, monkeypatch, caplog, request):
    common = pytest.importorskip("dali_imagenet.pipelines.kernels.common")
    kernels.can_launch.cache_clear()
    request.addfinalizer(kernels.can_launch.cache_clear)
    monkeypatch.setattr(common, "launch_empty_kernel", lambda: exec("raise RuntimeError('no C compiler')"))
    monkeypatch.setattr("dali_imagenet.pipelines.kernels.resize.resize_batch", None)
    images, expected = (
        concatenated(val_loader(data / "val", 26, 16, 18, device=device, backend="torch"))[0]
        for device in ("cuda", "cpu")
    )
    assert pixel_distance(images, expected) < 1.5 and "Triton cannot run here (no C compiler)" in caplog.text


def test_a_loader_keeps_off_the_gpu_during_a_capture(backend, data):
    batches, made = val_loader(data / "val", 4, 16, 18, device="cuda", backend=backend).epoch(0), []
    taker = threading.Thread(target=lambda: made.extend(batches))
    with CAPTURE_LOCK.exclusive():
        taker.start()
        taker.join(1)
        assert not made
    taker.join(60)
    assert len(made) == 7


@pytest.mark.parametrize("policy", ["randaugment", "trivialaugment"])
def test_a_gpu_gives_the_same_pixels_and_is_never_waited_for(policy):
    images = v2.functional.pil_to_tensor(smooth_image(64)).repeat(96, 1, 1, 1)
    settings, on_gpu = {"auto_augment": policy, "random_erase": 0.5, "crop_padding": 2}, images.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = augmented(on_gpu, **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (result.cpu() - augmented(images, **settings)).abs().mean() < 0.1


def test_one_batch_is_decoded_while_another_is_resized(data, monkeypatch):
    decode, resize, streams = DeviceImages.decode, DeviceImages.resize, []
    second_is_decoded = threading.Event()

    def decoding(self, *arguments):
        result = decode(self, *arguments)
        streams.append(torch.cuda.current_stream())
        if len(streams) == 2:
            second_is_decoded.set()
        return result

    def resizing(self, *arguments):
        assert second_is_decoded.wait(60)
        return resize(self, *arguments)

    monkeypatch.setattr(DeviceImages, "decode", decoding)
    monkeypatch.setattr(DeviceImages, "resize", resizing)
    assert len(list(val_loader(data / "val", 13, 16, 18, device="cuda", backend="torch"))) == 2
    assert streams[0] != streams[1]


def test_dali_decodes_with_the_share_that_was_timed_and_times_it_once(data, monkeypatch, request):
    speeds = pytest.importorskip("dali_imagenet.pipelines.tools.decoder_speeds")
    train_loader(data / "train", 2, 16, device="cuda", backend="dali")  # the checks of its pixels
    built = []

    def pipe(*arguments):
        built.append(arguments[-1].hardware_share)
        return planned_pipe(*arguments)

    planned_pipe, clock = speeds.PlannedPipe, count()
    replaced = {"_BATCH": 2, "_BATCHES": 1, "_CROP": 8, "_PASSES": 1, "SHARES": (0.5, 0.8, 0.99)}
    replaced |= {"PlannedPipe": pipe, "nvjpeg_decodes": lambda *_, **__: True}
    replaced["perf_counter"] = lambda: next(clock) * (1 if built[-1] == 0.8 else 2)
    for name, value in replaced.items():
        monkeypatch.setattr(speeds, name, value)
    monkeypatch.setattr(checks, "NVJPEG_CHECK", SimpleNamespace(failure=lambda *_: None))
    monkeypatch.setattr(isolation, "run_isolated", isolation.run_here)
    request.addfinalizer(checks._fastest_share.cache_clear)
    for _ in range(2):
        checks._fastest_share.cache_clear()  # as in a new process
        assert pipelines.HybridTrainPipe(2, 7, 0, data / "train", 16).options.hardware_share == 0.8
    assert built == [0.5, 0.8, 0.99]
