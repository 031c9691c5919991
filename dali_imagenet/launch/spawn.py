"""Local ranks without a launcher."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from dali_imagenet.utils.errors import UserError

_GRACE_SECONDS = 3  # for the other ranks to say why they stop, and again after SIGTERM


def spawn_ranks(count: int, arguments: Sequence[str]) -> int:
    """Run `dali-imagenet ARGUMENTS` as `count` ranks. If one fails, end them all. Return the status."""
    if count < 1:
        raise UserError(f"--nproc must be at least 1, not {count}.")
    command = [sys.executable, "-P", "-m", "dali_imagenet", *arguments]
    ranks: list[subprocess.Popen[bytes]] = []
    earlier_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        for environment in rank_environments(count):
            ranks.append(subprocess.Popen(command, env=environment))
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.1)
        _wait(ranks)
        return _job_status([rank.poll() or 0 for rank in ranks])
    finally:
        _end(ranks)
        signal.signal(signal.SIGTERM, earlier_handler)


def rank_environments(count: int) -> list[dict[str, str]]:
    shared = {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "WORLD_SIZE": str(count),
        "PYTHONPATH": os.pathsep.join(sys.path),  # the ranks import what this process did, installed or not
    }
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _job_status(statuses: list[int]) -> int:
    """Ranks that merely lost a peer exit with 1, so any other status is the cause."""
    for rank, status in enumerate(statuses):
        if status < 0:
            print(f"error: Rank {rank} was ended by {signal.Signals(-status).name}.", file=sys.stderr)
    return max(128 - status if status < 0 else status for status in statuses)


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
        time.sleep(0.05)


def _end(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    for rank in ranks:
        rank.terminate()
    _wait(ranks)
    for rank in ranks:
        rank.kill()
        rank.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
