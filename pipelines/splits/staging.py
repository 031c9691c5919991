"""Copying a split to a node's own disk, once."""

import logging
import shutil
import socket
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.splits.open import Communicator
from dali_imagenet.utils.files import check_free_space, explain_os_errors, retry
from dali_imagenet.utils.threads import map_with_progress, run_with_progress

log = logging.getLogger(__name__)


def stage(index: DatasetIndex, scratch: Path, comm: Communicator) -> DatasetIndex:
    """For every rank: the same index, on copies. A node's ranks share the copying, and skip what is there."""
    target = scratch.absolute() / f"{index.root.name}-{index.fingerprint}"
    place = (socket.gethostname(), target)
    neighbours = [rank for rank, other in enumerate(comm.gather(place)) if other == place]
    files = index.extents.files if index.extents else None
    share = range(len(files or index))[neighbours.index(comm.rank) :: len(neighbours)]

    def name(number: int) -> str:
        return files[number] if files else index.path(number)

    def sizes(number: int) -> int:
        """The bytes to copy. After a power cut, a copy can be there but empty."""
        return 0 if _size(target / name(number)) else _size(index.root / name(number))

    needs = list(map_with_progress(sizes, share, "looking for copies", is_shown=comm.rank == 0))
    needed = sum(size for rank, size in enumerate(comm.gather(sum(needs))) if rank in neighbours)
    if needed:
        log.info("Copying %s to %s.", index.root, target)
        with explain_os_errors(f"write in {scratch} (name another place with --stage-to)"):
            target.mkdir(parents=True, exist_ok=True)
        check_free_space(target, needed, "--stage-to", "Free some space, or stage a resized pack.")
    comm.gather(None)  # all have seen the free space before any takes from it
    missing = [number for number, size in zip(share, needs, strict=True) if size]
    run_with_progress(
        lambda number: _copy(index.root / name(number), target / name(number)),
        missing,
        "copying",
        comm.rank == 0,
    )
    comm.gather(None)
    return replace(index, root=target)


def _size(path: Path) -> int:
    """0 if it is missing: a loader then reports it as a bad file."""
    try:
        return retry(path.stat).st_size
    except OSError:
        return 0


def _copy(source: Path, target: Path) -> None:
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with explain_os_errors(f"copy {source} to {target}"):
            target.parent.mkdir(parents=True, exist_ok=True)
            retry(lambda: shutil.copyfile(source, partial))
            partial.replace(target)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
