"""Running a check in a subprocess, so that a crash or a hang is a result, and caching that result."""

import json
import logging
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_hexdigest

from dali_imagenet.distributed.world import World
from dali_imagenet.launch.spawn import rank_environments
from dali_imagenet.pipelines import kernels
from dali_imagenet.pipelines.loaders import has_dali
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder, write_atomic

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 600.0
_CRASHES = (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGBUS)
_OUT_OF_MEMORY = re.compile("out of memory|bad_?alloc|cudaErrorMemoryAllocation", re.IGNORECASE)

_DRIVER_REPORT = Path("/proc/driver/nvidia/version")


class CheckFailedError(Exception):
    """Says in a few words how. A crash is the checked code's own fault, and would happen again."""

    def __init__(self, detail: str, is_crash: bool = False) -> None:
        super().__init__(detail)
        self.is_crash = is_crash


def run_isolated(check: Callable[..., Any], *arguments: Any, ranks: int = 1) -> Any:
    """Rank 0's result of `check(*arguments)`. Both travel as JSON."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        processes, logs = [], [Path(scratch, f"{rank}.log") for rank in range(ranks)]
        for environment, log in zip(rank_environments(ranks), logs, strict=True):
            call = json.dumps([check.__module__, check.__name__, arguments, str(log.with_suffix(".json"))])
            output = cleanup.enter_context(log.open("wb"))
            command = [sys.executable, "-P", "-m", __name__, call]
            processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            cleanup.callback(processes[-1].wait)
            cleanup.callback(processes[-1].kill)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            if time.monotonic() > deadline:
                raise CheckFailedError(f"no answer in {_PATIENCE_SECONDS:g} s")
            time.sleep(0.05)
        for status, log in zip(statuses, logs, strict=True):
            if status and status < 0:
                cause = signal.Signals(-status)
                if _OUT_OF_MEMORY.search(log.read_text(errors="replace")):
                    raise CheckFailedError("ran out of memory")
                is_crash = cause in _CRASHES
                raise CheckFailedError(
                    f"{'crashed with' if is_crash else 'was ended by'} {cause.name}", is_crash
                )
            if status:
                lines = log.read_text(errors="replace").strip().splitlines()
                raise CheckFailedError(lines[-1] if lines else f"ended with status {status}")
        return json.loads(logs[0].with_suffix(".json").read_text())


def _serve(module: str, name: str, arguments: list[Any], answer: str) -> None:
    try:
        Path(answer).write_text(json.dumps(getattr(import_module(module), name)(*arguments)))
    except Exception as error:
        sys.exit(" ".join(str(error).split())[:300] or type(error).__name__)


class CheckResult(NamedTuple):
    passed: bool
    detail: str


class PixelCheck(NamedTuple):
    subject: str
    measure: Callable[..., float]  # of `arguments` and a device: the distance from `reference`, of 255
    arguments: tuple[Any, ...]
    reference: str
    limit: float

    def run(self, device: str) -> CheckResult:
        """Only pixels and crashes are remembered. A lack of memory or time, or an error, may pass."""
        try:
            distance = run_isolated(self.measure, *self.arguments, device)
            verdict = CheckResult(
                distance <= self.limit, f"at most {distance:.2f} of 255 from {self.reference}"
            )
            is_lasting = True
        except CheckFailedError as failure:
            verdict, is_lasting = CheckResult(False, str(failure)), failure.is_crash
        with suppress(UserError, OSError):  # it is then checked again next time
            if is_lasting:
                write_atomic(self._file(device), json.dumps(verdict))
            else:
                self._file(device).unlink(missing_ok=True)
        return verdict

    def failure(self, device: str, world: World) -> str | None:
        """For every rank: where and how it failed, if it did. One rank checks for its node."""
        host = socket.gethostname()
        is_first_on_node = world.gather(host).index(host) == world.rank
        verdicts = world.gather((host, self._recalled_or_run(device) if is_first_on_node else None))
        failures = (f"on {host} ({told.detail})" for host, told in verdicts if told and not told.passed)
        return next(failures, None)

    def _recalled_or_run(self, device: str) -> CheckResult:
        try:
            return CheckResult(*json.loads(self._file(device).read_text()))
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


def versions() -> dict[str, str]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    return {
        "dali-imagenet": _installed("dali-imagenet"),
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
        "torchvision": _installed("torchvision"),
        "Triton": _installed("triton"),
        "DALI": _installed("nvidia-dali-") if has_dali() else "none",
        "nvImageCodec": _installed("nvidia-nvimgcodec"),
        "driver": _driver(),
        "GPUs": ", ".join(sorted({torch.cuda.get_device_name(gpu) for gpu in gpus})) or "none",
    }


def _installed(prefix: str) -> str:
    """NVIDIA's packages carry the CUDA version in their names."""
    names = ((package.name or "", package) for package in metadata.distributions())
    found = {
        package.version if name == prefix else f"{package.version} ({name})"
        for name, package in names
        if name.replace("_", "-").startswith(prefix)
    }
    return ", ".join(sorted(found)) or "none"


def _driver() -> str:
    try:
        found = re.search(r"\s(\d{3,}\.\d+(\.\d+)?)\s", _DRIVER_REPORT.read_text())
    except OSError:
        return "none"
    return found[1] if found else "unknown"


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
