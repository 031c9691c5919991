"""Checks of pixels that run in a process of their own, once for a machine and its versions."""

import json
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from dali_imagenet.distributed.world import World
from dali_imagenet.doctor.isolation import CheckFailedError, run_isolated
from dali_imagenet.doctor.versions import versions
from dali_imagenet.pipelines import kernels
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder, write_whole

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    is_sound: bool
    finding: str


class PixelCheck(NamedTuple):
    subject: str
    measure: Callable[..., float]  # of `arguments` and a device: the distance from `reference`, of 255
    arguments: tuple[Any, ...]
    reference: str
    limit: float

    def run(self, device: str) -> Verdict:
        """Only pixels and crashes are remembered. A lack of memory or time, or an error, may pass."""
        try:
            distance = run_isolated(self.measure, *self.arguments, device)
            verdict = Verdict(distance <= self.limit, f"at most {distance:.2f} of 255 from {self.reference}")
            is_lasting = True
        except CheckFailedError as failure:
            verdict, is_lasting = Verdict(False, str(failure)), failure.is_crash
        with suppress(UserError, OSError):  # it is then checked again next time
            if is_lasting:
                write_whole(self._file(device), json.dumps(verdict))
            else:
                self._file(device).unlink(missing_ok=True)
        return verdict

    def failure(self, device: str, world: World) -> str | None:
        """For every rank: where and how it failed, if it did. One rank checks for its node."""
        host = socket.gethostname()
        is_first_on_node = world.gather(host).index(host) == world.rank
        verdicts = world.gather((host, self._recalled_or_run(device) if is_first_on_node else None))
        failures = (f"on {host} ({told.finding})" for host, told in verdicts if told and not told.is_sound)
        return next(failures, None)

    def _recalled_or_run(self, device: str) -> Verdict:
        try:
            return Verdict(*json.loads(self._file(device).read_text()))
        except (OSError, ValueError, TypeError):
            log.info("Checking %s, once for this machine and these versions.", self.subject)
            return self.run(device)

    def _file(self, device: str) -> Path:
        what = (self.measure.__name__, self.arguments, device.partition(":")[0])
        circumstances = ascii((socket.gethostname(), versions(), _kernels_digest(), what))
        return cache_folder() / f"check-{xxh3_64_hexdigest(circumstances.encode())}.json"


@cache
def _kernels_digest() -> str:
    """A clone's kernels change while its version stays."""
    files = sorted(Path(kernels.__file__).parent.glob("*.py"))
    return xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))
