"""Which loader, decoder and kernels a run can trust on this machine's GPU."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from dali_imagenet.diagnostics.decoders import distance_from_pillow, distance_of_kernels
from dali_imagenet.diagnostics.isolation import PixelCheck, Verdict
from dali_imagenet.distributed.world import World
from dali_imagenet.pipelines.kernels import has_triton
from dali_imagenet.utils.errors import UserError

log = logging.getLogger(__name__)

# For the worst image. Decoders that upsample chroma differently stay well below; a wrong crop is far above.
_MOST_FROM_PILLOW = 4.0
KERNEL_CHECK = PixelCheck("the Triton kernels", distance_of_kernels, (), "the CPU", 0.5)
_AGAIN = "`dali-imagenet doctor` checks again."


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


def check_decoder(mode: DecodingMode, device: torch.device) -> Verdict:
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
