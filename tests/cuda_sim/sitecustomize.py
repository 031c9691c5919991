"""Python imports this at start-up, so a command's ranks and other children use the simulator too."""

import atexit
import os
import sys


def _report():
    counts = " ".join(f"{name}={count}" for name, count in pretend.counts().items())
    print(f"cuda-sim: rank={os.environ.get('RANK', 0)} gpus={pretend.contexts()} {counts}", file=sys.stderr)


if mode := os.environ.get("CUDA_SIM_MODE"):
    import pretend

    pretend.start(mode)
    if os.environ.get("CUDA_SIM_REPORT"):
        atexit.register(_report)
