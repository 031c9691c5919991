"""Which loader, decoder and kernels give the right pixels on this machine's GPU."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dali_imagenet.diagnostics.isolation import CheckResult, PixelCheck
from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.augment.settings import Augmentation
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.kernels import has_triton
from dali_imagenet.pipelines.loaders import train_loader, val_loader
from dali_imagenet.pipelines.sampler import Plan, TrainPlan, ValPlan
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.preprocessing import INTERPOLATIONS

log = logging.getLogger(__name__)

_IMAGES, _CROP, _SIZE = 64, 224, 256  # nvJPEG takes its batched path only above 50 images
_RESIZED_IMAGES, _KERNEL_CROP = 4, 90
_UNCHANGED = ((0, 0, 0), (1 / 255,) * 3)  # as a mean and a deviation

# For the worst image. Decoders that upsample chroma differently stay well below; a wrong crop is far above.
_MOST_FROM_PILLOW = 4.0
_AGAIN = "`dali-imagenet doctor` checks again."


def draw_photographs(folder: Path, count: int = _IMAGES) -> DatasetIndex:
    """Patches of colour under a grey grain, so that a shifted crop shows but chroma upsampling does not."""
    random = np.random.default_rng(0)
    sizes = random.integers(300, 520, (count, 2))
    names = [f"{number}.jpg" for number in range(count)]
    for number, (width, height) in enumerate(sizes.tolist()):
        patches = Image.fromarray(random.integers(50, 206, (6, 6, 3), np.uint8)).resize((width, height))
        grain = Image.fromarray(random.integers(0, 100, (height // 3, width // 3), np.uint8)).resize(
            (width, height)
        )
        image = Image.fromarray(
            (np.asarray(patches, int) + np.asarray(grain)[..., None] - 50).clip(0, 255).astype(np.uint8)
        )
        image = image.convert("L") if number % 16 == 5 else image
        image.save(folder / names[number], quality=95, subsampling=number % 3, progressive=number % 16 == 7)
    return DatasetIndex.of(folder, ["photograph"], names, sizes, [0] * count)


def distance_from_pillow(backend: str, on_gpu: bool, region: bool, triton: bool, device: str) -> float:
    """Of 255: the mean difference within the image that differs most."""
    options: dict[str, Any] = {"backend": backend, "device": device, "dali_cpu": not on_gpu, "threads": 2}
    options |= {"mean": _UNCHANGED[0], "std": _UNCHANGED[1], "triton": triton}
    with tempfile.TemporaryDirectory() as scratch:
        index = draw_photographs(Path(scratch))
        training = train_loader(index, _IMAGES, _CROP, region_decode=region or None, **options)
        validation = val_loader(index, _IMAGES, _CROP, _SIZE, **options)
        passes: list[tuple[Any, Plan, int]] = [(training, TrainPlan(index), epoch) for epoch in range(2)]
        distances = [
            (images.cpu() - _through_pillow(plan, epoch)).abs().mean(dim=(1, 2, 3))
            for loader, plan, epoch in [*passes, (validation, ValPlan(index, _CROP, _SIZE), 0)]
            for images, _, _ in loader.epoch(epoch)
        ]
    return torch.cat(distances).nan_to_num(255).max().item()


def distance_of_kernels(device: str) -> float:
    """The same measure, for each filter and for both augmentation policies. No decoder has a part in it."""
    from dali_imagenet.pipelines.augment.executor import augment_with_torch
    from dali_imagenet.pipelines.augment.policies import plan_augmentation
    from dali_imagenet.pipelines.kernels.augment import augment_batch
    from dali_imagenet.pipelines.kernels.resize import resize_batch
    from dali_imagenet.pipelines.torch_backend.cpu import HostImages

    if device != "cpu":
        torch.cuda.set_device(device)
    pairs, crop, ids = [], _KERNEL_CROP, np.arange(_RESIZED_IMAGES)
    with tempfile.TemporaryDirectory() as scratch:
        reader = ImageReader(draw_photographs(Path(scratch), len(ids)))
        samples = TrainPlan(reader.index).samples(0, ids)
        images = [
            torch.tensor(reader.pixels(i)).permute(2, 0, 1).contiguous().to(device)
            for i in samples.ids.tolist()
        ]
        for interpolation in INTERPOLATIONS:
            output = OutputSpec(crop, interpolation, *_UNCHANGED, torch.float16)
            expected = torch.from_numpy(HostImages(reader, output, False, 1).normalized(samples)).permute(
                0, 3, 1, 2
            )
            pairs.append((resize_batch(images, samples, output, confined=False), expected))
    pixels, output = (
        expected.round().byte().repeat(_IMAGES // len(ids), 1, 1, 1),
        OutputSpec(crop, "bilinear", *_UNCHANGED, torch.bfloat16),
    )
    for policy in ("randaugment", "trivialaugment"):
        settings = Augmentation(
            auto_augment=policy, random_erase=0.5, crop_padding=4 * (policy == "randaugment")
        )
        edits = plan_augmentation(settings, output, 0, 0, np.arange(_IMAGES))
        pairs.append(
            (
                augment_batch(pixels.to(device), edits, output),
                augment_with_torch(pixels.clone(), edits, output),
            )
        )
    distances = [(own.cpu().float() - expected).abs().mean(dim=(1, 2, 3)) for own, expected in pairs]
    return torch.cat(distances).nan_to_num(255).max().item()


def _through_pillow(plan: Plan, epoch: int) -> torch.Tensor:
    images = []
    for image_id, (left, top, width, height), flip in zip(
        *plan.samples(epoch, np.arange(_IMAGES)), strict=True
    ):
        with Image.open(plan.index.root / plan.index.path(image_id)) as image:
            box = (left, top, left + width, top + height)
            pixels = np.asarray(image.convert("RGB").resize((_CROP, _CROP), Image.Resampling.BILINEAR, box))
        images.append(pixels[:, ::-1] if flip else pixels)
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


KERNEL_CHECK = PixelCheck("the Triton kernels", distance_of_kernels, (), "the CPU", 0.5)


class DecodingMode(NamedTuple):
    backend: str
    on_gpu: bool = True
    region: bool = False  # on the GPU; the CPU always decodes regions
    triton: bool = False

    def flags(self, device: torch.device) -> str:
        on_cpu = " --dali-cpu" if device.type == "cuda" and not self.on_gpu else ""
        return f"--loader {self.backend}{on_cpu}{' --gpu-region-decode' if self.region else ''}"

    @property
    def check(self) -> PixelCheck:
        subject = "the GPU's decoder" if self.on_gpu else "DALI's GPU operators"
        return PixelCheck(subject, distance_from_pillow, tuple(self), "Pillow", _MOST_FROM_PILLOW)


def check_decoder(mode: DecodingMode, device: torch.device) -> CheckResult:
    return mode.check.run(str(device))


def trusts_kernels(are_wanted: bool, device: torch.device, world: World) -> bool:
    """For every rank, and all agree."""
    if not all(world.gather(are_wanted and has_triton())):
        return False
    if failure := KERNEL_CHECK.failure(str(device), world):
        log.warning("The Triton kernels failed their check %s, so slower ones serve. %s", failure, _AGAIN)
    return not failure


def trusted_mode(
    wanted: DecodingMode,
    may_leave_dali: bool,
    device: torch.device,
    world: World,
    kernels_pass: Callable[[], bool],
) -> DecodingMode:
    """For every rank, and all agree: `wanted`, or the nearest that gives Pillow's pixels on a GPU."""
    # Nodes may differ in these, but must make the same checks, since each is an exchange between all ranks.
    modes = world.gather(wanted)
    backend = "dali" if all(mode.backend == "dali" for mode in modes) else "torch"
    on_gpu = all(mode.on_gpu for mode in modes)
    mode = wanted = DecodingMode(
        backend, on_gpu, on_gpu and backend == "dali" and all(mode.region for mode in modes)
    )
    if mode.backend == "torch" and mode.on_gpu:
        mode = mode._replace(triton=kernels_pass())
    decoder_failure = mode.check.failure(str(device), world) if mode.on_gpu else None
    if mode.on_gpu and not decoder_failure:
        return mode
    mode = DecodingMode(mode.backend, on_gpu=False)
    if mode.backend == "dali" and (failure := mode.check.failure(str(device), world)):
        problem = f"DALI failed its check {failure}"
        if not may_leave_dali:
            raise UserError(f"{problem}. Use --loader torch. {_AGAIN}")
        log.warning("%s, so the torch loader takes over. %s", problem, _AGAIN)
        return trusted_mode(DecodingMode("torch", wanted.on_gpu), False, device, world, kernels_pass)
    if decoder_failure:
        log.warning(
            "GPU decoding failed its check %s, so images are decoded on the CPU. %s", decoder_failure, _AGAIN
        )
    return mode
