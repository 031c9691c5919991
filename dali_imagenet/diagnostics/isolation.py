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
from dali_imagenet.launch.spawn import is_running_without_failure, rank_environments
from dali_imagenet.pipelines import kernels
from dali_imagenet.pipelines.loaders import has_dali
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import cache_folder, write_atomic

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 600.0
_CRASHES = (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGBUS)
_OUT_OF_MEMORY = re.compile("out of memory|bad_?alloc|cudaErrorMemoryAllocation", re.IGNORECASE)

_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")


class CheckFailedError(Exception):
    """A check ended without a result. `is_crash` means that the checked code crashed, and would again."""

    def __init__(self, detail: str, is_crash: bool = False) -> None:
        super().__init__(detail)
        self.is_crash = is_crash


def run_isolated(check: Callable[..., Any], *arguments: Any, ranks: int = 1) -> Any:
    """Run `check(*arguments)` in `ranks` subprocesses, and return rank 0's result. Both are sent as JSON."""
    with tempfile.TemporaryDirectory() as temp_dir, ExitStack() as cleanup:
        processes, logs = [], [Path(temp_dir, f"{rank}.log") for rank in range(ranks)]
        for environment, log in zip(rank_environments(ranks), logs, strict=True):
            call = json.dumps([check.__module__, check.__name__, arguments, str(log.with_suffix(".json"))])
            output = cleanup.enter_context(log.open("wb"))
            command = [sys.executable, "-P", "-m", __name__, call]
            processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            cleanup.callback(processes[-1].wait)
            cleanup.callback(processes[-1].kill)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while is_running_without_failure(processes):
            if time.monotonic() > deadline:
                raise CheckFailedError(f"no answer in {_TIMEOUT_SECONDS:g} s")
            time.sleep(0.05)
        for process, log in zip(processes, logs, strict=True):
            if status := process.returncode:
                raise _explain_failure(status, log.read_text(errors="replace"))
        return json.loads(logs[0].with_suffix(".json").read_text())


def _explain_failure(status: int, output: str) -> CheckFailedError:
    if status > 0:
        lines = output.strip().splitlines()
        return CheckFailedError(lines[-1] if lines else f"ended with status {status}")
    if _OUT_OF_MEMORY.search(output):
        return CheckFailedError("ran out of memory")
    cause = signal.Signals(-status)
    if cause in _CRASHES:
        return CheckFailedError(f"crashed with {cause.name}", is_crash=True)
    return CheckFailedError(f"was ended by {cause.name}")


def _run_in_child(module: str, name: str, arguments: list[Any], result_file: str) -> None:
    try:
        Path(result_file).write_text(json.dumps(getattr(import_module(module), name)(*arguments)))
    except Exception as error:
        sys.exit(" ".join(str(error).split())[:300] or type(error).__name__)


class CheckResult(NamedTuple):
    passed: bool
    detail: str


class PixelCheck(NamedTuple):
    """Compares pixels with a reference, in a subprocess. The result is cached for each machine."""

    subject: str
    measure: Callable[..., float]  # (*arguments, device) -> the distance from `reference`, 0 to 255
    arguments: tuple[Any, ...]
    reference: str
    limit: float

    def run(self, device: str) -> CheckResult:
        """Only distances and crashes are cached. A lack of memory, a timeout or an error may not recur."""
        try:
            distance = run_isolated(self.measure, *self.arguments, device)
            detail = f"at most {distance:.2f} of 255 from {self.reference}"
            result = CheckResult(distance <= self.limit, detail)
            is_cacheable = True
        except CheckFailedError as failure:
            result, is_cacheable = CheckResult(False, str(failure)), failure.is_crash
        with suppress(UserError, OSError):  # without a cache, the check runs again next time
            if is_cacheable:
                write_atomic(self._cache_file(device), json.dumps(result))
            else:
                self._cache_file(device).unlink(missing_ok=True)
        return result

    def failure(self, device: str, world: World) -> str | None:
        """Where and how the check failed, or None. Call it on every rank; one rank on each node runs it."""
        host = socket.gethostname()
        is_first_on_node = world.gather(host).index(host) == world.rank
        results = world.gather((host, self._cached_or_run(device) if is_first_on_node else None))
        failures = (
            f"on {host} ({result.detail})" for host, result in results if result and not result.passed
        )
        return next(failures, None)

    def _cached_or_run(self, device: str) -> CheckResult:
        try:
            return CheckResult(*json.loads(self._cache_file(device).read_text()))
        except (OSError, ValueError, TypeError):
            log.info("Checking %s, once for this machine and these versions.", self.subject)
            return self.run(device)

    def _cache_file(self, device: str) -> Path:
        what = (self.measure.__name__, self.arguments, device.partition(":")[0])
        key = ascii((socket.gethostname(), versions(), _kernels_digest(), what))
        return cache_folder() / f"check-{xxh3_64_hexdigest(key.encode())}.json"


@cache
def _kernels_digest() -> str:
    """Part of the cache key: in a git checkout, the kernels can change while the version stays the same."""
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


@cache  # it reads the metadata of every installed package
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
        found = re.search(r"\s(\d{3,}\.\d+(\.\d+)?)\s", _DRIVER_VERSION_FILE.read_text())
    except OSError:
        return "none"
    return found[1] if found else "unknown"


if __name__ == "__main__":
    _run_in_child(*json.loads(sys.argv[1]))
