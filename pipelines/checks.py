"""Which loader, decoder and kernels give the right pixels on this machine's GPU, and which are fastest.

Every loader and pipe on a GPU asks here. A job asks first, with all its ranks, so that they choose alike.
"""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from dali_imagenet.diagnostics.isolation import is_in_check
from dali_imagenet.diagnostics.trials import Check, CheckResult, Trial
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.utils.communicator import Communicator, SingleProcess
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.installing import has_triton

log = logging.getLogger(__name__)

_MEASURES = "dali_imagenet.pipelines.tools.pixel_distances"  # by name, since it uses the loaders
_RECHECK_HINT = "`dali-imagenet doctor` checks again."
_ALONE = SingleProcess()
DEFAULT_HARDWARE_SHARE = 0.65  # DALI's own. The checks of pixels keep it, so that they try both decoders.
_TIMING_NOISE = 0.03


def _pixel_check(
    subject: str, measure: str, arguments: tuple[Any, ...], reference: str, limit: float
) -> Check:
    """`limit` is for the mean difference of the worst image, of 255."""
    trial = Trial(f"Checking {subject}", f"{_MEASURES}:{measure}", arguments)
    return Check(trial, partial(_judge_distance, reference, limit))


def _judge_distance(reference: str, limit: float, distance: float) -> CheckResult:
    return CheckResult(distance <= limit, f"at most {distance:.2f} of 255 from {reference}")


def _judge_nvjpeg(decodes: bool) -> CheckResult:
    return CheckResult(bool(decodes), "the GPU decodes" if decodes else "nvJPEG does not start")


KERNEL_CHECK = _pixel_check("the Triton kernels", "distance_of_kernels", (), "the CPU", 0.5)
NVJPEG_CHECK = Check(
    Trial("Checking that DALI decodes on the GPU", f"{_MEASURES}:nvjpeg_decodes"), _judge_nvjpeg
)


class DecodingMode(NamedTuple):
    backend: str
    on_gpu: bool = True
    region: bool = False  # decode only the crop on the GPU, as the CPU always does
    triton: bool = False

    def flags(self, device: torch.device) -> str:
        flags = f"--loader {self.backend}"
        if device.type == "cuda" and not self.on_gpu:
            flags += " --dali-cpu"
        if self.region:
            flags += " --gpu-region-decode"
        return flags

    @property
    def check(self) -> Check:
        """Different chroma upsampling stays well below the limit; a wrong crop is far above."""
        subject = "the GPU's decoder" if self.on_gpu else "DALI's GPU operators"
        resizes_with_triton = self.triton and self.on_gpu and self.backend == "torch"
        arguments = (self.backend, self.on_gpu, self.region, resizes_with_triton)
        return _pixel_check(subject, "distance_from_pillow", arguments, "Pillow", 4.0)

    @property
    def cut_check(self) -> Check:
        arguments = (self.backend, self.region)
        return _pixel_check("cut JPEGs on the GPU", "distance_of_cut_images", arguments, "whole files", 2.0)


def working_mode(
    wanted: DecodingMode,
    device: torch.device,
    ranks: Communicator = _ALONE,
    *,
    may_change_backend: bool = False,
    augments: bool = False,
) -> DecodingMode:
    """`wanted`, or the closest mode that gives Pillow's pixels. Call it on every rank; all get the same."""
    if device.type != "cuda":
        return DecodingMode(wanted.backend, on_gpu=False)
    # Nodes may want different modes, but must run the same checks, since each check is a collective.
    modes = ranks.gather(wanted._replace(triton=wanted.triton and has_triton()))
    backend = "dali" if all(mode.backend == "dali" for mode in modes) else "torch"
    on_gpu = all(mode.on_gpu for mode in modes)
    region = on_gpu and backend == "dali" and all(mode.region for mode in modes)
    needs_kernels = augments or (on_gpu and backend == "torch")
    triton = needs_kernels and all(mode.triton for mode in modes) and _kernels_pass(device, ranks)

    mode = DecodingMode(backend, on_gpu, region, triton)
    decoder_failure = mode.check.failure(str(device), ranks) if on_gpu else None
    if on_gpu and not decoder_failure:
        if falls_back_to_cpu(mode, device, ranks):
            _warn_once("DALI decodes on the CPU, since nvJPEG does not start. --dali-cpu does that faster.")
        return mode
    mode = DecodingMode(backend, on_gpu=False, triton=triton)
    if backend == "dali" and (failure := mode.check.failure(str(device), ranks)):
        problem = f"DALI failed its check {failure}"
        if not may_change_backend:
            raise UserError(f"{problem}. Use --loader torch. {_RECHECK_HINT}")
        log.warning("%s, so the torch loader takes over. %s", problem, _RECHECK_HINT)
        return working_mode(wanted._replace(backend="torch"), device, ranks, augments=augments)
    if decoder_failure:
        problem = f"GPU decoding failed its check {decoder_failure}"
        log.warning("%s, so images are decoded on the CPU. %s", problem, _RECHECK_HINT)
    return mode


def falls_back_to_cpu(mode: DecodingMode, device: torch.device, ranks: Communicator) -> bool:
    """DALI's mixed decoder does so by itself, with the right pixels, where nvJPEG does not work."""
    return mode.backend == "dali" and mode.on_gpu and NVJPEG_CHECK.failure(str(device), ranks) is not None


def cut_if_right(
    index: DatasetIndex, mode: DecodingMode, device: torch.device, ranks: Communicator = _ALONE
) -> DatasetIndex:
    """`index`, to be decoded whole if the GPU gives other pixels for a pack's cut JPEGs."""
    if index.is_cut and mode.on_gpu and (failure := mode.cut_check.failure(str(device), ranks)):
        _warn_once(f"Cut JPEGs failed their check {failure}, so whole ones are decoded. {_RECHECK_HINT}")
        return index.uncut()
    return index


def hardware_share(device: torch.device, threads: int) -> float:
    """The share of a batch that DALI is to give to the GPU's JPEG engines.

    It decodes the rest with the host's threads and the GPU's cores. Each rank times this by itself, so that
    they compete for the host as they do in training.
    """
    if torch.are_deterministic_algorithms_enabled():
        return 0.0  # with one decoder, an image always decodes the same way
    if not torch.cuda.is_available() or is_in_check():
        return DEFAULT_HARDWARE_SHARE
    return _fastest_share(str(device), threads)


def share_trial(threads: int) -> Trial:
    """Its value has (share, images per second) for each share, or nothing if the GPU has no JPEG engine."""
    function = "dali_imagenet.pipelines.tools.decoder_speeds:speeds_by_hardware_share"
    return Trial("Timing DALI's decoders", function, (threads,))


def best_share(speeds: Sequence[Sequence[float]]) -> float:
    """Of the shares that are as fast as any, the largest: it leaves most of the GPU and host to training."""
    fastest = max(speed for _, speed in speeds)
    return max(share for share, speed in speeds if speed >= (1 - _TIMING_NOISE) * fastest)


@cache
def _fastest_share(device: str, threads: int) -> float:
    if NVJPEG_CHECK.failure(device, _ALONE):
        return DEFAULT_HARDWARE_SHARE
    speeds, error = share_trial(threads).cached_or_run(device)
    if error:
        log.warning("DALI's decoders could not be timed (%s), so loading may be slower.", error)
    return best_share(speeds) if speeds else DEFAULT_HARDWARE_SHARE


def _kernels_pass(device: torch.device, ranks: Communicator) -> bool:
    if failure := KERNEL_CHECK.failure(str(device), ranks):
        problem = f"The Triton kernels failed their check {failure}"
        log.warning("%s, so slower ones are used. %s", problem, _RECHECK_HINT)
    return not failure


@cache
def _warn_once(message: str) -> None:
    """Each of a job's loaders would repeat it."""
    log.warning("%s", message)
