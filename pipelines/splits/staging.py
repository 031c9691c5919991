"""Copying a split to a node's local disk, for --stage-to."""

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


def stage(index: DatasetIndex, local_dir: Path, comm: Communicator) -> DatasetIndex:
    """Copy the split to `local_dir`, and return an index of the copy. Call this on every rank.

    The ranks of a node share the work, and skip files that have been copied already.
    """
    target = local_dir.absolute() / f"{index.root.name}-{index.fingerprint}"
    destination = (socket.gethostname(), target)
    node_ranks = [rank for rank, other in enumerate(comm.gather(destination)) if other == destination]
    files = index.extents.files if index.extents else None
    share = range(len(files or index))[node_ranks.index(comm.rank) :: len(node_ranks)]

    def name(number: int) -> str:
        return files[number] if files else index.path(number)

    def bytes_to_copy(number: int) -> int:
        """An empty copy, which a power cut can leave, counts as missing."""
        return 0 if _size(target / name(number)) else _size(index.root / name(number))

    sizes = list(map_with_progress(bytes_to_copy, share, "looking for copies", is_shown=comm.rank == 0))
    needed = sum(size for rank, size in enumerate(comm.gather(sum(sizes))) if rank in node_ranks)
    if needed:
        log.info("Copying %s to %s.", index.root, target)
        with explain_os_errors(f"write in {local_dir} (name another place with --stage-to)"):
            target.mkdir(parents=True, exist_ok=True)
        check_free_space(target, needed, "--stage-to", "Free some space, or stage a resized pack.")
    comm.gather(None)  # a barrier: every rank checks the free space before any rank uses it
    missing = [number for number, size in zip(share, sizes, strict=True) if size]
    run_with_progress(
        lambda number: _copy(index.root / name(number), target / name(number)),
        missing,
        "copying",
        is_shown=comm.rank == 0,
    )
    comm.gather(None)
    return replace(index, root=target)


def _size(path: Path) -> int:
    """The file's size, or 0 if it is missing. A loader later reports a missing image as a bad file."""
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
