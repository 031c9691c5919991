"""Running a check in processes of its own, so that a crash or a hang is a finding."""

import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from dali_imagenet.launch.spawn import rank_environments

_PATIENCE_SECONDS = 600.0
_CRASHES = (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGBUS)
_OUT_OF_MEMORY = re.compile("out of memory|bad_?alloc|cudaErrorMemoryAllocation", re.IGNORECASE)


class CheckFailedError(Exception):
    """Says in a few words how. A crash is the checked code's own fault, and would happen again."""

    def __init__(self, finding: str, is_crash: bool = False) -> None:
        super().__init__(finding)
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


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
