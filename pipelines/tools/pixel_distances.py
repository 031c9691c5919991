"""What the loaders' self-checks measure: how far a GPU's pixels are from the right ones."""

import io
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.decode.orientation import turned
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import train_loader, val_loader
from dali_imagenet.pipelines.sampler import Plan, TrainPlan, ValPlan
from dali_imagenet.pipelines.sources.packs import PackSettings
from dali_imagenet.pipelines.splits.open import IndexOptions, open_index
from dali_imagenet.pipelines.tools.pack_writer import write_packs
from dali_imagenet.pipelines.torch_backend.cuda import decode_jpegs
from dali_imagenet.utils.device import open_device
from dali_imagenet.utils.preprocessing import INTERPOLATIONS, PIXEL_MEAN, PIXEL_STD

_IMAGES, _CROP, _SIZE = 64, 224, 256  # nvJPEG takes its batched path only above 50 images
_RESIZED_IMAGES, _KERNEL_CROP = 4, 90
_CUT_CROP = 96


def draw_photographs(
    folder: Path, count: int = _IMAGES, samplings: Sequence[int] = (0, 1, 2)
) -> DatasetIndex:
    """Write JPEGs of colour patches with grey noise: a shifted crop shows, but chroma upsampling does not.

    The images take turns at `samplings`, of which 0 is 4:4:4, 1 is 4:2:2 and 2 is 4:2:0.
    """
    random = np.random.default_rng(0)
    sizes = random.integers(300, 520, (count, 2))
    names = [f"{number}.jpg" for number in range(count)]
    for number, (width, height) in enumerate(sizes.tolist()):
        patches = Image.fromarray(random.integers(50, 206, (6, 6, 3), np.uint8)).resize((width, height))
        noise = random.integers(0, 100, (height // 3, width // 3), np.uint8)
        grain = Image.fromarray(noise).resize((width, height))
        pixels = np.asarray(patches, int) + np.asarray(grain)[..., None] - 50
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        if number % 16 == 5:
            image = image.convert("L")
        sampling = samplings[number % len(samplings)]
        image.save(folder / names[number], quality=95, subsampling=sampling, progressive=number % 16 == 7)
    return DatasetIndex.of(folder, ["photograph"], names, sizes, [0] * count)


def distance_from_pillow(backend: str, on_gpu: bool, region: bool, triton: bool, device: str) -> float:
    """The mean absolute difference from Pillow's pixels (0 to 255), in the image that differs most."""
    options = _loader_options(backend, on_gpu, triton, device)
    with tempfile.TemporaryDirectory() as temp_dir:
        index = draw_photographs(Path(temp_dir))
        if backend == "torch" and on_gpu:  # the loader would hide nvJPEG's error, and decode with Pillow
            jpeg = torch.from_numpy(np.fromfile(f"{temp_dir}/0.jpg", np.uint8))
            decode_jpegs([jpeg], options["device"])
        training = train_loader(index, _IMAGES, _CROP, region_decode=region or None, **options)
        validation = val_loader(index, _IMAGES, _CROP, _SIZE, **options)
        # Loaders go by the index, so the same files can stand for photos of every EXIF orientation.
        photos = replace(index, orientations=1 + np.arange(_IMAGES, dtype=np.uint8) % 8).upright()
        turning = train_loader(photos, _IMAGES, _CROP, region_decode=region or None, **options)
        passes: list[tuple[Any, Plan, int]] = [
            (training, TrainPlan(index), 0),
            (turning, TrainPlan(photos), 1),
        ]
        distances = [
            (images.cpu() - _pillow_reference(plan, epoch)).abs().mean(dim=(1, 2, 3))
            for loader, plan, epoch in [*passes, (validation, ValPlan(index, _CROP, _SIZE), 0)]
            for images, _, _ in loader.epoch(epoch)
        ]
    return torch.cat(distances).nan_to_num(255).max().item()


def distance_of_cut_images(backend: str, region: bool, device: str) -> float:
    """The same, between a pack's JPEGs when they are cut to their crops and when they are whole."""
    options = _loader_options(backend, on_gpu=True, triton=False, device=device)
    with tempfile.TemporaryDirectory() as temp_dir:
        folder = Path(temp_dir)
        write_packs({folder / "pack": draw_photographs(folder)}, PackSettings(), threads=2)
        pack = open_index(folder / "pack", None, IndexOptions(cache=folder))
        cut, whole = (
            next(train_loader(index, _IMAGES, _CUT_CROP, region_decode=region or None, **options).epoch(0))[0]
            for index in (pack, pack.uncut())
        )
    return (cut - whole).abs().mean(dim=(1, 2, 3)).nan_to_num(255).max().item()


def nvjpeg_decodes(device: str, only_hardware: bool = False) -> bool:
    """Whether nvImageCodec, on which DALI's mixed decoder is built, can decode without its CPU fallback."""
    from nvidia import nvimgcodec

    file = io.BytesIO()
    Image.new("RGB", (_SIZE, _SIZE)).save(file, "JPEG")
    kinds = nvimgcodec.BackendKind
    others = [] if only_hardware else [kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU]
    backends = list(map(nvimgcodec.Backend, [kinds.HW_GPU_ONLY, *others]))
    decoder = nvimgcodec.Decoder(device_id=open_device(device).index, backends=backends)
    return decoder.decode(file.getvalue()) is not None


def distance_of_kernels(device: str) -> float:
    """The Triton kernels' distance from the CPU's pixels, for each filter and augmentation policy."""
    from dali_imagenet.pipelines.augment.executor import augment_with_torch
    from dali_imagenet.pipelines.augment.kernels import augment_batch
    from dali_imagenet.pipelines.augment.policies import plan_augmentation
    from dali_imagenet.pipelines.kernels.resize import resize_batch
    from dali_imagenet.pipelines.torch_backend.cpu import HostImages

    open_device(device)
    pairs, crop, ids = [], _KERNEL_CROP, np.arange(_RESIZED_IMAGES)
    with tempfile.TemporaryDirectory() as temp_dir:
        reader = ImageReader(draw_photographs(Path(temp_dir), len(ids)))
        samples = TrainPlan(reader.index).samples(0, ids)
        images = [
            torch.tensor(reader.pixels(i)).permute(2, 0, 1).contiguous().to(device)
            for i in samples.ids.tolist()
        ]
        for interpolation in INTERPOLATIONS:
            output = OutputSpec(crop, interpolation, PIXEL_MEAN, PIXEL_STD, torch.float16)
            on_host = HostImages(reader.index, output, False, 1).normalized(samples)
            expected = torch.from_numpy(on_host).permute(0, 3, 1, 2)
            pairs.append((resize_batch(images, samples, output, confined=False), expected))
    pixels = expected.round().byte().repeat(_IMAGES // len(ids), 1, 1, 1)
    output = OutputSpec(crop, "bilinear", PIXEL_MEAN, PIXEL_STD, torch.bfloat16)
    for settings in (
        Augmentation(auto_augment="randaugment", random_erase=0.5, crop_padding=4),
        Augmentation(auto_augment="trivialaugment", random_erase=0.5),
        Augmentation(auto_augment="3augment", color_jitter=0.3, random_erase=0.5, erase_mode="pixel"),
    ):
        edits = plan_augmentation(settings, output, 0, 0, np.arange(_IMAGES))
        from_kernels = augment_batch(pixels.to(device), edits, output)
        pairs.append((from_kernels, augment_with_torch(pixels.clone(), edits, output)))
    distances = [(own.cpu().float() - expected).abs().mean(dim=(1, 2, 3)) for own, expected in pairs]
    return torch.cat(distances).nan_to_num(255).max().item()


def _loader_options(backend: str, on_gpu: bool, triton: bool, device: str) -> dict[str, Any]:
    options = {"backend": backend, "device": open_device(device), "dali_cpu": not on_gpu, "threads": 2}
    return options | {"mean": PIXEL_MEAN, "std": PIXEL_STD, "triton": triton}


def _pillow_reference(plan: Plan, epoch: int) -> torch.Tensor:
    images = []
    ids, boxes, flips = plan.samples(epoch, np.arange(_IMAGES))
    for image_id, (left, top, width, height), flip in zip(ids, boxes, flips, strict=True):
        with Image.open(plan.index.root / plan.index.path(image_id)) as image:
            box = (left, top, left + width, top + height)
            upright = turned(np.asarray(image.convert("RGB")), plan.index.orientations.item(image_id))
            pixels = np.asarray(
                Image.fromarray(upright).resize((_CROP, _CROP), Image.Resampling.BILINEAR, box)
            )
        images.append(pixels[:, ::-1] if flip else pixels)
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
