"""The pip commands that messages suggest.

They name the missing packages, never this project: it is not on PyPI, and installing it again could add
a second build of DALI.
"""

import ctypes
import shlex
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

# As in pyproject.toml, which an installed package does not have.
EXTRAS = {
    "tensorboard": ("tensorboard>=2.16.2",),
    "onnx": ("onnx>=1.17", "onnxscript>=0.7", "onnxruntime>=1.20"),
    "ray": ("ray[tune]>=2.50",),
    "parquet": ("pyarrow>=21",),
    "remote": ("fsspec[http]>=2025.9", "s3fs>=2025.9"),
    "wandb": ("wandb>=0.22",),
    "mlflow": ("mlflow-skinny>=3.4", "sqlalchemy>=2.0.30", "alembic>=1.13"),
    "audio": ("soundfile>=0.12.1", "rapidfuzz>=3.6"),
    "transformers": ("transformers>=5",),
}

# By CUDA's major version, as in requirements.txt and setup.py.
DALI = {12: "nvidia-dali-cuda120>=2.4", 13: "nvidia-dali-cuda130>=2.4"}
TORCH = {12: ("torch>=2.9,<2.11", "torchvision>=0.24,<0.26"), 13: ("torch>=2.11", "torchvision>=0.26")}


def has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def has_triton() -> bool:
    return find_spec("triton") is not None


def pip_command(action: str, *arguments: str) -> str:
    """A shell command that changes this Python's environment, whether or not it is activated."""
    # uv makes environments without pip. A plain find_spec would make setuptools break torch.compile.
    if PathFinder.find_spec("pip") is None:
        return shlex.join(["uv", "pip", action, "--python", sys.executable, *arguments])
    no_question = ["-y"] if action == "uninstall" else []
    return shlex.join([sys.executable, "-m", "pip", action, *no_question, *arguments])


def extra_command(extra: str) -> str:
    return pip_command("install", *EXTRAS[extra])


def dali_command() -> str:
    """Installs the DALI that suits torch, or the driver if torch has no CUDA."""
    import torch

    cuda = int((torch.version.cuda or driver_cuda() or "13").partition(".")[0])
    return pip_command("install", DALI[12 if cuda <= 12 else 13])


def driver_cuda() -> str | None:
    """The newest CUDA that the driver runs, such as "12.4", or None without a driver.

    The library is asked, because NVIDIA's compatibility package lets an old kernel module run a newer CUDA.
    """
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value and not status else None
