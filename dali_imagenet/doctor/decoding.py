"""Whether a way of decoding gives Pillow's pixels on this machine."""

import json
import logging
import socket
from contextlib import suppress
from typing import NamedTuple

import torch
from xxhash import xxh3_64_hexdigest

from dali_imagenet.doctor.isolation import CheckFailedError, run_isolated
from dali_imagenet.doctor.pixels import distance_from_pillow
from dali_imagenet.doctor.versions import versions
from dali_imagenet.parallel.world import World
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder, write_whole

log = logging.getLogger(__name__)

# For the worst image. Decoders that upsample chroma differently stay well below; a wrong crop is far above.
_MOST_GREY_LEVELS = 4.0


class DecodingMode(NamedTuple):
    backend: str
    on_gpu: bool = True
    region: bool = False  # on the GPU; the CPU always decodes regions

    def flags(self, device: torch.device) -> str:
        on_cpu = " --dali-cpu" if device.type == "cuda" and not self.on_gpu else ""
        return f"--loader {self.backend}{on_cpu}{' --gpu-region-decode' * self.region}"


class Verdict(NamedTuple):
    is_sound: bool
    finding: str


def check_decoder(mode: DecodingMode, device: torch.device) -> Verdict:
    """Check now, and remember the verdict for this machine and these versions."""
    try:
        distance = run_isolated(distance_from_pillow, *mode, str(device))
        verdict = Verdict(distance <= _MOST_GREY_LEVELS, f"at most {distance:.2f} grey levels from Pillow")
    except CheckFailedError as failure:
        verdict = Verdict(False, str(failure))
    with suppress(UserError):  # it is then checked again next time
        write_whole(cache_folder() / _verdict_name(mode, device), json.dumps(verdict))
    return verdict


def trusts_decoder(mode: DecodingMode | None, device: torch.device, world: World) -> bool:
    """For every rank: whether to decode on the GPU. One rank checks for its node, and all ranks agree."""
    host = socket.gethostname()
    is_first_on_node = world.gather(host).index(host) == world.rank
    verdict = _recalled_or_checked(mode, device) if mode and is_first_on_node else None
    for where, reported in world.gather((host, verdict)):
        if reported and not reported.is_sound:
            log.warning(
                "GPU decoding failed its check on %s (%s), so images are decoded on the CPU. "
                "`dali-imagenet doctor` checks again.",
                where,
                reported.finding,
            )
            return False
    return mode is not None


def _recalled_or_checked(mode: DecodingMode, device: torch.device) -> Verdict:
    try:
        return Verdict(*json.loads((cache_folder() / _verdict_name(mode, device)).read_text()))
    except (OSError, ValueError, TypeError):
        log.info("Checking the GPU's decoder, once for this machine and these versions.")
        return check_decoder(mode, device)


def _verdict_name(mode: DecodingMode, device: torch.device) -> str:
    circumstances = ascii((socket.gethostname(), versions(), mode, device.type))
    return f"decoder-{xxh3_64_hexdigest(circumstances.encode())}.json"
