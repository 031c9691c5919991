"""Locking a run's folder, so that each copy of it has one writer and no second run can use it."""

import errno
import fcntl
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

from dali_imagenet.distributed.world import World
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explain_os_errors
from dali_imagenet.utils.run_files import LOCK

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 3  # how long to wait for a run that is ending
_RESTART_TIMEOUT_SECONDS = 180  # an NFS server frees a lost node's lock after 90 seconds


class Owner(Protocol):
    """The job that takes the lock."""

    def record(self) -> dict[str, Any]: ...

    def has_agent_of(self, other: Mapping[str, Any] | None) -> bool:
        """Whether `other`, the record in a lock file, is from an earlier attempt at this job."""
        ...


@contextmanager
def lock_run_dir(folder: Path, world: World, job: Owner) -> Iterator[bool]:
    """Call it on every rank. Yields whether this rank writes. A new folder that stays empty is removed."""
    with ExitStack() as held:
        with explain_os_errors(f"write in {folder} (name another place with -c)"):
            if world.is_local_main:
                held.enter_context(_created(folder))
            is_writer = _elect_writer(folder, world)
            if is_writer:
                held.enter_context(_locked(folder / LOCK, job))
        world.barrier()
        yield is_writer


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _elect_writer(folder: Path, world: World) -> bool:
    """Each node creates a marker file. Of the nodes that see each other's markers, the first one writes."""
    if world.size == 1:
        return True
    prefix = f".node-{world.from_main(lambda: uuid.uuid4().hex[:8])}-"
    marker = folder / f"{prefix}{world.rank}" if world.is_local_main else None
    try:
        if marker:
            marker.touch()
        world.barrier()
        seen = [int(path.name.removeprefix(prefix)) for path in folder.glob(f"{prefix}*")] if marker else []
        world.barrier()
    finally:
        if marker:
            marker.unlink(missing_ok=True)
    return min(seen, default=-1) == world.rank


@contextmanager
def _locked(path: Path, job: Owner) -> Iterator[None]:
    """The system frees the lock when its process dies, so a lock file that is left behind is harmless."""
    started = time.monotonic()
    while not _try_lock(file := path.open("a+"), path):
        with file:
            holder = _holder(file)
        timeout = _RESTART_TIMEOUT_SECONDS if job.has_agent_of(holder.get("job")) else _TIMEOUT_SECONDS
        if time.monotonic() - started > timeout:
            who = f" (process {holder['process']} on {holder['host']})" if holder else ""
            raise UserError(
                f"Another run{who} is using {path.parent}. Stop it, or name another folder with -c."
            )
        time.sleep(0.2)
    with file:
        try:
            with suppress(OSError):  # on a full disk, the lock still holds
                file.truncate(0)
                holder = {"process": os.getpid(), "host": socket.gethostname(), "job": job.record()}
                os.write(file.fileno(), json.dumps(holder).encode())
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _try_lock(file: IO[str], path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder of the lock may have removed the file since it was opened.
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        log.warning("The file system of %s has no locks. Make sure that no other run uses it.", path.parent)
        return True


def _holder(file: IO[str]) -> dict[str, Any]:
    try:
        file.seek(0)
        return json.load(file)
    except (OSError, ValueError):
        return {}
