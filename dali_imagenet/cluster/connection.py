"""Using the program's Ray, a cluster at an address, or a local Ray of our own."""

import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import ray

from dali_imagenet.utils.errors import UserError, first_line

_PATIENCE_SECONDS = 5
_TOKEN = ".ray/auth_token"

_users: list[object] = []
_ours = ExitStack()
_token = bytearray()  # Ray remembers its first for the life of the process, so each later home needs that one


@contextmanager
def connected(address: str | None = None) -> Iterator[None]:
    """What this starts, the last of its users ends."""
    if not ray.is_initialized():
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        _ours.enter_context(_local_ray() if address == "local" else _cluster_at(address))
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _ours.close()


@contextmanager
def _cluster_at(address: str) -> Iterator[None]:
    try:
        place = urlsplit(address if "//" in address else f"//{address}")
        if address != "auto":  # Ray itself would try for many minutes
            if place.port is None:
                raise ValueError("an address is HOST:PORT, or auto")
            socket.create_connection((place.hostname, place.port), _PATIENCE_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot reach a Ray cluster at {address}: {first_line(error)}.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _local_ray() -> Iterator[None]:
    """Without a bootstrap file in its home, Ray asks cloud metadata addresses where it runs."""
    # Not in TMPDIR, which may be too long a path for Ray's sockets.
    place = os.environ.get("RAY_TMPDIR", "/tmp")
    with tempfile.TemporaryDirectory(prefix="ray-", dir=place, ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        token, users_token = Path(scratch, _TOKEN), Path.home() / _TOKEN
        if known := _token or (users_token.is_file() and users_token.read_bytes()):
            token.parent.mkdir(0o700)
            token.touch(0o600)
            token.write_bytes(known)
        quiet = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
        try:
            with mock.patch.dict(os.environ, quiet):
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=scratch)
            _token[:] = token.read_bytes() if token.is_file() else b""
            yield
        finally:
            ray.shutdown()
