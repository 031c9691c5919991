"""`make gpu-check`: the `gpu` tests, the self-checks and `bench step`, with one report to paste."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

REPOSITORY = Path(__file__).resolve().parents[2]
IS_SIMULATED = "CUDA_SIM_MODE" in os.environ
MAX_LINES = 150  # of each part's output, in the report
TIMEOUT_SECONDS = 1800 if IS_SIMULATED else 480  # for each part


def parts():
    """The Python arguments of each part of the check, by name."""
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m"]
    doctor, bench = ["-m", "dali_imagenet", "doctor"], ["-m", "dali_imagenet", "bench", "step"]
    if IS_SIMULATED:
        small = ["-a", "resnet20", "-b", "4"]
        return {
            "gpu tests": [*tests, "gpu and not hardware"],
            "self-checks": [*doctor, *small],
            "bench step": [*bench, *small, "--steps", "3", "--rounds", "1", "--compile", "off"],
        }
    return {
        "gpu tests": [*tests, "gpu"],
        "self-checks": [*doctor, "-a", "resnet50", "-b", str(_batch_size())],
        "bench step": [*bench, "--steps", "15", "--rounds", "5", "-b", str(_batch_size())],
    }


def _batch_size():
    """Six loops share the GPU, and two of them keep their graphs' memory."""
    gibibytes = torch.cuda.get_device_properties(0).total_memory / 2**30
    return next((size for size in (256, 128, 64, 32) if gibibytes >= size / 4), 16)


def run_part(arguments):
    """Returns the part's output, and the error or None."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=REPOSITORY,
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its ranks can be ended with it
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
            return output, f"status {process.returncode}" if process.returncode else None
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return process.communicate()[0], f"not finished in {TIMEOUT_SECONDS} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} finds no GPU. See `dali-imagenet doctor`.")
    where = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    title = f"# gpu-check on {where}" + (
        ": SIMULATED, so no number says anything about a GPU" if IS_SIMULATED else ""
    )
    summary, sections, has_failed = [], [], False
    for name, arguments in parts().items():
        print(f"{name} ...", flush=True)
        started = time.monotonic()
        output, error = run_part(arguments)
        has_failed |= error is not None
        summary.append(
            f"- {name}: {f'FAILED ({error})' if error else 'ok'}, {time.monotonic() - started:.0f} s"
        )
        print(output, summary[-1], sep="", flush=True)
        tail = "\n".join(output.splitlines()[-MAX_LINES:])
        sections.append(f"## {name}\n\n```\n{tail}\n```")
        report.write_text("\n\n".join([title, "\n".join(summary), *sections]) + "\n")
    print(title, *summary, f"The report is in {report}.", sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
