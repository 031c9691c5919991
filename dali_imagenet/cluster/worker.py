"""One rank, as an actor."""

import os
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from dali_imagenet.launch.environment import is_lost_peer


@dataclass(frozen=True)
class Failure:
    """An exception that a call raised. The worker is still there."""

    pickled: bytes | None
    text: str
    is_lost_peer: bool


class Worker:
    held: Any = None  # what the calls keep between them

    def whereabouts(self) -> tuple[str, str, list[str], int]:
        """Its node, that node's address, its GPUs and a free port."""
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        node = ray.get_runtime_context().get_node_id()
        return node, ray.util.get_node_ip_address(), list(map(str, ray.get_gpu_ids())), port

    def settle(self, environment: Mapping[str, str], home: str, folder: str, paths: Sequence[str]) -> None:
        """Take the driver's places, where this node has them."""
        os.environ.update(environment)
        if Path(home).is_dir():
            os.environ["HOME"] = home
        with suppress(OSError):
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]

    def call(self, pickled: bytes) -> Any:
        """The function is unpickled only now, when the modules that it needs can be found."""
        try:
            return cloudpickle.loads(pickled)(self)
        except Exception as error:
            return Failure(_pickled(error), "".join(traceback.format_exception(error)), is_lost_peer(error))


def _pickled(error: Exception) -> bytes | None:
    try:
        cloudpickle.loads(content := cloudpickle.dumps(error))
    except Exception:  # any type of the user's
        return None
    return content


Call = Callable[[Worker], Any]
